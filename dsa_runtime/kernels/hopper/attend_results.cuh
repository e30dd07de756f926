// The end of attend_wide.cu: its first eight warps write the results that they have left in shared memory.
#pragma once
#include "attend_block.cuh"

struct Output {
  u16* results;
  float* log_sums;  // or null

  // A whole warp writes a vector, of which each lane has chunks `lane` and `lane + 32`.
  INLINE void write(const Vectors& vectors, int vector, const uint4 (&chunks)[2], float best, float mass) const {
    if (!vectors.exists(vector)) return;
    const int lane = threadIdx.x % 32;
    const i64 index = vectors.row(vector) * vectors.heads + vectors.head(vector);
    UNROLL for (int i = 0; i < 2; ++i) reinterpret_cast<uint4*>(results + index * LATENT)[32 * i + lane] = chunks[i];
    if (log_sums && lane == 0) log_sums[index] = log_sum(best, mass);
  }
};

INLINE uint4 chunk_of(const Shared& shared, int vector, int i) {
  return reinterpret_cast<const uint4*>(shared.partial.results[vector])[32 * i + threadIdx.x % 32];
}

// Without a cluster, the block's results are final.
INLINE void write_alone(const Shared& shared, const Vectors& vectors, const Output& output) {
  UNROLL_4 for (int n = 0; n < OCTETS; ++n) {
    const int vector = threadIdx.x / 32 * OCTETS + n;
    const uint4 chunks[2] = {chunk_of(shared, vector, 0), chunk_of(shared, vector, 1)};
    output.write(vectors, vector, chunks, shared.best[vector], shared.partial.masses[vector]);
  }
}

constexpr int MERGED_AT_ONCE = 4;

// Merges the cluster's results. The vectors are dealt out to its blocks, and within a block to the warps.
INLINE void write_merged(const Shared& shared, const Vectors& vectors, const Output& output) {
  const int splits = cluster_size(), rank = cluster_rank();
  cluster_sync();
  for (int vector = rank + splits * (threadIdx.x / 32); vector < VECTORS; vector += 8 * splits) {
    float best = FLOOR, mass = 0;
    float2 sums[2][4] = {};
    for (int first = 0; first < splits; first += MERGED_AT_ONCE) {
      // All loads start before the first is used. Each block begins with its own, so that no block is read by all.
      uint4 chunks[MERGED_AT_ONCE][2] = {};
      float2 norms[MERGED_AT_ONCE];
      UNROLL for (int n = 0; n < MERGED_AT_ONCE; ++n) {
        norms[n] = {FLOOR, 0};
        if (first + n >= splits) continue;
        const int from = rank + first + n;
        const Shared& other = of_block(from < splits ? from : from - splits, shared);
        norms[n] = {other.best[vector], other.partial.masses[vector]};
        UNROLL for (int i = 0; i < 2; ++i) chunks[n][i] = chunk_of(other, vector, i);
      }
      float top = best;
      UNROLL for (float2 norm : norms) top = fmaxf(top, norm.x);
      const float decay = fast_exp2(best - top);
      best = top;
      mass *= decay;
      UNROLL for (int j = 0; j < 8; ++j) {
        float2& sum = sums[j / 4][j % 4];
        sum = {sum.x * decay, sum.y * decay};
      }
      UNROLL for (int n = 0; n < MERGED_AT_ONCE; ++n) {
        const float weight = fast_exp2(norms[n].x - best) * norms[n].y;
        mass += weight;
        UNROLL for (int j = 0; j < 8; ++j) {
          const float2 pair = unpack_bf16(word(chunks[n][j / 4], j % 4));
          float2& sum = sums[j / 4][j % 4];
          sum = {sum.x + weight * pair.x, sum.y + weight * pair.y};
        }
      }
    }
    const float share = mass == 0 ? 0 : __fdividef(1, mass);
    auto pack = [&](float2 sum) { return pack_bf16(sum.x * share, sum.y * share); };
    uint4 merged[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      merged[i] = {pack(sums[i][0]), pack(sums[i][1]), pack(sums[i][2]), pack(sums[i][3])};
    }
    output.write(vectors, vector, merged, best, mass);
  }
  cluster_arrive();  // a block's shared memory must outlive the others' reads
  cluster_wait();
}
