// The softmax over parts of a row's keys, and merging them. A part's log-sum is the base-2 logarithm of its softmax
// sum.
#pragma once
#include "common.cuh"

constexpr float NO_KEYS = -1e30f;  // below any score, but finite, so that nothing computes inf - inf

INLINE float max_lanes(float x) {
  auto sortable = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };  // it is its own inverse
  return __int_as_float(sortable(__reduce_max_sync(WARP, sortable(__float_as_int(x)))));
}

// What an FP8 key counts towards the softmax's maximum. That bounds weight times scale, which must fit float16.
INLINE float level_of(float score, float largest_scale) {
  constexpr float HEADROOM = 14;  // float16 weights reach 2^14, which leaves them their whole range
  return score + __log2f(fmaxf(largest_scale, 0x1p-60f)) - HEADROOM;
}

// Replaces the parts' log-sums by their shares of the whole, and returns the whole's log-sum. Without any keys, that is
// -inf and the shares are 0.
template <int COUNT>
INLINE float to_shares(float (&parts)[COUNT]) {
  float best = NO_KEYS;
  UNROLL for (float part : parts) best = fmaxf(best, part);
  float mass = 0;
  UNROLL for (float& part : parts) {
    part = fast_exp2(part - best);
    mass += part;
  }
  const float inverse = mass == 0 ? 0 : reciprocal(mass);
  UNROLL for (float& part : parts) part *= inverse;
  return best + __log2f(mass);
}
