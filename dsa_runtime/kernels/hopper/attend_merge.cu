// Merges the partial results of the jobs that attend_wide.cu has split. Each warp takes one vector.
//
// Constants: VECTORS, which is 64.
#include "attend_output.cuh"

constexpr int WARPS = 8;

struct Shared {};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    attend_merge_kernel(const u16* results, const Sum* sums, u16* out, float* log_sums, i64 rows, i64 heads, i64 parts,
                        i64 block_parts) {
  const int warp = blockIdx.x * WARPS + threadIdx.x / 32;
  const int job = warp / VECTORS;
  const int vector = warp % VECTORS;
  const Schedule schedule = {.parts = int(parts), .block_parts = int(block_parts)};
  const int first = schedule.first_partial(job);
  const int count = schedule.end_partial(job) - first;
  const Vectors vectors = Jobs{int(rows), int(heads), 6}.vectors(job);
  auto result_of = [&](int n) {
    const int index = (first + n) * VECTORS + vector;
    return Result::load(results + index * LATENT, sums[index]);
  };
  begin();
  Output{out, log_sums}.write(vectors, vector, merge(count, result_of));
}
