// The second half of a hyper-connection. A row's first block gathers the four streams and normalizes the result, and
// its second makes the next mixing. Both first sum the partial logits, which the streams' sum of squares follows.
#include "norm.cuh"

constexpr int STREAMS = 4, SQUARES = (2 + STREAMS) * STREAMS;

struct Shared {
  float sums[THREADS / 32][32];
  float squares[32];
};

// Lane 4 i + j has the logit from stream i to stream j.
INLINE float sinkhorn(float logit, float eps, int iterations) {
  float top = logit;
  UNROLL for (int lanes : {1, 2}) top = fmaxf(top, __shfl_xor_sync(WARP, top, lanes));
  float x = fast_exp(logit - top);
  x = x * reciprocal(sum_lanes<4>(x)) + eps;
  ROLLED for (int step = 0; step < 2 * iterations - 1; ++step) {
    const int lanes = step % 2 ? 1 : 4;
    auto other = [&](int i) { return __shfl_xor_sync(WARP, x, i * lanes); };
    x *= reciprocal((x + eps + other(1)) + (other(2) + other(3)));
  }
  return x;
}

extern "C" __global__ void __launch_bounds__(THREADS, THREADS > 512 ? 1 : 2)
    gather_kernel(const uint4* streams, const float* partials, i64 splits, const float* base, const float* factors,
                  const float* gains, float norm_eps, float eps, i64 iterations, float* mixing, uint4* out,
                  uint2* values, float* scales) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const i64 row = blockIdx.x / 2;
  const bool gathers = blockIdx.x % 2;
  const float shift = base[min(lane, SQUARES - 1)], factor = factors[min(lane / STREAMS, 2)];
  const Piece gain = gathers ? Piece::load(gains + 8 * threadIdx.x) : Piece{};
  begin();

  uint4 stream_words[STREAMS];
  UNROLL for (int i = 0; i < STREAMS && gathers; ++i) stream_words[i] =
      streams[(row * STREAMS + i) * THREADS + threadIdx.x];
  float sum = 0;
  UNROLL_4 for (int split = warp; split < splits; split += THREADS / 32) sum +=
      partials[(row * splits + split) * 32 + lane];
  shared.sums[warp][lane] = sum;
  __syncthreads();
  sum = 0;
  UNROLL for (auto& other : shared.sums) sum += other[lane];
  const float norm = rsqrtf(__shfl_sync(WARP, sum, SQUARES) * (1.0f / (STREAMS * WIDTH)) + norm_eps);
  const float logit = sum * norm * factor + shift, opening = sigmoid(logit);

  if (!gathers) {
    if (warp > 0) return;
    mixing += row * (1 + STREAMS) * STREAMS;
    if (lane / STREAMS == 1) mixing[lane % STREAMS] = 2 * opening;
    const float between = sinkhorn(__shfl_sync(WARP, logit, 2 * STREAMS + lane % 16), eps, iterations);
    if (lane < 16) mixing[STREAMS + lane] = between;
    return;
  }
  Piece x = {};
  UNROLL for (int stream = 0; stream < STREAMS; ++stream) {
    const float share = __shfl_sync(WARP, opening, stream) + eps;
    UNROLL for (int i = 0; i < 8; ++i) x.v[i] += share * Piece::from_bf16(stream_words[stream]).v[i];
  }
  x = Piece::from_bf16(x.to_bf16());
  write_norm(shared.squares, x, gain, norm_eps, row * THREADS + threadIdx.x, out, values, scales);
}
