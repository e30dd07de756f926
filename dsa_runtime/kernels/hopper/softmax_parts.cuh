// Merging attention over several parts of a row's keys. A part's log-sum is the base-2 logarithm of its softmax sum.
#pragma once
#include "common.cuh"

constexpr float NO_KEYS = -1e30f;  // below any score, but finite, so that nothing computes inf - inf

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
