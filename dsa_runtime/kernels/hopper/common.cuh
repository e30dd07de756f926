// Names for the PTX that the kernels share. NVRTC comes without CUDA's headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_4 _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")
#define INF __int_as_float(0x7F800000)

constexpr u32 WARP = 0xFFFFFFFF;
constexpr int PAGE = 64;

INLINE int cdiv(int a, int b) { return (a + b - 1) / b; }

// An element of an int32 or int64 tensor of indices. Its value fits an int, so only its low word is read.
template <int BYTES>
struct Index {
  int words[BYTES / 4];

  INLINE operator int() const { return words[0]; }
};

// Wait for the previous kernel's results, then let the next kernel's launch overlap this one's work.
// Before you move a load above it, or change which kernel precedes another, read "The launch-order contract" in
// docs/kernels.md.
INLINE void begin() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// Starts bytes on their way to L2. It reads nothing, so it may come before `begin`.
INLINE void prefetch(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Starts 128 bytes on their way to L2.
INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A value that is the same in all lanes. The shuffle shows that to the compiler, which then keeps what follows from it
// in uniform registers.
INLINE int uniform(int value) { return __shfl_sync(WARP, value, 0); }

// For both halves of two pairs.
INLINE u32 multiply_bf16(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// One past the last place of the cache that a row sees.
INLINE int extent(int prefix, u64 ancestors) { return prefix + 64 - __clzll(ancestors); }

// Over aligned groups of lanes, as many as the next power of two.
template <int COUNT>
INLINE float sum_lanes(float x) {
  UNROLL for (int lanes = 1; lanes < COUNT; lanes *= 2) x += __shfl_xor_sync(WARP, x, lanes);
  return x;
}

// Over the lanes up to and including this one.
INLINE int running_sum(int x) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(WARP, x, distance);
    if (threadIdx.x % 32 >= distance) x += other;
  }
  return x;
}

// True in one lane of a warp. The compiler knows that, and so issues that lane's bulk copies without a loop around
// each.
INLINE bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_exp(float x) { return fast_exp2(__fmul_rn(x, 1.4426950408889634f)); }

// The natural logarithm of a softmax's sum, which is mass * 2^best. It is -inf if the mass is 0.
INLINE float log_sum(float best, float mass) { return (best + __log2f(mass)) * 0.6931471805599453f; }

INLINE float sigmoid(float x) { return reciprocal(1 + fast_exp(-x)); }

INLINE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

INLINE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

INLINE u32 pack_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

// BF16 inputs often fall exactly between two FP8 values, so a quotient is corrected by its remainder.
INLINE float divide(float a, float b, float inverse) { return fmaf(fmaf(-a * inverse, b, a), inverse, a * inverse); }

INLINE float2 unpack_bf16(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }

INLINE float2 unpack_f16(u32 pair) {
  float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

template <class Four>
INLINE auto word(Four v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// Shared memory.

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The launcher reads the size of a kernel's `Shared` off this one's mangled name.
template <int BYTES>
__global__ void size_of() {}

// Dynamic shared memory. The shuffle keeps its address in a register, which the compiler would otherwise rebuild from
// a slow special register before many an access.
template <class Layout>
INLINE Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return *static_cast<Layout*>(__cvta_shared_to_generic(__shfl_sync(WARP, shared_address(memory), 0)));
}

// 16 bytes from global memory, or zeros without touching the source.
INLINE void copy_async(void* target, const void* source, bool wanted) {
  asm volatile("{ .reg .pred skip; setp.eq.b32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(
                   shared_address(target)),
               "l"(source), "r"(int(wanted)));
}

// wgmma and bulk copies bypass the queue of ordinary accesses to shared memory, so a barrier alone does not order them
// after those. That holds for reads too: a copy can overwrite what a load before the barrier has yet to read.
INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// For a kernel whose warpgroups have different roles.

// A block's registers are dealt out evenly at first. Each role then gives some back, or waits until it can take more.
template <int COUNT>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
