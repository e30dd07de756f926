// The experts' second GEMM and their weighted sum, for a few rows. Each warp takes one of a row's choices.
//
// It must follow `gate_up`, which has waited for the routes, so that they can be read before `begin`.
#include "thin.cuh"

constexpr int K = STEPS * GROUP;

// Each lane quantizes four of a group's values, and then collects its share.
INLINE Inputs quantize(const u16* group) {
  const uint2 bits = reinterpret_cast<const uint2*>(group)[threadIdx.x % 32];
  const float2 a = unpack_bf16(bits.x), b = unpack_bf16(bits.y);
  const float lane_max = fmaxf(fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(b.x), fabsf(b.y))), 1e-4f);
  const float scale = divide(__int_as_float(__reduce_max_sync(WARP, __float_as_int(lane_max))), 448, 1.0f / 448);
  const float inverse = __fdividef(1, scale);
  const u32 four = pack_e4m3(divide(a.x, scale, inverse), divide(a.y, scale, inverse)) |
                   pack_e4m3(divide(b.x, scale, inverse), divide(b.y, scale, inverse)) << 16;
  auto chunk = [&](int lane) -> uint4 {
    return {__shfl_sync(WARP, four, lane), __shfl_sync(WARP, four, lane + 1), __shfl_sync(WARP, four, lane + 2),
            __shfl_sync(WARP, four, lane + 3)};
  };
  return {{chunk(threadIdx.x % 4 * 4), chunk(threadIdx.x % 4 * 4 + 16)}, {scale, scale}};
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, WARPS <= 10 ? 3 : 1)
    down_kernel(const u16* hidden, const volatile int* chosen, const float* route_weights, const u8* weight,
                const float* weight_scales, u16* out, i64 experts, i64 outputs) {
  Shared& shared = shared_memory<Shared>();
  const int g = threadIdx.x % 32 / 4, tiles = outputs / 16, row = blockIdx.x / tiles, first = blockIdx.x % tiles * 16;
  const int pair = row * WARPS + threadIdx.x / 32, expert = chosen[pair];
  const bool held = expert >= 0 && expert < experts;
  weight += (expert * outputs + first + g) * K, weight_scales += (expert * outputs + first) / GROUP * STEPS;
  Product product = {shared, weight, weight + 8 * K};
  if (held) product.start(weight_scales, weight_scales);
  begin();

  float4 total = {};
  if (held) {
    const float share = route_weights[pair];
    total = product.finish([&](int step) { return quantize(hidden + pair * K + step * GROUP); });
    total.x *= share, total.z *= share;
  }
  total = sum_over_warps(shared, total);
  if (threadIdx.x >= 32 || threadIdx.x % 4) return;
  out += row * outputs + first + g;
  out[0] = pack_bf16(total.x, 0), out[8] = pack_bf16(total.z, 0);
}
