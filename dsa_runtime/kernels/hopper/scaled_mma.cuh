// FP8 products with block scales on wgmma. The weights take its 64-wide side, and the rows its side of any width.
//
// So a thread's `float4` number j holds rows 8 j + 2 t (x, z) and 8 j + 2 t + 1 (y, w), for its warp's outputs g (x, y)
// and g + 8 (z, w).
#pragma once
#include "mma.cuh"

constexpr int GROUP = 128;

// d [64, ROWS] = a b^T, or += with `add`, for 32 columns of both in shared memory. The other operands come first, so
// that their numbers are the same for every size.
#define SHARED_MMA(ROWS, registers, ...)                                                             \
  INLINE void wgmma_e4m3(float4(&d)[ROWS / 8], u64 a, u64 b, int add) {                              \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n" #ROWS \
                 "k32.f32.e4m3.e4m3 {" registers "}, %0, %1, add, 1, 1; }"                           \
                 : "+l"(a), "+l"(b), "+r"(add), __VA_ARGS__);                                        \
  }
#define NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define NAMES_32 NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define NAMES_48 NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define NAMES_64 NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define NAMES_72 NAMES_64 ", %35, %36, %37, %38"
#define NAMES_80 NAMES_72 ", %39, %40, %41, %42"
#define NAMES_96 NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define NAMES_104 NAMES_96 ", %51, %52, %53, %54"
#define NAMES_128 NAMES_104 ", %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define VALUES_16 FOUR(d[0]), FOUR(d[1])
#define VALUES_32 VALUES_16, FOUR(d[2]), FOUR(d[3])
#define VALUES_48 VALUES_32, FOUR(d[4]), FOUR(d[5])
#define VALUES_64 VALUES_48, FOUR(d[6]), FOUR(d[7])
#define VALUES_72 VALUES_64, FOUR(d[8])
#define VALUES_80 VALUES_72, FOUR(d[9])
#define VALUES_96 VALUES_80, FOUR(d[10]), FOUR(d[11])
#define VALUES_104 VALUES_96, FOUR(d[12])
#define VALUES_128 VALUES_104, FOUR(d[13]), FOUR(d[14]), FOUR(d[15])
SHARED_MMA(16, NAMES_16, VALUES_16)
SHARED_MMA(32, NAMES_32, VALUES_32)
SHARED_MMA(48, NAMES_48, VALUES_48)
SHARED_MMA(64, NAMES_64, VALUES_64)
SHARED_MMA(72, NAMES_72, VALUES_72)
SHARED_MMA(80, NAMES_80, VALUES_80)
SHARED_MMA(96, NAMES_96, VALUES_96)
SHARED_MMA(104, NAMES_104, VALUES_104)
SHARED_MMA(128, NAMES_128, VALUES_128)

// An operand in shared memory, with rows of 128 bytes, whose runs of eight rows lie STRIDE bytes apart. It is
// `describe` with its arithmetic in 32 bits, which the compiler can do in uniform registers.
template <int STRIDE = 8 * GROUP>
struct Operand {
  u32 start;  // in units of 16 bytes

  INLINE Operand after(u32 bytes) const { return {start + bytes / 16}; }
  INLINE operator u64() const { return start | u64(STRIDE / 16) << 32 | 1ull << 62; }
};

// The `start` of an operand. The shuffle shows the compiler that it is the same in all lanes.
INLINE u32 start_of(const void* operand) { return __shfl_sync(WARP, shared_address(operand) % (1 << 18) / 16, 0); }

// Starts the product of one group of 128 inputs. wgmma sums FP8 products with only about 14 bits, so it never sums
// more.
template <int OCTETS, int STRIDE>
INLINE void start_group(float4 (&product)[OCTETS], Operand<STRIDE> weights, Operand<> rows) {
  begin_wgmma();
  UNROLL for (int i = 0; i < GROUP / 32; ++i) wgmma_e4m3(product, weights.after(32 * i), rows.after(32 * i), i > 0);
  commit_wgmma();
}

// Adds a finished product to `total` [OCTETS]. Each row's is multiplied by its scale and by `factor`.
template <int OCTETS>
INLINE void add_scaled(float4* total, float4 (&product)[OCTETS], const float* row_scales, float factor) {
  pin(product);
  UNROLL for (int j = 0; j < OCTETS; ++j) {
    const float2 scales = reinterpret_cast<const float2*>(row_scales)[4 * j + threadIdx.x % 4];
    const float even = scales.x * factor;
    const float odd = scales.y * factor;
    total[j].x += product[j].x * even;
    total[j].y += product[j].y * odd;
    total[j].z += product[j].z * even;
    total[j].w += product[j].w * odd;
  }
}
