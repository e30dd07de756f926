// What the warps of a pipelined GEMM need: barriers between those that load and those that multiply, and TMA copies.
#pragma once
#include "common.cuh"

// An mbarrier. Each of its phases ends once `count` threads have arrived and the announced bytes have landed.
struct Barrier {
  u64 state;

  // One thread opens it, before a `__syncthreads` that precedes any use.
  INLINE void open(int count) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(this)),
        "r"(count)
        : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // One arrival for a whole warp.
  INLINE void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  // Arrives, and announces bytes that TMA will deliver.
  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives later, when this thread's `copy_async`s so far have landed.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Waits for the end of a phase, counted from 0. Phase -1 has ended at the start.
  INLINE void await(int phase) {
    for (int done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; "
          "selp.b32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(phase & 1)
          : "memory");
    }
  }
};

// A ring of buffers that one side fills and the other empties. Use number `turn` takes the buffer `turn % SIZE`.
template <int SIZE>
struct Ring {
  Barrier filled[SIZE];
  Barrier emptied[SIZE];

  INLINE void open(int fillers, int emptiers) {
    for (int i = 0; i < SIZE; ++i) {
      filled[i].open(fillers);
      emptied[i].open(emptiers);
    }
  }

  INLINE Barrier& filling(u32 turn) { return filled[turn % SIZE]; }
  INLINE void await_empty(u32 turn) { emptied[turn % SIZE].await(turn / SIZE - 1); }
  INLINE void await_full(u32 turn) { filled[turn % SIZE].await(turn / SIZE); }
  INLINE void release_as_warp(u32 turn) { emptied[turn % SIZE].arrive_as_warp(); }
};

// Policies for L2.
INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

INLINE u64 evict_normally() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// An FP8 matrix as `TensorMap` in tensor_map.py describes it. It must be a `__grid_constant__` argument.
template <int INTERLEAVE>
struct alignas(64) TensorMap {
  static constexpr int RUN = INTERLEAVE > 1 ? 8 * INTERLEAVE : 1;  // rows
  u64 opaque[16];

  INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  // Copies the tile that begins at this row and column. Rows past the matrix's end arrive as zeros.
  INLINE void fetch(void* target, int row, int column, Barrier& barrier, u64 policy) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, 0, 0, %3}], [%4], %5;" ::"r"(shared_address(target)),
        "l"(this), "r"(column), "r"(row / RUN), "r"(shared_address(&barrier)), "l"(policy)
        : "memory");
  }
};

// `copy_async` for one float.
INLINE void copy_async(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source));
}

// A `__syncthreads` for the block's first THREADS threads.
template <int THREADS>
INLINE void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}
