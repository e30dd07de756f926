// How a warp of attend_wide.cu's adders turns one octet's scores into weights.
//
// Lane 4 g + t has vectors 2 t and 2 t + 1, and keys g and g + 8 of every slab.
#pragma once
#include "attend_block.cuh"

// Over the eight lanes that have the same two vectors.
template <class Combine>
INLINE float2 reduce_keys(float2 x, Combine combine) {
  UNROLL for (int lanes : {4, 8, 16}) {
    x = {combine(x.x, __shfl_xor_sync(WARP, x.x, lanes)), combine(x.y, __shfl_xor_sync(WARP, x.y, lanes))};
  }
  return x;
}

INLINE u32 pack_weights(float first, float second) { return FP8 ? pack_f16(first, second) : pack_bf16(first, second); }

// The bits of 2^15. Float16 holds weights up to there, so the running maximum rarely has to follow the scores.
constexpr u32 WEIGHT_LIMIT = FP8 ? 0x7800 : 0x4700;

// A lane's weights for a tile. Each is multiplied by 2^level of its key, since the key's values are divided by that.
struct Weights {
  uint2 packed[SLABS];
  float2 masses;  // the softmax's, with this tile

  INLINE bool overflow() const {
    u32 largest = 0;
    UNROLL for (uint2 four : packed) largest = __vimax3_u16x2(largest, four.x, four.y);
    return __any_sync(WARP, max(largest >> 16, largest & 0xFFFF) > WEIGHT_LIMIT);
  }
};

// A lane's view of its octet's scores in a tile.
struct OctetScores {
  Turn turn;
  float2 unit;  // of the lane's two vectors, with FP8 keys
  int octet;
  u32 lane;
  u32 weight_row;  // where the lane's row of a stmatrix lies in the weights, for the first two slabs

  // As in `KeyNotes`.
  INLINE float4 levels(int slab) const {
#if FP8
    return turn.stage().notes.levels[slab][lane / 4];
#else
    return {0, 1, 0, 1};
#endif
  }

  // The base-2 logarithms of four weights, before the running maximum is subtracted.
  INLINE float4 exponents(int slab) const {
    const float4 s = ScorePlaces(turn, lane).at(octet, slab);
    if (!FP8) return s;
    const float4 level = levels(slab);
    return {s.x * unit.x + level.x, s.y * unit.y + level.x, s.z * unit.x + level.z, s.w * unit.y + level.z};
  }
};

// The running softmax of one octet.
struct Softmax {
  float2 best = {FLOOR, FLOOR};  // what the weights are relative to, in base 2
  float2 masses = {};            // of the lane's keys

  // Raises `best` to the tile's largest exponent, and notes how the totals decay.
  INLINE void follow(const OctetScores& scores) {
    float2 top = best;
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      const float4 e = scores.exponents(slab);
      top = {fmaxf(top.x, fmaxf(e.x, e.z)), fmaxf(top.y, fmaxf(e.y, e.w))};
    }
    top = reduce_keys(top, [](float a, float b) { return fmaxf(a, b); });
    const float2 decay = {fast_exp2(best.x - top.x), fast_exp2(best.y - top.y)};
    best = top;
    masses = {masses.x * decay.x, masses.y * decay.y};
    if (scores.lane < 4) pair_of(scores.turn.stage().rescaling.factors, scores.octet, scores.lane) = decay;
    __syncwarp();
  }

  INLINE Weights weights(const OctetScores& scores) const {
    Weights found = {.masses = masses};
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      const float4 e = scores.exponents(slab);
      const float4 level = scores.levels(slab);
      const float4 w = {fast_exp2(e.x - best.x), fast_exp2(e.y - best.y), fast_exp2(e.z - best.x),
                        fast_exp2(e.w - best.y)};
      float2& mass = found.masses;
      mass = {mass.x + w.x * level.y + w.z * level.w, mass.y + w.y * level.y + w.w * level.w};
      found.packed[slab] = {pack_weights(w.x, w.y), pack_weights(w.z, w.w)};
    }
    asm volatile("" : "+f"(found.masses.x), "+f"(found.masses.y));  // or all weights would be kept for a later sum
    return found;
  }

  // Writes the octet's weights for a tile that has been scored, with a row for each vector.
  INLINE void weigh(const OctetScores& scores, bool begins_stretch) {
    bool follows = begins_stretch;
    Weights found;
    while (true) {  // at most twice
      if (follows) follow(scores);
      found = weights(scores);
      if (follows || !found.overflow()) break;
      follows = true;
    }
    masses = found.masses;
    __syncwarp();  // the weights overwrite scores
    UNROLL for (int slab = 0; slab < SLABS; slab += 2) {
      const uint2 first = found.packed[slab];
      const uint2 second = found.packed[slab + 1];
      store_transposed(scores.turn.weights() + (scores.weight_row ^ 32 * slab), {first.x, first.y, second.x, second.y});
    }
    scores.turn.stage().rescaling.has_decay[scores.octet] = follows && !begins_stretch;
    fence_async();
    scores.turn.stage().weighed.arrive();
  }

  // That of vector 2 t + g % 2.
  INLINE Sum sum(u32 lane) const {
    const float2 mass = reduce_keys(masses, [](float a, float b) { return a + b; });
    return lane / 4 % 2 ? Sum{best.y, mass.y} : Sum{best.x, mass.x};
  }
};
