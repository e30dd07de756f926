// The first half of a hyper-connection: 128 columns of the four new streams, and their part of the next logits.
//
// A warp keeps the weights of its 32 columns in registers, and takes eight rows at a time. Lane 4 g + t has eight of
// those columns of row g, which is how the MMA wants them if the weights are read in the same order.
#include "mma.cuh"
#include "piece.cuh"

constexpr int STREAMS = 4, LOGITS = (2 + STREAMS) * STREAMS, WARPS = 4;

struct Shared {
  float sums[WARPS][8][36];  // by row: the logits, the sum of squares, zeros, and a gap between banks
};

// The streams are exact in BF16, and two BF16 terms keep 16 bits of a weight.
struct Weights {
  uint4 terms[2];

  INLINE void load(const float* at) {
    Piece rest = Piece::load(at);
    const Piece high = Piece::from_bf16(terms[0] = rest.to_bf16());
    UNROLL for (int i = 0; i < 8; ++i) rest.v[i] -= high.v[i];
    terms[1] = rest.to_bf16();
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    remix_kernel(const uint4* update, const uint4* streams, const float4* mixing, const float* weight, uint4* out,
                 float* partials, i64 rows, i64 hidden) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int pieces = hidden / 8, splits = pieces / 16, split = blockIdx.x % splits, piece = 16 * split + 4 * warp + t;
  Weights weights[STREAMS][3];  // of logits g, g + 8 and g + 16
  UNROLL for (int i = 0; i < 3 * STREAMS; ++i) {
    weights[i / 3][i % 3].load(weight + ((g + i % 3 * 8) * STREAMS + i / 3) * hidden + 8 * piece);
  }
  begin();

  for (i64 first = blockIdx.x / splits * 8; first < rows; first += gridDim.x / splits * 8) {
    const i64 row = min(first + g, rows - 1);
    uint4 sources[1 + STREAMS];
    float4 shares[1 + STREAMS];
    UNROLL for (int i = 0; i <= STREAMS; ++i) {
      sources[i] = i ? streams[(row * STREAMS + i - 1) * pieces + piece] : update[row * pieces + piece];
      shares[i] = mixing[row * (1 + STREAMS) + i];
    }
    float4 logits[2] = {};
    float squares = 0;
    UNROLL for (int stream = 0; stream < STREAMS; ++stream) {
      Piece x = {};
      UNROLL for (int i = 0; i < 8 * (1 + STREAMS); ++i) {
        x.v[i % 8] += word(shares[i / 8], stream) * Piece::from_bf16(sources[i / 8]).v[i % 8];
      }
      const uint4 rounded = x.to_bf16();
      if (first + g < rows) out[(row * STREAMS + stream) * pieces + piece] = rounded;
      UNROLL for (int i = 0; i < 8; ++i) squares += Piece::from_bf16(rounded).v[i] * Piece::from_bf16(rounded).v[i];
      UNROLL for (int i = 0; i < 4; ++i) {
        auto weight_pair = [&](int logit, int pair) {
          return word(weights[stream][logit].terms[i / 2], i % 2 * 2 + pair);
        };
        const uint2 columns = {word(rounded, i % 2 * 2), word(rounded, i % 2 * 2 + 1)};
        mma_bf16(logits[0], {weight_pair(0, 0), weight_pair(1, 0), weight_pair(0, 1), weight_pair(1, 1)}, columns);
        mma_bf16(logits[1], {weight_pair(2, 0), 0, weight_pair(2, 1), 0}, columns);
      }
    }
    auto& sums = shared.sums[warp];
    sums[2 * t][g] = logits[0].x, sums[2 * t][g + 8] = logits[0].z, sums[2 * t][g + 16] = logits[1].x;
    sums[2 * t + 1][g] = logits[0].y, sums[2 * t + 1][g + 8] = logits[0].w, sums[2 * t + 1][g + 16] = logits[1].y;
    squares = sum_lanes<4>(squares);
    sums[g][LOGITS + t] = t ? 0 : squares, sums[g][LOGITS + 4 + t] = 0;
    __syncthreads();
    UNROLL for (int tile_row = warp; tile_row < 8; tile_row += WARPS) {
      float total = 0;
      UNROLL for (auto& other : shared.sums) total += other[tile_row][threadIdx.x % 32];
      if (first + tile_row < rows) partials[((first + tile_row) * splits + split) * 32 + threadIdx.x % 32] = total;
    }
    __syncthreads();
  }
}
