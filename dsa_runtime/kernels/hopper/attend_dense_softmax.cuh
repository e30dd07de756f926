// The products and the running softmax of attend_dense.cu.
//
// Of its warp's 16 rows, a thread has the upper row g in the x and y of each `float4`, and the lower row g + 8 in z and
// w. Its `float4` number j has the columns 8 j + 2 t and 8 j + 2 t + 1.
#pragma once
#include "scaled_mma.cuh"

constexpr int KEYS = 64;    // in a tile
constexpr int WIDTH = 256;  // of a head's queries, keys and values
// A row's `best` rises only if a score exceeds it by so many powers of two. So the totals seldom need to be rescaled.
constexpr float SLACK = 6;

// d [64, 64] = a b^T, or += with `add`, for 16 columns. `a` is in registers or in shared memory.
GROUP_MMA(wgmma_scores, "k16.f32.bf16.bf16", "1, 1, 0")

INLINE void wgmma_scores(float4 (&d)[8], u64 a, u64 b, int add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NAMES_64
      "}, %0, %1, add, 1, 1, 0, 0; }"
      : "+l"(a), "+l"(b), "+r"(add), VALUES_64);
}

#define EIGHT_FOURS(d) \
  FOUR((d)[0]), FOUR((d)[1]), FOUR((d)[2]), FOUR((d)[3]), FOUR((d)[4]), FOUR((d)[5]), FOUR((d)[6]), FOUR((d)[7])

// d [64, 256] += a b, for 16 rows of b.
INLINE void wgmma_values(float4 (&d)[32], uint4 a, u64 b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "
      "%23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, "
      "%44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, "
      "%65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, "
      "%86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, "
      "%106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, "
      "%124, %125, %126, %127}, "
      "{%128, %129, %130, %131}, %132, 1, 1, 1, 1;"
      : EIGHT_FOURS(d), EIGHT_FOURS(d + 8), EIGHT_FOURS(d + 16), EIGHT_FOURS(d + 24)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

// Which keys of a tile a thread's two rows have selected.
struct Mask {
  u64 upper;
  u64 lower;
};

struct Masks {
  const u64* upper;
  const u64* lower;

  INLINE Mask load(int tile) const { return {upper[tile], lower[tile]}; }
};

// Over the four lanes that share a row.
INLINE float row_max(float x) {
  UNROLL for (int lanes : {1, 2}) x = fmaxf(x, __shfl_xor_sync(WARP, x, lanes));
  return x;
}

// A tile's weights, as wgmma takes them from registers.
INLINE void to_operand(uint4 (&operand)[KEYS / 16], const float4 (&weights)[KEYS / 8]) {
  UNROLL for (int step = 0; step < KEYS / 16; ++step) {
    const float4 left = weights[2 * step];
    const float4 right = weights[2 * step + 1];
    uint4& a = operand[step];
    a = {pack_bf16(left.x, left.y), pack_bf16(left.z, left.w), pack_bf16(right.x, right.y),
         pack_bf16(right.z, right.w)};
    asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");  // it must be made before the fence
  }
}

// In each `float2`, x belongs to the upper row and y to the lower.
struct Softmax {
  float scale;                     // positive, and gives scores in base 2
  float2 best = {-1e30f, -1e30f};  // finite, so that a tile without keys never computes inf - inf
  float2 mass = {};                // of this lane's keys
  float4 totals[WIDTH / 8] = {};

  // Turns a tile's scores into its weights. Returns the factors by which the totals so far must shrink.
  INLINE float2 weigh(float4 (&scores)[KEYS / 8], Mask mask) {
    pin(scores);
    const u64 upper = mask.upper >> threadIdx.x % 4 * 2;
    const u64 lower = mask.lower >> threadIdx.x % 4 * 2;
    float2 top = {-INF, -INF};
    UNROLL for (int j = 0; j < KEYS / 8; ++j) {
      auto masked = [&](float score, u64 bits, int column) {
        return u32(bits >> j / 4 * 32) & 1u << j % 4 * 8 + column ? score : -INF;
      };
      float4& s = scores[j];
      s = {masked(s.x, upper, 0), masked(s.y, upper, 1), masked(s.z, lower, 0), masked(s.w, lower, 1)};
      top = {fmaxf(top.x, fmaxf(s.x, s.y)), fmaxf(top.y, fmaxf(s.z, s.w))};
    }
    auto raised = [](float best, float top) { return top > best + SLACK ? top : best; };
    top = {raised(best.x, row_max(top.x) * scale), raised(best.y, row_max(top.y) * scale)};
    const float2 decay = {fast_exp2(best.x - top.x), fast_exp2(best.y - top.y)};
    best = top;
    mass = {mass.x * decay.x, mass.y * decay.y};
    auto weight = [&](float score, float best) { return fast_exp2(fmaf(score, scale, -best)); };
    UNROLL for (int j = 0; j < KEYS / 8; ++j) {
      float4& s = scores[j];
      s = {weight(s.x, best.x), weight(s.y, best.x), weight(s.z, best.y), weight(s.w, best.y)};
      mass = {mass.x + s.x + s.y, mass.y + s.z + s.w};
    }
    pin(scores);
    return decay;
  }

  INLINE void shrink(float2 decay) {
    pin(totals);
    if (__any_sync(WARP, decay.x != 1 || decay.y != 1)) {
      UNROLL for (float4& d : totals) d = {d.x * decay.x, d.y * decay.x, d.z * decay.y, d.w * decay.y};
    }
    pin(totals);
  }

  // Rounds the upper or lower row's result to BF16, and writes it as `quantize` would.
  INLINE void write(bool is_lower, bool exists, u8* values, float* scales, i64 group_stride) const {
    const int t = threadIdx.x % 4;
    const float sum = sum_lanes<4>(is_lower ? mass.y : mass.x);
    const float share = sum == 0 ? 0 : __fdividef(1, sum);
    UNROLL for (int group = 0; group < WIDTH / GROUP; ++group) {
      float2 pairs[GROUP / 8];
      float largest = 1e-4f;
      UNROLL for (int j = 0; j < GROUP / 8; ++j) {
        const float4 d = totals[group * GROUP / 8 + j];
        const float2 total = is_lower ? float2{d.z, d.w} : float2{d.x, d.y};
        pairs[j] = unpack_bf16(pack_bf16(total.x * share, total.y * share));
        largest = fmaxf(largest, fmaxf(fabsf(pairs[j].x), fabsf(pairs[j].y)));
      }
      const float unit = divide(row_max(largest), 448, 1.0f / 448);
      const float inverse = __fdividef(1, unit);
      if (exists && t == 0) scales[group * group_stride] = unit;
      UNROLL for (int j = 0; j < GROUP / 8; ++j) {
        const u16 pair = pack_e4m3(divide(pairs[j].x, unit, inverse), divide(pairs[j].y, unit, inverse));
        if (exists) reinterpret_cast<u16*>(values + group * GROUP + 8 * j)[t] = pair;
      }
    }
  }
};
