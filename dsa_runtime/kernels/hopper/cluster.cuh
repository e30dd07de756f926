// Data that arrives in a block's shared memory on its own: from global memory, or from another block of the cluster.
// A launch without clusters has clusters of one block.
#pragma once
#include "common.cuh"

INLINE int cluster_size() { return __clusterSizeInBlocks(); }
INLINE int cluster_rank() { return __clusterRelativeBlockRank(); }

// The two halves of a barrier that tells that the others have started, or are done with this block. It orders no
// memory, since that would wait for global memory too.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same variable in another block.
INLINE u32 in_block(const void* variable, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(variable)), "r"(rank));
  return address;
}

INLINE int read_from(int rank, const int& variable) {
  int value;
  asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(value) : "r"(in_block(&variable, rank)) : "memory");
  return value;
}

// Counts arriving bytes. One thread opens it, before a barrier that precedes any use, and one announces each delivery.
struct Mailbox {
  u64 barrier;

  INLINE void open() {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(this))
        : "memory");
  }

  INLINE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // From global memory. The copy engine keeps far more bytes in flight than a multiprocessor's own loads can.
  INLINE void fetch(void* target, const void* source, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(target)),
                 "l"(source), "r"(bytes), "r"(shared_address(this))
                 : "memory");
  }

  // The same for data that is read once, and should not push anything else out of L2.
  INLINE void stream(void* target, const void* source, int bytes) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; "
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(target)),
        "l"(source), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  // To the variable, and through the mailbox, of that name in another block.
  INLINE void send(int rank, const float4& variable, float4 value) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
            in_block(&variable, rank)),
        "r"(in_block(this, rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w));
  }

  INLINE void send(int rank, const i64& variable, i64 value) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %2, [%1];" ::"r"(
                     in_block(&variable, rank)),
                 "r"(in_block(this, rank)), "l"(value));
  }

  INLINE void send(int rank, const int& variable, int value) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(
                     in_block(&variable, rank)),
                 "r"(in_block(this, rank)), "r"(value)
                 : "memory");
  }

  // For the n-th delivery of what was fetched.
  INLINE void await(u32 n) {
    for (int done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; "
          "selp.b32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(n % 2)
          : "memory");
    }
  }

  // For the n-th delivery of what was sent.
  INLINE void await_cluster(u32 n = 0) {
    for (int done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], %2; "
          "selp.b32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(n % 2)
          : "memory");
    }
  }
};
