// x @ weight.T in FP8 with block scales, as BF16. Each eight rows take blocks of their own.
#include "thin.cuh"

constexpr int GROUPS = WARPS * STEPS, K = GROUPS * GROUP;

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    linear_kernel(const u8* x, const float* x_scales, const u8* weight, const float* weight_scales, u16* out, i64 rows,
                  i64 outputs) {
  Shared& shared = shared_memory<Shared>();
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, group = threadIdx.x / 32 * STEPS, last = rows - 1;
  const int octets = cdiv(rows, 8), first_row = blockIdx.x % octets * 8, first = blockIdx.x / octets * 16;
  weight += i64(first + g) * K + group * GROUP, weight_scales += first / GROUP * GROUPS + group;
  Product product = {shared, weight, weight + 8 * K};
  product.start(weight_scales, weight_scales);
  begin();

  const int row = first_row + 2 * t;
  x += min(first_row + g, last) * K + group * GROUP, x_scales += group;
  const float *left = x_scales + min(row, last) * GROUPS, *right = x_scales + min(row + 1, last) * GROUPS;
  const float4 total = sum_over_warps(
      shared, product.finish([&](int step) { return load_inputs(x + step * GROUP, left + step, right + step); }));
  if (threadIdx.x >= 32) return;
  out += row * outputs + first + g;
  if (row <= last) out[0] = pack_bf16(total.x, 0), out[8] = pack_bf16(total.z, 0);
  if (row < last) out[outputs] = pack_bf16(total.y, 0), out[outputs + 8] = pack_bf16(total.w, 0);
}
