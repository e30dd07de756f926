// Tens of rows' query latents, which the previous kernel has normalized and quantized. A warp copies its own slice.
//
// Constants: those of query_latents.cuh, but ROWS is a multiple of 8 up to 64.
#pragma once
#include "pipeline.cuh"
#include "query_latents.cuh"

struct QuantizedLatents {
  static constexpr int SLICE_CHUNKS = 2 * GROUP / 16;

  struct alignas(16) Row {
    uint4 chunks[RANK / 16];
    float scales[16];  // they also pad the row for the banks
  };

  Row rows[ROWS];

  // Commits one group of copies for each octet. Of the rows, `count` exist.
  INLINE void request(const u8* values, const float* scales, int count) {
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = lane; i < 2 * ROWS; i += 32) {
      const int group = 2 * warp + i % 2;
      copy_async(&rows[i / 2].scales[group], scales + min(i / 2, count - 1) * GROUPS + group);
    }
    const int chunk = SLICE_CHUNKS * warp + lane % SLICE_CHUNKS;
    UNROLL for (int first = 0; first < ROWS; first += 2) {
      const int row = first + lane / SLICE_CHUNKS;
      copy_async(&rows[row].chunks[chunk], values + row * RANK + 16 * chunk, row < count);
      if (first % 8 == 6) commit_copies();
    }
  }

  // Each call waits for one more octet.
  INLINE void await_octet() {
    await_copies<(ROWS - 1) / 8>();
    commit_copies();
    __syncwarp();
  }

  INLINE uint4 chunk(int row, int i) const { return rows[row].chunks[i]; }
  INLINE float scale(int row, int group) const { return rows[row].scales[group]; }

  // A lane's place for one tile of a warp's product. It lies in the slice that the warp has just multiplied.
  INLINE float4& sum(int octet, int warp, int tile) {
    const int lane = threadIdx.x % 32;
    Row& row = rows[8 * octet + 2 * tile + lane / SLICE_CHUNKS];
    return reinterpret_cast<float4&>(row.chunks[SLICE_CHUNKS * warp + lane % SLICE_CHUNKS]);
  }
};
