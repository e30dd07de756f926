// A block's keys in `fused_attend.cu`: how they reach shared memory, and the two products that read them there.
//
// Constants: KEYS, a multiple of 16; and those of latent_slot.cuh.
#pragma once
#include "latent_slot.cuh"
#include "mma.cuh"

constexpr int WARPS = 16;
constexpr int SLABS = KEYS / 16;
constexpr int PITCH = SLOT_BYTES | 16;  // an odd number of chunks, so that eight keys lie in different banks
constexpr int VALUE_BYTES = FP8 ? 1 : 2;

using Keys = u8[KEYS][PITCH];

// A warp copies every 16th key. Lane i knows the slot of its i-th.
struct KeyLoader {
  Keys& keys;
  const u8* cache;
  int slot;

  // An empty place gets zeros.
  INLINE void request(int i) const {
    const int source = __shfl_sync(WARP, slot, i);
    UNROLL for (int start = 0; start < SLOT_BYTES; start += 32 * 16) {
      const int at = start + threadIdx.x % 32 * 16;
      const u8* chunk = cache + i64(max(source, 0)) * SLOT_BYTES + at;
      if (at < SLOT_BYTES) copy_async(&keys[WARPS * i + threadIdx.x / 32][at], chunk, source >= 0);
    }
  }

  INLINE void request_each(u32 lanes) const {
    for (; lanes; lanes &= lanes - 1) request(__ffs(lanes) - 1);
    commit_copies();
  }
};

// What this lane names to `load_matrices`, for 16 keys and 32 bytes of each.
INLINE const u8* matrix_row(const Keys& keys, int slab) {
  return &keys[16 * slab + threadIdx.x % 16][threadIdx.x % 32 / 16 * 16];
}

// A quarter of the columns of eight heads' queries. With FP8 keys, which widen to float16, the latent part is float16.
struct Query {
  uint2 latent[8];
  uint2 rope;

  // The pointers are to head g's vectors.
  INLINE void load(const u16* latent_row, const u16* rope_row, int quarter) {
    const int t = threadIdx.x % 4;
    auto fragment = [&](const u16* at) {
      const u32* pairs = reinterpret_cast<const u32*>(at);
      return uint2{pairs[t], pairs[t + 4]};
    };
    UNROLL for (int step = 0; step < 8; ++step) {
      const u16* at = latent_row + 128 * quarter + 16 * step;
      // A lane gets four adjacent bytes of an FP8 key, so it takes the same four columns here.
      latent[step] = FP8 ? reinterpret_cast<const uint2*>(at)[t] : fragment(at);
    }
    if (ROPE) rope = fragment(rope_row + 16 * quarter);
  }

  // That quarter's part of the scores of a slab's keys g and g + 8, for heads 2 t and 2 t + 1.
  INLINE float4 score(const Keys& keys, int slab, int quarter) const {
    const u8* row = matrix_row(keys, slab);
    float4 even = {};  // two chains of MMAs take half as long
    float4 odd = {};
    UNROLL for (int i = 0; i < 4 * VALUE_BYTES; ++i) {
      const uint4 m = load_matrices<false>(row + 128 * VALUE_BYTES * quarter + 32 * i);
      if constexpr (FP8) {
        auto operand = [](uint2 upper, uint2 lower) { return uint4{upper.x, lower.x, upper.y, lower.y}; };
        mma_f16(even, operand(widen(m.x), widen(m.y)), latent[2 * i]);
        mma_f16(odd, operand(widen(m.z), widen(m.w)), latent[2 * i + 1]);
      } else {
        mma_bf16(i % 2 ? odd : even, m, latent[i]);
      }
    }
    float4 rotated = {};
    if (ROPE) mma_bf16(rotated, load_matrices<false>(row + ROPE_AT + 32 * quarter), rope);
    auto scale_of = [&](int key) { return FP8 ? reinterpret_cast<const float*>(&keys[key][LATENT])[quarter] : 1; };
    const float upper = scale_of(16 * slab + threadIdx.x % 32 / 4);
    const float lower = scale_of(16 * slab + threadIdx.x % 32 / 4 + 8);
    return {(even.x + odd.x) * upper + rotated.x, (even.y + odd.y) * upper + rotated.y,
            (even.z + odd.z) * lower + rotated.z, (even.w + odd.w) * lower + rotated.w};
  }
};

// Adds a slab's weighted keys to a warp's two tiles of 16 columns. Of each, a lane has heads 2 t and 2 t + 1, and with
// FP8 columns 2 g and 2 g + 1, otherwise g and g + 8.
INLINE void add_keys(float4 (&totals)[2], const Keys& keys, int slab, uint2 weights) {
  const u8* row = matrix_row(keys, slab) + threadIdx.x / 32 * 32 * VALUE_BYTES;
  if constexpr (FP8) {
    // Bytes are transposed in pairs, so a word holds two columns of two keys.
    auto operand = [](u32 upper, u32 lower) {
      const uint2 a = widen(__byte_perm(upper, 0, 0x3120));
      const uint2 b = widen(__byte_perm(lower, 0, 0x3120));
      return uint4{a.x, a.y, b.x, b.y};
    };
    const uint4 m = load_matrices<true>(row);
    mma_f16(totals[0], operand(m.x, m.y), weights);
    mma_f16(totals[1], operand(m.z, m.w), weights);
  } else {
    UNROLL for (int tile = 0; tile < 2; ++tile) {
      const uint4 m = load_matrices<true>(row + 32 * tile);
      mma_bf16(totals[tile], {m.x, m.z, m.y, m.w}, weights);
    }
  }
}
