// What `fused_groups.cu` does with a tile of FP8 keys: it scores them, weighs them, and adds them up.
//
// A *vector* is one head of one row. A *quarter* is 128 of the latent's columns, which share a scale.
//
// Constants: those of group_union.cuh and latent_slot.cuh.
#pragma once
#include "group_union.cuh"
#include "latent_slot.cuh"
#include "mma.cuh"
#include "softmax_parts.cuh"

constexpr int HEADS = 8;
constexpr int VECTORS = GROUP_ROWS * HEADS;
constexpr int SLAB = 16;  // keys
constexpr int SLABS = TILE / SLAB;
constexpr int SCORING_WARPS = 8;
constexpr int ADDING_WARPS = 8;
constexpr int LOADING_WARPS = WARPS - SCORING_WARPS - ADDING_WARPS;
static_assert(FP8 && SLOT_BYTES % 128 == 16);  // so that neighbouring keys lie in different banks

using KeyTile = u8[TILE][SLOT_BYTES];

// By quarter. Past the union's last key, both hold anything.
struct alignas(16) Scores {
  float sums[4][VECTORS][TILE + 4];  // padded for the banks
  float scales[4][TILE];
};

struct alignas(16) Weights {
  u32 pairs[4][VECTORS][TILE / 2 + 4];  // in float16, times the keys' scales for a quarter; padded for the banks
  float decays[VECTORS];                // of the earlier tiles' totals
};

// A warp that scores every other slab, on one quarter. A lane has head g of each row's queries, and keys 2 g and
// 2 g + 1. Of every 32 columns of both, it has the eight from 8 t.
struct Scorer {
  uint4 latent[GROUP_ROWS][4];  // in float16
  uint2 rope[GROUP_ROWS];

  INLINE static int quarter() { return threadIdx.x / 32 % 4; }

  // The pointers are to the vectors of head g.
  INLINE void load(int row, const u16* absorbed, const u16* rotated) {
    const int t = threadIdx.x % 4;
    UNROLL for (int i = 0; i < 4; ++i) {
      latent[row][i] = reinterpret_cast<const uint4*>(absorbed)[16 * quarter() + 4 * i + t];
    }
    if (ROPE) rope[row] = reinterpret_cast<const uint2*>(rotated)[4 * quarter() + t];
  }

  INLINE void score_slab(const KeyTile& keys, int slab, Scores& scores) const {
    const int t = threadIdx.x % 4;
    const int key = SLAB * slab + threadIdx.x % 32 / 4 * 2;
    auto eight_bytes = [&](int key, int start) { return reinterpret_cast<const uint2*>(&keys[key][start])[t]; };
    auto operand = [](uint2 even, uint2 odd) { return uint4{even.x, odd.x, even.y, odd.y}; };
    float4 sums[GROUP_ROWS] = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint2 even = eight_bytes(key, 128 * quarter() + 32 * i);
      const uint2 odd = eight_bytes(key + 1, 128 * quarter() + 32 * i);
      const uint4 left = operand(widen(even.x), widen(odd.x));
      UNROLL for (int row = 0; row < GROUP_ROWS; ++row) mma_f16(sums[row], left, {latent[row][i].x, latent[row][i].y});
      const uint4 right = operand(widen(even.y), widen(odd.y));
      UNROLL for (int row = 0; row < GROUP_ROWS; ++row) mma_f16(sums[row], right, {latent[row][i].z, latent[row][i].w});
    }

