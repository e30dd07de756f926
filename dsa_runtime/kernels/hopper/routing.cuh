// One warp chooses one row's experts, as the op `route` does. Lane i holds the experts i, i + 32 and so on.
//
// Constants: EXPERTS, a multiple of 32; TOP_K; NORMALIZE; TOP_GROUPS, the groups of 32 experts that a row may choose
// from.
#pragma once
#include "keys.cuh"

constexpr int LANE_EXPERTS = EXPERTS / 32;
constexpr int ABSENT = NAN_KEY - 1;  // so even a row of NaN gets TOP_K real experts

struct Choice {
  int expert;
  float weight;
};

// The key of the sum of the two best of the lanes' values.
INLINE int rank_of_group(int key) {
  const int best = __reduce_max_sync(WARP, key);
  const int holder = __ffs(__ballot_sync(WARP, key == best)) - 1;
  const int second = __reduce_max_sync(WARP, threadIdx.x % 32 == holder ? ABSENT : key);
  return to_key(from_key(best) + from_key(second));
}

// Lane j counts the groups that are ahead of group j. Ties go to the earlier group.
INLINE void keep_best_groups(int (&keys)[LANE_EXPERTS]) {
  const int lane = threadIdx.x % 32;
  int ranks[LANE_EXPERTS];
  int own = ABSENT;
  UNROLL for (int j = 0; j < LANE_EXPERTS; ++j) {
    ranks[j] = rank_of_group(keys[j]);
    if (j == lane) own = ranks[j];
  }
  int ahead = 0;
  UNROLL for (int j = 0; j < LANE_EXPERTS; ++j) ahead += ranks[j] > own || (ranks[j] == own && j < lane);
  const u32 kept = __ballot_sync(WARP, ahead < TOP_GROUPS);
  UNROLL for (int j = 0; j < LANE_EXPERTS; ++j) {
    if (!(kept >> j & 1)) keys[j] = ABSENT;
  }
}

// Returns the best expert, the lowest among equals, and strikes it out.
INLINE int take_best(int (&keys)[LANE_EXPERTS]) {
  const int lane = threadIdx.x % 32;
  int lane_key = keys[0];
  UNROLL for (int j = 1; j < LANE_EXPERTS; ++j) lane_key = max(lane_key, keys[j]);
  int lane_expert = 0;
  UNROLL for (int j = LANE_EXPERTS - 1; j >= 0; --j) {
    if (keys[j] == lane_key) lane_expert = 32 * j + lane;
  }
  const int best_key = __reduce_max_sync(WARP, lane_key);
  const int best = __reduce_min_sync(WARP, lane_key == best_key ? lane_expert : EXPERTS);
  UNROLL for (int j = 0; j < LANE_EXPERTS; ++j) {
    if (32 * j + lane == best) keys[j] = ABSENT;
  }
  return best;
}

// `scores` are the sigmoids of the logits. Lane i gets the i-th best choice, for i below TOP_K.
// All lanes call `on_choice(i, expert)` as soon as each choice is known.
template <class Callback>
INLINE Choice choose_experts(const float (&scores)[LANE_EXPERTS], const float* bias, Callback on_choice) {
  const int lane = threadIdx.x % 32;
  int keys[LANE_EXPERTS];
  UNROLL for (int j = 0; j < LANE_EXPERTS; ++j) keys[j] = to_key(scores[j] + bias[32 * j + lane]);
  if constexpr (TOP_GROUPS < LANE_EXPERTS) keep_best_groups(keys);

  Choice choice = {};
  ROLLED for (int i = 0; i < TOP_K; ++i) {
    const int expert = take_best(keys);
    on_choice(i, expert);
    if (lane == i) choice.expert = expert;
  }
  UNROLL for (int j = 0; j < LANE_EXPERTS; ++j) {
    const float score = __shfl_sync(WARP, scores[j], choice.expert % 32);
    if (lane < TOP_K && choice.expert / 32 == j) choice.weight = score;
  }
  if constexpr (NORMALIZE) choice.weight = __fdividef(choice.weight, sum_lanes<TOP_K>(choice.weight) + 1e-20f);
  return choice;
}
