// The experts' first GEMM and SwiGLU, for a few rows. A block takes eight gates of one row's choice of expert and the
// eight values that go with them, which therefore meet in one lane.
#include "thin.cuh"

constexpr int GROUPS = WARPS * STEPS, K = GROUPS * GROUP;

extern "C" __global__ void __launch_bounds__(32 * WARPS, 3)
    gate_up_kernel(const u8* x, const float* x_scales, const int* chosen, const u8* weight, const float* weight_scales,
                   u16* hidden, i64 choices, i64 experts, i64 width, float limit) {
  Shared& shared = shared_memory<Shared>();
  const int g = threadIdx.x % 32 / 4, group = threadIdx.x / 32 * STEPS, tiles = width / 8;
  const int pair = blockIdx.x / tiles, first = blockIdx.x % tiles * 8, row = pair / int(choices);
  begin();

  const int expert = chosen[pair];
  if (expert < 0 || expert >= experts) return;
  const i64 gate = 2 * width * expert + first;
  weight += (gate + g) * K + group * GROUP, weight_scales += gate / GROUP * GROUPS + group;
  Product product = {shared, weight, weight + width * K};
  product.start(weight_scales, weight_scales + width / GROUP * GROUPS);
  x += row * K + group * GROUP, x_scales += row * GROUPS + group;
  const float4 total = sum_over_warps(shared, product.finish([&](int step) {
    return load_inputs(x + step * GROUP, x_scales + step, x_scales + step);
  }));
  if (threadIdx.x >= 32 || threadIdx.x % 4) return;
  const float2 rounded = unpack_bf16(pack_bf16(total.x, total.z));
  const float opening = rounded.x > limit ? limit : rounded.x;  // unlike fminf, a comparison keeps a NaN
  const float value = fabsf(rounded.y) > limit ? copysignf(limit, rounded.y) : rounded.y;
  hidden[pair * width + first + g] = pack_bf16(opening / (1 + __expf(-opening)) * value, 0);
}
