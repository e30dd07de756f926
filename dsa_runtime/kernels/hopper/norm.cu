// The RMS norm of a row, or of its sum with a residual. A thread has only eight values, since one row is all latency.
#include "norm.cuh"

struct Shared {
  float squares[32];
};

extern "C" __global__ void __launch_bounds__(THREADS, THREADS > 768 ? 1 : 2)
    norm_kernel(const uint4* rows, i64 stride, const uint4* residual, const float* gains, float eps, uint4* out,
                uint4* total, uint2* values, float* scales) {
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
  const Piece gain = Piece::load(gains + 8 * threadIdx.x);
  // The experts' weights have pushed the residual out of L2.
  if (residual && threadIdx.x % 8 == 0) prefetch_line(residual + at);
  begin();

  const uint4 input_words = rows[blockIdx.x * (stride / 8) + threadIdx.x], other = residual ? residual[at] : uint4{};
  Piece x = Piece::from_bf16(input_words);
  if (residual) {
    UNROLL for (int i = 0; i < 8; ++i) x.v[i] += Piece::from_bf16(other).v[i];
    x = Piece::from_bf16(total[at] = x.to_bf16());
  }
  write_norm(shared_memory<Shared>().squares, x, gain, eps, at, out, values, scales);
}