    auto scale_of = [&](int key) { return reinterpret_cast<const float*>(&keys[key][LATENT])[quarter()]; };
    const float2 scales = {scale_of(key), scale_of(key + 1)};
    if (t == 0) reinterpret_cast<float2&>(scores.scales[quarter()][key]) = scales;
    uint4 rotated = {};
    const int rope_start = ROPE_AT + 32 * quarter();
    if (ROPE) rotated = operand(eight_bytes(key, rope_start), eight_bytes(key + 1, rope_start));
    UNROLL for (int row = 0; row < GROUP_ROWS; ++row) {
      float4 d = {sums[row].x * scales.x, sums[row].y * scales.x, sums[row].z * scales.y, sums[row].w * scales.y};
      if (ROPE) mma_bf16(d, rotated, rope[row]);
      auto* heads = &scores.sums[quarter()][HEADS * row + 2 * t];
      reinterpret_cast<float2&>(heads[0][key]) = {d.x, d.z};
      reinterpret_cast<float2&>(heads[1][key]) = {d.y, d.w};
    }
  }

  // `count` keys remain, of which the tile has the first.
  INLINE void score(const KeyTile& keys, int count, Scores& scores) const {
    ROLLED for (int slab = threadIdx.x / 128; slab < SLABS && SLAB * slab < count; slab += SCORING_WARPS / 4) {
      score_slab(keys, slab, scores);
    }
  }
};

INLINE int adding_warp() { return threadIdx.x / 32 % ADDING_WARPS; }

// Each adding warp takes the softmax of some heads of one row.
constexpr int OWN_VECTORS = VECTORS / ADDING_WARPS;
INLINE int own_vector(int i) { return adding_warp() * OWN_VECTORS + i; }
INLINE int own_row() { return own_vector(0) / HEADS; }

// A lane's two adjacent keys of a tile. One that the row has not selected gets the weight zero, even if it holds NaN.
struct ScoredKeys {
  float2 scores[OWN_VECTORS];  // in base 2
  float2 scales[4];

  // `marks` are the tile's.
  INLINE static ScoredKeys load(const Scores& scores, const u8* marks, float softmax_scale) {
    const int lane = threadIdx.x % 32;
    const u32 both_marks = reinterpret_cast<const u16*>(marks)[lane] >> own_row();
    const bool has_even = both_marks & 1;
    const bool has_odd = both_marks >> 8 & 1;
    ScoredKeys keys;
    UNROLL for (int i = 0; i < OWN_VECTORS; ++i) {
      float2 sum = reinterpret_cast<const float2*>(scores.sums[0][own_vector(i)])[lane];
      UNROLL for (int quarter = 1; quarter < 4; ++quarter) {
        const float2 part = reinterpret_cast<const float2*>(scores.sums[quarter][own_vector(i)])[lane];
        sum = {sum.x + part.x, sum.y + part.y};
      }
      keys.scores[i] = {has_even ? sum.x * softmax_scale : -INF, has_odd ? sum.y * softmax_scale : -INF};
    }
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
      const float2 stored = reinterpret_cast<const float2*>(scores.scales[quarter])[lane];
      keys.scales[quarter] = {has_even ? stored.x : 0, has_odd ? stored.y : 0};
    }
    return keys;
  }

  INLINE float2 largest_scales() const {
    float2 largest = {};
    UNROLL for (float2 two : scales) largest = {fmaxf(largest.x, fabsf(two.x)), fmaxf(largest.y, fabsf(two.y))};
    return largest;
  }
};

// The running softmax of a warp's vectors.
struct Softmax {
  float best[OWN_VECTORS] = {NO_KEYS, NO_KEYS, NO_KEYS, NO_KEYS};
  float mass[OWN_VECTORS] = {};  // of this lane's keys

  INLINE void weigh(const ScoredKeys& keys, Weights& weights) {
    const int lane = threadIdx.x % 32;
    const float2 largest = keys.largest_scales();
    float tops[OWN_VECTORS];
    UNROLL for (int i = 0; i < OWN_VECTORS; ++i) {
      const float level = fmaxf(level_of(keys.scores[i].x, largest.x), level_of(keys.scores[i].y, largest.y));
      tops[i] = max_lanes(fmaxf(best[i], level));
    }

    UNROLL for (int i = 0; i < OWN_VECTORS; ++i) {
      const float decay = fast_exp2(best[i] - tops[i]);
      const float even = fast_exp2(keys.scores[i].x - tops[i]);
      const float odd = fast_exp2(keys.scores[i].y - tops[i]);
      best[i] = tops[i];
      mass[i] = mass[i] * decay + (even + odd);
      if (lane == 0) weights.decays[own_vector(i)] = decay;
      UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        const float2 scales = keys.scales[quarter];
        weights.pairs[quarter][own_vector(i)][lane] = pack_f16(even * scales.x, odd * scales.y);
      }
    }
  }
};

