// Sparse attention for many query vectors at a time: 64 heads of one row, or all heads of a row group.
//
// A block works through its stretches of the jobs (attend_schedule.cuh) in tiles of 64 keys. Its four warpgroups have
// three roles, which work on different tiles at once:
// - the fetcher copies each key to shared memory as it lies in the cache (attend_fetcher.cuh),
// - the scorer multiplies a tile's keys with the queries (attend_scorer.cuh),
// - two adders take its softmax, and sum its weighted keys (attend_adders.cuh).
// Keys are the operand that wgmma takes from registers. So shared memory never holds widened FP8 keys.
//
// Constants: FP8; ROPE, 64 or 0; UNION, if the keys are a row group's union from attend_union.cu, with a mask for each;
// VECTORS, in a job, which is 64, or with UNION also 32.
#include "attend_adders.cuh"
#include "attend_fetcher.cuh"
#include "attend_scorer.cuh"

static_assert(VECTORS == 64 || (UNION && VECTORS == 32));

constexpr int ADDER_REGISTERS = 184;
constexpr int FETCHER_REGISTERS = 32;
constexpr int SCORER_REGISTERS = 512 - 2 * ADDER_REGISTERS - FETCHER_REGISTERS;

INLINE int multiprocessors() {
  int count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}

// In a launch with clusters, each block must have one stretch, and each cluster one job.
//
// With UNION, `lists` has the groups' unions and `lengths` their lengths, a group has VECTORS >> row_shift rows, and
// each block has one stretch. The previous launch is then attend.cu for the other groups. It writes no input of this
// one, so `begin` can come last.
extern "C" __global__ void __launch_bounds__(512, 1)
    attend_wide_kernel(const u16* queries, i64 row_stride, i64 head_stride, const u16* rotated_queries,
                       i64 rotated_row_stride, i64 rotated_head_stride, const u8* cache, const int* lists, u16* out,
                       i64 heads, i64 k, float scale, float* log_sums, const int* lengths, i64 rows, i64 row_shift,
                       u16* partial_results, Sum* partial_sums, i64 jobs, i64 waves, i64 split_jobs, i64 parts,
                       i64 block_parts) {
  Shared& shared = shared_memory<Shared>();
  const int warpgroup = uniform(threadIdx.x / 128);
  const Inputs inputs = {
      {{queries, row_stride, head_stride}, {rotated_queries, rotated_row_stride, rotated_head_stride}, scale},
      cache,
      {lists, int(k), lengths},
      {int(rows), int(heads), int(row_shift)},
      {int(jobs), int(waves), int(split_jobs), int(parts), int(block_parts)},
  };
  const int first_job = inputs.schedule.stretch(0).job;
  if (UNION && lengths[first_job] < 0) {
    if (blockIdx.x == 0) begin();  // the launch must not end before the previous one
    return;
  }
  const Vectors first_vectors = inputs.jobs.vectors(first_job);
  if (threadIdx.x == 0) {
    UNROLL for (Stage& stage : shared.stages) {
      stage.fetched.open(4);
      stage.scored.open(4);
      stage.weighed.open(OCTETS);
      UNROLL for (Signal& slab : stage.added) slab.open(8);
    }
    fence_async();
  }
  __syncthreads();
  if (!UNION) begin();

  if (warpgroup == 3) {
    shrink_registers<FETCHER_REGISTERS>();
    run_fetcher(shared, inputs);
  } else if (warpgroup == 2) {
    shrink_registers<SCORER_REGISTERS>();
    run_scorer(shared, inputs.queries, inputs.jobs);
    // The block that is likely to follow on this multiprocessor finds its queries in L2.
    const int later_job = first_job - multiprocessors();
    if (UNION && later_job >= 0) inputs.queries.prefetch_job(inputs.jobs.vectors(later_job));
  } else {
    grow_registers<ADDER_REGISTERS>();
    prepare<8>(shared, inputs.queries, first_vectors, 0, [] {});
    StartBarrier::arrive();
    run_adders(shared, inputs.jobs, {out, log_sums}, {partial_results, partial_sums});
  }
}
