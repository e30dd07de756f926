// The tensor cores. In a fragment, lane 4 g + t holds rows g and g + 8, and columns 2 t and 2 t + 1 of every eight.
#pragma once
#include "common.cuh"

// Four 8 x 8 matrices of 16-bit values. Lanes 8 i to 8 i + 7 name the rows of the i-th.
template <bool TRANSPOSED>
INLINE uint4 load_matrices(const void* row) {
  uint4 m;
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  }
  return m;
}

INLINE u32 transpose(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// Four e4m3 values as two pairs of float16.
INLINE uint2 widen(u32 bytes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bytes));
  return pairs;
}

// One warp: total [16, 8] += a [16, 16] b [16, 8].
#define WARP_MMA(name, type)                                              \
  INLINE void name(float4& total, uint4 a, uint2 b) {                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
        ".f32 "                                                           \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(total.x), "+f"(total.y), "+f"(total.z), "+f"(total.w)      \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));    \
  }
WARP_MMA(mma_f16, "f16")
WARP_MMA(mma_bf16, "bf16")

// Four warps, asynchronously. An operand in shared memory has rows of 128 bytes and begins at a multiple of 1,024.

// Where a row's 16-byte chunk goes.
INLINE int swizzle(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// Adding n to it moves the operand by 16 n bytes.
INLINE u64 describe(const void* operand) {
  constexpr u64 EIGHT_ROWS = 1024 / 16, SWIZZLED = 1ull << 62;
  return shared_address(operand) % (1 << 18) / 16 | EIGHT_ROWS << 16 | EIGHT_ROWS << 32 | SWIZZLED;
}

INLINE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving the uses of an accumulator across a fence or a wait.
template <int N>
INLINE void pin(float4 (&total)[N]) {
  UNROLL for (float4& d : total) asm volatile("" : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)::"memory");
}

#define FOUR(d) "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
#define SIXTEEN "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"

// total [64, N] = a b, or += with `add`, for an `a` of 32 bytes a row in registers. N is 32 or 64.
#define GROUP_MMA(name, form, flags)                                                                                \
  INLINE void name(float4(&d)[4], uint4 a, u64 b, bool add) {                                                       \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %21, 0; wgmma.mma_async.sync.aligned.m64n32" form " {" SIXTEEN \
                 "}, {%16, %17, %18, %19}, %20, add, " flags "; }"                                                  \
                 : FOUR(d[0]), FOUR(d[1]), FOUR(d[2]), FOUR(d[3])                                                   \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int(add)));                                  \
  }                                                                                                                 \
  INLINE void name(float4(&d)[8], uint4 a, u64 b, bool add) {                                                       \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0; wgmma.mma_async.sync.aligned.m64n64" form " {" SIXTEEN \
                 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "              \
                 "{%32, %33, %34, %35}, %36, add, " flags "; }"                                                     \
                 : FOUR(d[0]), FOUR(d[1]), FOUR(d[2]), FOUR(d[3]), FOUR(d[4]), FOUR(d[5]), FOUR(d[6]), FOUR(d[7])   \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int(add)));                                  \
  }
GROUP_MMA(wgmma_e4m3, "k32.f32.e4m3.e4m3", "1, 1")  // b has a row for each column of the result
