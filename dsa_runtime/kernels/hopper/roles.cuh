// For a kernel whose warpgroups have different roles, and hand buffers to one another.
#pragma once
#include "cluster.cuh"
#include "mma.cuh"

// A mailbox at which several warps arrive. Whoever awaits it then sees what they wrote before.
struct Signal : Mailbox {
  INLINE void open(int warps) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(warps) : "memory");
  }

  // Announces bytes without arriving.
  INLINE void expect_more(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // All lanes of a warp call it.
  INLINE void arrive() {
    __syncwarp();
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     shared_address(this)),
                 "r"(int(is_elected()))
                 : "memory");
  }
};

// A barrier among some of a block's threads.
template <int NUMBER, int THREADS>
struct Barrier {
  static INLINE void sync() { asm volatile("barrier.sync %0, %1;" ::"n"(NUMBER), "n"(THREADS) : "memory"); }

  // Also tells whether the condition holds in any of the threads.
  static INLINE bool any(bool condition) {
    int found;
    asm volatile(
        "{ .reg .pred own, any; setp.ne.b32 own, %1, 0; barrier.red.or.pred any, %2, %3, own; "
        "selp.b32 %0, 1, 0, any; }"
        : "=r"(found)
        : "r"(int(condition)), "n"(NUMBER), "n"(THREADS)
        : "memory");
    return found;
  }
};

// A barrier over the cluster's running threads, after which each block may read the others' shared memory.
INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same variable in another block of the cluster, for ordinary loads.
template <class Type>
INLINE const Type& of_block(int rank, const Type& variable) {
  const Type* address;
  asm("mapa.u64 %0, %1, %2;" : "=l"(address) : "l"(&variable), "r"(rank));
  return *address;
}

// Stores four 8 x 8 matrices of 16-bit values. Lanes 8 i to 8 i + 7 name where the columns of the i-th go.
INLINE void store_transposed(void* column, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(column)),
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

INLINE u32 multiply_f16(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE u32 multiply_bf16(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// `describe` for use in a loop. The compiler would otherwise keep every step's descriptor in registers of its own.
struct Descriptor {
  u32 low;
  u32 high;

  INLINE explicit Descriptor(const void* operand)
      : low(__shfl_sync(WARP, u32(describe(operand)), 0)), high(describe(operand) >> 32) {}

  INLINE u64 after(int bytes) const { return u64(high) << 32 | low + bytes / 16; }
};

// In both, b has a row for each column of the result.
GROUP_MMA(wgmma_f16_by_rows, "m64n64k16.f32.f16.f16", "1, 1, 0")
GROUP_MMA(wgmma_bf16_by_rows, "m64n64k16.f32.bf16.bf16", "1, 1, 0")

// Issues STEPS wgmmas whose first operands come through registers, and waits for them. They go in batches, and the next
// batch's operands are made while DEPTH batches run. For each step it calls load(step), which starts a load, somewhat
// later operand(step), and then multiply(step, operand). It calls issued(step) once a step's batch is on its way.
template <int STEPS, int BATCH, int DEPTH, class Load, class Operand, class Multiply, class Issued>
INLINE void run_wgmmas(Load load, Operand operand, Multiply multiply, Issued issued) {
  constexpr int AHEAD = BATCH < 2 ? 2 : BATCH;
  UNROLL for (int step = 0; step < AHEAD; ++step) load(step);
  UNROLL for (int first = 0; first < STEPS; first += BATCH) {
    uint4 operands[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      uint4& a = operands[i] = operand(first + i);
      asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");  // it must be made before the fence
    }
    UNROLL for (int step = first + AHEAD; step < first + AHEAD + BATCH && step < STEPS; ++step) load(step);
    begin_wgmma();
    UNROLL for (int i = 0; i < BATCH; ++i) multiply(first + i, operands[i]);
    commit_wgmma();
    UNROLL for (int i = 0; i < BATCH; ++i) issued(first + i);
    if (first + BATCH < STEPS) await_wgmma<DEPTH>();
  }
  await_wgmma<0>();
}
