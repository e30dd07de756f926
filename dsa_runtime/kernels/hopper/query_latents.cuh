// A few rows' query latents, normalized and in FP8, of which every block of a cluster needs a copy.
//
// A single row is soonest done by each block for itself. More rows are divided into slices of 256 columns, one for each
// of the cluster's first blocks, which send them to all.
//
// Constants: RANK, the width; ROWS, at most the warps.
#pragma once
#include "cluster.cuh"
#include "mma.cuh"
#include "piece.cuh"

constexpr int GROUP = 128;
constexpr int GROUPS = RANK / GROUP;
constexpr int THREADS = RANK / 8;
constexpr int WARPS = THREADS / 32;  // and so the slices
constexpr int TILES = 2;             // of 16 of the head's columns, in a block

INLINE i64 as_long(uint2 words) { return u64(words.y) << 32 | words.x; }

// Rounded to BF16, as a norm of its own would write it.
INLINE Piece normalized(Piece x, float sum_of_squares, const Piece& gain, float eps) {
  const float norm = rsqrtf(sum_of_squares * (1.0f / RANK) + eps);
  UNROLL for (int i = 0; i < 8; ++i) x.v[i] = x.v[i] * norm * gain.v[i];
  return Piece::from_bf16(x.to_bf16());
}

// One warp sums a whole row. The diagonal of a matrix times its transpose has the sums of its rows' squares.
INLINE float sum_squares(const uint4* row) {
  const int lane = threadIdx.x % 32;
  float4 even = {};
  float4 odd = {};
  UNROLL for (int slice = 0; slice < WARPS; ++slice) {
    const uint4 v = row[32 * slice + lane];
    mma_bf16(even, {v.x, 0, v.y, 0}, {v.x, v.y});
    mma_bf16(odd, {v.z, 0, v.w, 0}, {v.z, v.w});
  }
  const int g = lane / 4;
  const float diagonal = g % 2 ? even.y + odd.y : even.x + odd.x;
  return sum_lanes<32>(lane % 4 == g / 2 ? diagonal : 0);
}

template <int CLUSTER>
struct QueryLatents {
  struct alignas(16) Row {
    i64 values[THREADS];
    int scales[16];  // the bits of floats. They also pad the row for the banks.
  };

  Row rows[ROWS];
  float4 sums[WARPS][TILES][32];
  float squares[WARPS];
  Mailbox arrived;

  // One thread calls it, before a barrier of the cluster. `count` rows exist.
  INLINE void open(int count) {
    if (ROWS == 1) return;
    arrived.open();
    arrived.expect(count * (RANK + GROUPS * sizeof(float)));
  }

  // The piece of a row that this thread normalizes.
  INLINE static int piece(int rank) { return ROWS == 1 ? threadIdx.x : 32 * min(rank, WARPS - 1) + threadIdx.x % 32; }

  // All threads call it. Afterwards warp w may read slice w. `stride` is in values.
  INLINE void fill(const u16* raw, i64 stride, int count, int rank, int warp, const Piece& gain, float eps) {
    if constexpr (ROWS == 1) {
      fill_alone(reinterpret_cast<const uint4*>(raw), gain, eps);
    } else {
      const uint4* row = reinterpret_cast<const uint4*>(raw + warp * stride);
      if (rank < WARPS && warp < count) send_slice(rows[warp], row, rank, gain, eps);
      arrived.await_cluster();
    }
  }

  INLINE void fill_alone(const uint4* row, const Piece& gain, float eps) {
    Piece x = Piece::from_bf16(__ldcg(row + threadIdx.x));
    float own_squares = 0;
    UNROLL for (float value : x.v) own_squares = fmaf(value, value, own_squares);
    squares[threadIdx.x / 32] = sum_lanes<32>(own_squares);
    __syncthreads();
    float sum_of_squares = 0;
    UNROLL for (float part : squares) sum_of_squares += part;
    x = normalized(x, sum_of_squares, gain, eps);
    const float scale = x.fp8_scale(false);
    rows[0].values[threadIdx.x] = as_long(x.to_fp8(scale));
    rows[0].scales[threadIdx.x / 16] = __float_as_int(scale);
    __syncwarp();
  }

  INLINE void send_slice(Row& target, const uint4* row, int slice, const Piece& gain, float eps) {
    const int lane = threadIdx.x % 32;
    Piece x = Piece::from_bf16(row[32 * slice + lane]);
    x = normalized(x, sum_squares(row), gain, eps);
    const float scale = x.fp8_scale(false);
    if (lane % 16 < CLUSTER) arrived.send(lane % 16, target.scales[2 * slice + lane / 16], __float_as_int(scale));
    const i64 values = as_long(x.to_fp8(scale));
    UNROLL for (int to = 0; to < CLUSTER; ++to) arrived.send(to, target.values[32 * slice + lane], values);
  }

  // An MMA has eight rows. Those past ROWS repeat the first ones.
  INLINE uint4 chunk(int row, int i) const { return reinterpret_cast<const uint4*>(rows[row % ROWS].values)[i]; }
  INLINE float scale(int row, int group) const { return __int_as_float(rows[row % ROWS].scales[group]); }

  // A lane's place for one tile of a warp's product.
  INLINE float4& sum(int octet, int warp, int tile) { return sums[warp][tile][threadIdx.x % 32]; }
};
