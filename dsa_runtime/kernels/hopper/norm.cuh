// The RMS norm of a row that a block holds, and its FP8 form.
//
// Constants: WIDTH, which is eight times the threads.
#pragma once
#include "piece.cuh"

constexpr int THREADS = WIDTH / 8;

// `at` is this thread's place among all rows' pieces. Without `values` nothing is quantized.
INLINE void write_norm(float (&squares)[32], Piece x, const Piece& gain, float eps, i64 at, uint4* out, uint2* values,
                       float* scales) {
  const int lane = threadIdx.x % 32;
  float sum_of_squares = 0;
  UNROLL for (float value : x.v) sum_of_squares = fmaf(value, value, sum_of_squares);
  sum_of_squares = sum_lanes<32>(sum_of_squares);
  if (lane == 0) squares[threadIdx.x / 32] = sum_of_squares;
  __syncthreads();
  const float norm = rsqrtf(sum_lanes<32>(lane < THREADS / 32 ? squares[lane] : 0) * (1.0f / WIDTH) + eps);
  UNROLL for (int i = 0; i < 8; ++i) x.v[i] = x.v[i] * norm * gain.v[i];
  const uint4 rounded = out[at] = x.to_bf16();
  if (!values) return;
  x = Piece::from_bf16(rounded);
  const float scale = x.fp8_scale(false);
  values[at] = x.to_fp8(scale);
  if (lane % 16 == 0) scales[at / 16] = scale;
}
