// The end of a kernel that makes absorbed queries: a head's product with the key half of `kv_b_proj`, and RoPE.
//
// A cluster takes one head. Each of its blocks has computed 32 of the head's columns, and sends them to all.
// Each then absorbs some of the latent's columns.
//
// Constants: NOPE, and those of store_latent.cuh.
#pragma once
#include "cluster.cuh"
#include "mma.cuh"
#include "store_latent.cuh"

constexpr int HEAD_TILES = (NOPE + ROPE) / 16;
constexpr int CLUSTER = HEAD_TILES / 2;
constexpr int LATENT_TILES = (LATENT / 16 + CLUSTER - 1) / CLUSTER;  // of a block

using KeyUp = uint4[NOPE][2 * LATENT_TILES + 1];  // a block's columns; padded for the banks
using HeadOctet = i64[HEAD_TILES][32];            // eight rows of the head in BF16, as `by_row` gives them

template <int THREADS>
INLINE void request_key_up(KeyUp& target, const u16* key_up, int first_column) {
  constexpr int CHUNKS = 2 * LATENT_TILES;
  for (int i = threadIdx.x; i < NOPE * CHUNKS; i += THREADS) {
    const int column = first_column + 8 * (i % CHUNKS);
    copy_async(&target[i / CHUNKS][i % CHUNKS], key_up + i / CHUNKS * LATENT + column, column < LATENT);
  }
}

// A tile of 16 columns by 8 rows in BF16, of which a lane then has columns 2 t, 2 t + 1, 2 t + 8 and 2 t + 9 of row g.
INLINE uint2 by_row(float4 tile) {
  return {transpose(pack_bf16(tile.x, tile.y)), transpose(pack_bf16(tile.z, tile.w))};
}

INLINE uint2 head_tile(const HeadOctet& head, int tile) {
  return reinterpret_cast<const uint2&>(head[tile][threadIdx.x % 32]);
}

INLINE u32 to_f16(u32 bf16_pair) {
  const float2 x = unpack_bf16(bf16_pair);
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x.x), "f"(x.y));
  return pair;
}

// One warp's 16 columns of the latent. `fused_attend.cu` takes them in float16 for an FP8 cache.
template <bool IN_FLOAT16>
INLINE uint2 absorb(const KeyUp& key_up, const HeadOctet& head, int latent_tile) {
  const int lane = threadIdx.x % 32;
  float4 totals[2] = {};  // two chains of MMAs take half as long
  UNROLL for (int tile = 0; tile < NOPE / 16; ++tile) {
    const uint4* row = &key_up[16 * tile + lane / 16 * 8 + lane % 8][2 * latent_tile + lane / 8 % 2];
    mma_bf16(totals[tile % 2], load_matrices<true>(row), head_tile(head, tile));
  }
  const auto& [a, b] = totals;
  const uint2 pairs = by_row({a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w});
  return IN_FLOAT16 ? uint2{to_f16(pairs.x), to_f16(pairs.y)} : pairs;
}

// One warp rotates the head's last 64 columns. `angles` and `out` are row g's, and `out` counts pairs of columns.
INLINE void write_rotated(const HeadOctet& head, const float4* angles, u32* out) {
  const int t = threadIdx.x % 4;
  const float* cos = reinterpret_cast<const float*>(angles);
  const float* sin = cos + 32;
  auto columns = [&](int i) {  // 8 i + 2 t and the next
    const uint2 pairs = head_tile(head, NOPE / 16 + i / 2);
    return unpack_bf16(i % 2 ? pairs.y : pairs.x);
  };
  UNROLL for (int i = 0; i < (INTERLEAVED ? 8 : 4); ++i) {
    const int at = 4 * i + t;
    const float2 x = columns(i);
    if (INTERLEAVED) {
      const float2 rotated = rotate(x.x, x.y, cos[at], sin[at]);
      out[at] = pack_bf16(rotated.x, rotated.y);
    } else {
      const float2 y = columns(i + 4);
      const float2 even = rotate(x.x, y.x, cos[2 * at], sin[2 * at]);
      const float2 odd = rotate(x.y, y.y, cos[2 * at + 1], sin[2 * at + 1]);
      out[at] = pack_bf16(even.x, odd.x);
      out[at + 16] = pack_bf16(even.y, odd.y);
    }
  }
}
