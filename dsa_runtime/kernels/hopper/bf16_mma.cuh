// BF16 products on wgmma. As in scaled_mma.cuh, the weights take its 64-wide side, and the rows its side of any width.
#pragma once
#include "scaled_mma.cuh"

// d [64, ROWS] += a b^T for 16 columns, with b in shared memory, and a either there or in registers. The other operands
// come first, so that their numbers are the same for every size.
#define BF16_MMA(ROWS, registers, ...)                                                                                 \
  INLINE void wgmma_bf16(float4(&d)[ROWS / 8], uint4 a, u64 b) {                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #ROWS "k16.f32.bf16.bf16 {" registers                             \
                 "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 0;"                                                                \
                 : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w), "+l"(b), __VA_ARGS__);                                  \
  }                                                                                                                    \
  INLINE void wgmma_bf16(float4(&d)[ROWS / 8], u64 a, u64 b) {                                                         \
    int unused[3] = {};                                                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #ROWS "k16.f32.bf16.bf16 {" registers "}, %3, %4, 1, 1, 1, 0, 0;" \
                 : "+r"(unused[0]), "+r"(unused[1]), "+r"(unused[2]), "+l"(a), "+l"(b), __VA_ARGS__);                  \
  }
#define TOTALS_8 "%5, %6, %7, %8"
#define TOTALS_16 TOTALS_8 ", %9, %10, %11, %12"
#define TOTALS_32 TOTALS_16 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define TOTALS_48 TOTALS_32 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define TOTALS_64 TOTALS_48 ", %29, %30, %31, %32, %33, %34, %35, %36"
BF16_MMA(8, TOTALS_8, FOUR(d[0]))
BF16_MMA(16, TOTALS_16, VALUES_16)
BF16_MMA(32, TOTALS_32, VALUES_32)
BF16_MMA(48, TOTALS_48, VALUES_48)
BF16_MMA(64, TOTALS_64, VALUES_64)
