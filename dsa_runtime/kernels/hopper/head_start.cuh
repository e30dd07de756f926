// Weights that a kernel sends to L2 for a later one, while the memory would otherwise be idle.
#pragma once
#include "common.cuh"

// One warp of each block takes a part. Like `prefetch`, it may come before `begin`.
INLINE void prefetch_together(const u8* weights, int bytes) {
  constexpr int PREFETCH_BYTES = 16384;
  if (threadIdx.x >= 32) return;
  const int first = threadIdx.x * gridDim.x + blockIdx.x;
  ROLLED for (int at = first * PREFETCH_BYTES; at < bytes; at += 32 * gridDim.x * PREFETCH_BYTES) {
    prefetch(weights + at, min(PREFETCH_BYTES, bytes - at));
  }
}