// A weight of zero would keep a NaN, which is in some other row's key or past the last key. The rows that selected such
// a key have NaN scores anyway.
INLINE u32 without_nan(u32 f16_pair) {
  constexpr u32 LARGEST_E4M3 = 0x5F005F00;
  asm("min.f16x2 %0, %0, %1;" : "+r"(f16_pair) : "r"(LARGEST_E4M3));
  return f16_pair;
}

// A warp that adds up 64 columns of the weighted keys. Of every 16, a lane has columns 2 g and 2 g + 1, for heads 2 t
// (x, z) and 2 t + 1 (y, w) of each row.
struct Adder {
  static constexpr int COLUMNS = LATENT / ADDING_WARPS;
  float4 totals[GROUP_ROWS][COLUMNS / 16] = {};

  INLINE static int first_column() { return adding_warp() * COLUMNS; }

  // `factors` has one for each vector.
  INLINE void multiply(const float* factors) {
    UNROLL for (int row = 0; row < GROUP_ROWS; ++row) {
      const float2 two = reinterpret_cast<const float2*>(factors + HEADS * row)[threadIdx.x % 4];
      UNROLL for (float4& d : totals[row]) d = {d.x * two.x, d.y * two.y, d.z * two.x, d.w * two.y};
    }
  }

  INLINE void add_slab(const KeyTile& keys, int slab, const Weights& weights) {
    const int lane = threadIdx.x % 32;
    uint2 row_weights[GROUP_ROWS];
    UNROLL for (int row = 0; row < GROUP_ROWS; row += 2) {
      const int vector = HEADS * (row + lane / 16) + lane % 8;
      const uint4 m = load_matrices<false>(&weights.pairs[first_column() / 128][vector][8 * slab + lane / 8 % 2 * 4]);
      row_weights[row] = {m.x, m.y};
      row_weights[row + 1] = {m.z, m.w};
    }

    // Bytes are transposed in pairs, so a word holds two columns of two keys.
    auto operand = [](u32 upper, u32 lower) {
      const uint2 a = widen(__byte_perm(upper, 0, 0x3120));
      const uint2 b = widen(__byte_perm(lower, 0, 0x3120));
      return uint4{without_nan(a.x), without_nan(a.y), without_nan(b.x), without_nan(b.y)};
    };
    UNROLL for (int i = 0; i < COLUMNS / 16; i += 2) {
      const uint4 m = load_matrices<true>(&keys[SLAB * slab + lane % 16][first_column() + 16 * (i + lane / 16)]);
      const uint4 left = operand(m.x, m.y);
      const uint4 right = operand(m.z, m.w);
      UNROLL for (int row = 0; row < GROUP_ROWS; ++row) {
        mma_f16(totals[row][i], left, row_weights[row]);
        mma_f16(totals[row][i + 1], right, row_weights[row]);
      }
    }
  }

  // `count` keys remain, of which the tile has the first.
  INLINE void add(const KeyTile& keys, int count, const Weights& weights) {
    multiply(weights.decays);
    ROLLED for (int slab = 0; slab < SLABS && SLAB * slab < count; ++slab) add_slab(keys, slab, weights);
  }

  // `out` has the vectors of a row, of which `heads` exist.
  INLINE void store(int row, u16* out, int heads) const {
    const int head = threadIdx.x % 4 * 2;
    u32* pairs = reinterpret_cast<u32*>(out + head * LATENT + first_column()) + threadIdx.x % 32 / 4;
    UNROLL for (int i = 0; i < COLUMNS / 16; ++i) {
      const float4 d = totals[row][i];
      if (head < heads) pairs[8 * i] = pack_bf16(d.x, d.z);
      if (head + 1 < heads) pairs[8 * i + LATENT / 2] = pack_bf16(d.y, d.w);
    }
  }
};
