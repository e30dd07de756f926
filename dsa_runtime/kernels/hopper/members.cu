// Lists the (row, choice) pairs of each expert, and zeroes the counters of `experts.cu`.
//
// A block lists the experts whose number is its own modulo BLOCKS, so its counts stay in shared memory. The order
// within a list differs from run to run, and no result depends on it.
//
// It also prefetches `early_bytes` of the weights that the next kernel is likely to read first.
//
// Constants: EXPERTS, BLOCKS, THREADS.
#include "head_start.cuh"

constexpr int OWN = (EXPERTS + BLOCKS - 1) / BLOCKS;
constexpr int IN_FLIGHT = 12;  // loads of a thread

struct Shared {
  int counts[OWN];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    members_kernel(const int* chosen, int* counts, int* members, int* counters, i64 pairs, i64 counter_count,
                   const u8* early_weights, i64 early_bytes) {
  Shared& shared = shared_memory<Shared>();
  for (int i = threadIdx.x; i < OWN; i += THREADS) shared.counts[i] = 0;
  __syncthreads();
  prefetch_together(early_weights, early_bytes);
  begin();

  for (int i = blockIdx.x * THREADS + threadIdx.x; i < counter_count; i += BLOCKS * THREADS) counters[i] = 0;
  for (int first = threadIdx.x; first < pairs; first += IN_FLIGHT * THREADS) {
    u32 experts[IN_FLIGHT];  // unsigned, so that a negative choice is too large
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      const int pair = first + i * THREADS;
      experts[i] = pair < int(pairs) ? chosen[pair] : -1;
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 expert = experts[i];
      if (expert >= EXPERTS || expert % BLOCKS != blockIdx.x) continue;
      const int place = atomicAdd(&shared.counts[expert / BLOCKS], 1);
      members[expert * pairs + place] = first + i * THREADS;
    }
  }
  __syncthreads();
  for (int expert = threadIdx.x * BLOCKS + blockIdx.x; expert < EXPERTS; expert += THREADS * BLOCKS) {
    counts[expert] = shared.counts[expert / BLOCKS];
  }
}
