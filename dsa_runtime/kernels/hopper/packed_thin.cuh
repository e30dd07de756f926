// Products of 4-bit weights with one row, where all that counts is how soon the weights arrive.
//
// A warp takes a few *patches*, each one span of 16 rows of weights, and has them all in flight at once. The row fills
// every column of the matrix instruction, so the four lanes of a group get the same sums.
#pragma once
#include "unpack.cuh"

struct Patch {
  uint4 codes[2][2][32];  // by row and strip; a lane reads only what it copied itself
  ScaleTile<16> scales;
};

// The fields of a `PackedWeight` whose rows have ROW_SPANS spans.
template <int ROW_SPANS>
struct Stack {
  const u8* codes;
  const u8* scales;
  const u8* zero_points;
  const float* row_scales;

  // Requests a patch as one group of copies. `upper` and `lower` are this lane's rows of the stack.
  INLINE void request(Patch& patch, i64 upper, i64 lower, int span) const {
    const u32 lane = threadIdx.x % 32;
    const i64 spans[2] = {upper * ROW_SPANS + span, lower * ROW_SPANS + span};
    UNROLL for (int row = 0; row < 2; ++row) {
      UNROLL for (int strip = 0; strip < 2; ++strip) {
        const u8* source = codes + spans[row] * SPAN_BYTES + 16 * (4 * strip + lane % 4);
        copy_async(&patch.codes[row][strip][lane], source, true);
      }
    }
    if (lane % 2 == 0) patch.scales.request(lane / 2, scales, zero_points, lane % 4 ? spans[1] : spans[0]);
    commit_copies();
  }

  INLINE float2 scales_of(i64 upper, i64 lower) const {
    if constexpr (ENCODING != NVFP4) return {};
    return {row_scales[upper / ROW_SCALE_ROWS], row_scales[lower / ROW_SCALE_ROWS]};
  }
};

// One span of a BF16 row.
struct RowSpan {
  uint4 chunks[32];

  INLINE void request(const u16* span) { copy_async(chunks + threadIdx.x % 32, span + threadIdx.x % 32 * 8, true); }
};

// Waits until at most `pending` groups of the warp's copies are in flight. Unrolling must make that a constant.
template <int MOST>
INLINE void await_patches(int pending) {
  if constexpr (MOST > 0) {
    if (pending < MOST) return await_patches<MOST - 1>(pending);
  }
  await_copies<MOST>();
  __syncwarp();
}

INLINE void multiply(float4& total, const Patch& patch, const RowSpan& row) {
  const u32 lane = threadIdx.x % 32;
  auto read = [&](int i) {
    return patch.scales.with_codes(lane / 4 * 2 + i, patch.codes[i][0][lane], patch.codes[i][1][lane]);
  };
  const PackedSpan upper = read(0);
  const PackedSpan lower = read(1);
  float4 late = {};  // a second chain of sums halves the wait for the tensor cores
  UNROLL for (int i = 0; i < 8; ++i) {
    const uint4 inputs = load_matrices<false>(row.chunks + 4 * i + lane / 8);
    const Fragments weights = unpack_fragments(upper, lower, i);
    mma_bf16(total, weights.early, {inputs.x, inputs.y});
    mma_bf16(late, weights.late, {inputs.z, inputs.w});
  }
  total.x += late.x;
  total.z += late.z;
}
