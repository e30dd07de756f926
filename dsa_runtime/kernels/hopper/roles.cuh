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

  // All lanes of a warp call it, and agree on the condition.
  INLINE void arrive_if(bool condition) {
    __syncwarp();
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     shared_address(this)),
                 "r"(int(is_elected() && condition))
                 : "memory");
  }

  INLINE void arrive() { arrive_if(true); }
};

// A barrier among some of a block's threads.
template <int NUMBER, int THREADS>
struct Barrier {
  static INLINE void sync() { asm volatile("barrier.sync %0, %1;" ::"n"(NUMBER), "n"(THREADS) : "memory"); }
  static INLINE void arrive() { asm volatile("barrier.arrive %0, %1;" ::"n"(NUMBER), "n"(THREADS) : "memory"); }
};

// A barrier over the cluster's running threads, after which each block may read the others' shared memory.
// It orders no global memory, which would take far longer.
INLINE void cluster_sync() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive();
  cluster_wait();
}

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

INLINE u32 subtract_f16(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Two pairs of float16 as four e4m3 values.
INLINE u32 narrow(u32 first, u32 second) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2; "
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "r"(first), "r"(second));
  return bytes;
}

// Of each half, the larger magnitude, with any sign. A NaN wins.
INLINE u32 larger_bf16(u32 a, u32 b) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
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

// In all, b has a row for each column of the result.
GROUP_MMA(wgmma_f16_by_rows, "k16.f32.f16.f16", "1, 1, 0")
GROUP_MMA(wgmma_bf16_by_rows, "k16.f32.bf16.bf16", "1, 1, 0")
GROUP_MMA(wgmma_e4m3_e5m2, "k32.f32.e4m3.e5m2", "1, 1")

// Issues STEPS wgmmas whose first operands come through registers, and waits for them. They go in batches, and the next
// batch's operands are made while DEPTH batches run. For each step it calls load(step), which starts a load, somewhat
// later operand(step), and then multiply(step, operand). It calls start() just before the first wgmma, and
// issued(step) once a step's batch is on its way.
template <int STEPS, int BATCH, int DEPTH, class Load, class Operand, class Start, class Multiply, class Issued>
INLINE void run_wgmmas(Load load, Operand operand, Start start, Multiply multiply, Issued issued) {
  constexpr int AHEAD = BATCH < 2 ? 2 : BATCH;
  UNROLL for (int step = 0; step < AHEAD; ++step) load(step);
  UNROLL for (int first = 0; first < STEPS; first += BATCH) {
    uint4 operands[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      uint4& a = operands[i] = operand(first + i);
      asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");  // it must be made before the fence
    }
    UNROLL for (int step = first + AHEAD; step < first + AHEAD + BATCH && step < STEPS; ++step) load(step);
    if (first == 0) start();
    begin_wgmma();
    UNROLL for (int i = 0; i < BATCH; ++i) multiply(first + i, operands[i]);
    commit_wgmma();
    UNROLL for (int i = 0; i < BATCH; ++i) issued(first + i);
    if (first + BATCH < STEPS) await_wgmma<DEPTH>();
  }
  await_wgmma<0>();
}
