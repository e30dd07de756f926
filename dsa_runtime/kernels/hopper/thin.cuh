// FP8 products with at most eight rows, where all that counts is how soon the weights arrive.
//
// A block takes 16 outputs, and its warps share out the groups of 128 inputs, so no sum crosses blocks. Weights depend
// on no earlier kernel, and so can set out before `begin`.
//
// Constants: WARPS; STEPS, the groups of a warp, at most 32; STAGES, those that it has in flight.
#pragma once
#include "mma.cuh"

constexpr int GROUP = 128;

struct Shared {
  uint4 stages[WARPS][STAGES][4][32];  // a lane reads only what it copied itself
  float4 sums[WARPS][32];
};

// A lane's share of a group of inputs: 16-byte chunks t and t + 4 of row g, and the scales of rows 2 t and 2 t + 1.
struct Inputs {
  uint4 values[2];
  float2 scales;
};

INLINE Inputs load_inputs(const u8* group, const float* left_scale, const float* right_scale) {
  const uint4* chunks = reinterpret_cast<const uint4*>(group) + threadIdx.x % 4;
  return {{chunks[0], chunks[4]}, {*left_scale, *right_scale}};
}

// One warp's part of the product.
struct Product {
  Shared& shared;
  const u8 *upper, *lower;  // this lane's rows g and g + 8 of the weights, at the warp's first group
  float2 scales;            // of those rows; lane i has step i's

  INLINE void request(int step) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const u8* source = (i % 2 ? lower : upper) + step * GROUP + 16 * (i / 2 * 4 + threadIdx.x % 4);
      if (step < STEPS) copy_async(&shared.stages[threadIdx.x / 32][step % STAGES][i][threadIdx.x % 32], source, true);
    }
    commit_copies();
  }

  INLINE void start(const float* upper_scales, const float* lower_scales) {
    UNROLL for (int step = 0; step < STAGES; ++step) request(step);
    const int step = min(int(threadIdx.x % 32), STEPS - 1);
    scales = {upper_scales[step], lower_scales[step]};
  }

  // load(step) gives the `Inputs`.
  template <class Loader>
  INLINE float4 finish(Loader load) {
    Inputs ahead[STAGES];
    UNROLL for (int step = 0; step < STAGES; ++step) ahead[step] = load(step);
    float4 total = {};
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const Inputs x = ahead[step % STAGES];
      if (step + STAGES < STEPS) ahead[step % STAGES] = load(step + STAGES);
      await_copies<STAGES - 1>();
      uint4 weights[4];
      UNROLL for (int i = 0; i < 4; ++i) weights[i] =
          shared.stages[threadIdx.x / 32][step % STAGES][i][threadIdx.x % 32];
      float4 d = {};
      UNROLL for (int i = 0; i < 8; ++i) {
        const uint2 a = widen(word(weights[i / 4 * 2], i % 4)), b = widen(word(weights[i / 4 * 2 + 1], i % 4));
        mma_f16(d, {a.x, b.x, a.y, b.y}, widen(word(x.values[i / 4], i % 4)));
      }
      const float above = __shfl_sync(WARP, scales.x, step), below = __shfl_sync(WARP, scales.y, step);
      total.x += d.x * (above * x.scales.x), total.y += d.y * (above * x.scales.y);
      total.z += d.z * (below * x.scales.x), total.w += d.w * (below * x.scales.y);
      __syncwarp();  // keeps the reads of a stage before its refill
      request(step + STAGES);
    }
    return total;
  }
};

// Only the first warp gets the sum.
INLINE float4 sum_over_warps(Shared& shared, float4 total) {
  shared.sums[threadIdx.x / 32][threadIdx.x % 32] = total;
  __syncthreads();
  if (threadIdx.x < 32) {
    UNROLL for (int from = 1; from < WARPS; ++from) {
      const float4 d = shared.sums[from][threadIdx.x];
      total = {total.x + d.x, total.y + d.y, total.z + d.z, total.w + d.w};
    }
  }
  return total;
}
