// A ring of buffers that the two blocks of a cluster fill together. Each loads half, and TMA delivers that to both.
//
// The ring's emptiers are the warps of both blocks. A block must not end while the other can still release a buffer.
#pragma once
#include "cluster.cuh"
#include "pipeline.cuh"

constexpr int PAIR = 2;

// `TensorMap::fetch`, to the same place and through the same barrier in both blocks.
template <int INTERLEAVE>
INLINE void fetch_for_pair(const TensorMap<INTERLEAVE>& map, void* target, int row, int column, Barrier& barrier) {
  constexpr u16 BOTH = 0b11;
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, 0, 0, %3}], [%4], %5;" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row / map.RUN), "r"(shared_address(&barrier)), "h"(BOTH)
      : "memory");
}

// Tells both blocks that this warp is done with a buffer.
template <int SIZE>
INLINE void release_for_pair(Ring<SIZE>& ring, u32 turn) {
  const int lane = threadIdx.x % 32;
  const u32 barrier = in_block(&ring.emptied[turn % SIZE], lane % PAIR);
  __syncwarp();
  if (lane < PAIR) asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
