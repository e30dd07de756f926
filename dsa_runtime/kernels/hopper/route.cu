// Chooses one row's experts from the router's product, which comes in splits. A thread sums one expert's logit.
//
// Constants: those of routing.cuh; MOST_SPLITS.
#include "routing.cuh"

struct Shared {
  float scores[EXPERTS];
  float bias[EXPERTS];
};

extern "C" __global__ void __launch_bounds__(EXPERTS)
    route_kernel(const float* logits, i64 splits, const float* bias, int* chosen, float* weights, i64 choices,
                 i64 first_held, float scale) {
  Shared& shared = shared_memory<Shared>();
  const int row = blockIdx.x;
  const int expert = threadIdx.x;
  const float own_bias = bias[expert];
  begin();

  float parts[MOST_SPLITS];
  UNROLL for (int split = 0; split < MOST_SPLITS; ++split) {
    parts[split] = split < int(splits) ? logits[(split * gridDim.x + row) * EXPERTS + expert] : 0;
  }
  float logit = 0;
  UNROLL for (float part : parts) logit += part;
  shared.scores[expert] = sigmoid(logit);
  shared.bias[expert] = own_bias;
  __syncthreads();
  if (__shfl_sync(WARP, threadIdx.x / 32, 0) > 0) return;

  const int lane = threadIdx.x;
  float scores[LANE_EXPERTS];
  UNROLL for (int j = 0; j < LANE_EXPERTS; ++j) scores[j] = shared.scores[32 * j + lane];
  const Choice choice = choose_experts(scores, shared.bias, [](int, int) {});
  if (lane >= choices) return;
  const bool is_routed = lane < TOP_K;  // the shared expert follows the others
  chosen[row * choices + lane] = (is_routed ? choice.expert : EXPERTS) - first_held;
  weights[row * choices + lane] = is_routed ? choice.weight * scale : 1;
}
