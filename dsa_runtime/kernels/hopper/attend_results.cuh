// How the adders of attend_wide.cu write a stretch's results.
#pragma once
#include "attend_block.cuh"

using Totals = float4[4][OCTETS];  // of a warp's 64 columns, by part of 16 columns

// What a warp of the adders has at the end of a stretch.
struct WarpResults {
  const Totals& totals;
  Sum sum;  // of `sum_vector`
  int warp;
  u32 lane;

  INLINE int sum_vector() const { return first_vector(warp, lane) + lane / 4 % 2; }
  INLINE bool writes_sum() const { return has_octet(warp) && lane < 8; }

  // Stores an octet's results in BF16. place_of(vector, part) says where 16 columns go, for the octet's vectors 0 to 7.
  template <class PlaceOf>
  INLINE void store_octet(int octet, PlaceOf place_of) const {
    const u32 g = lane / 4;
    UNROLL for (int part = 0; part < 4; ++part) {
      auto store = [&](int vector, u32 pair) {
        u16* columns = place_of(vector, part);
        if (FP8) {
          reinterpret_cast<u32*>(columns)[g] = pair;
        } else {
          columns[g] = pair;
          columns[g + 8] = pair >> 16;
        }
      };
      const float4 d = totals[part][octet];
      store(first_vector(0, lane), pack_bf16(d.x, d.z));
      store(first_vector(0, lane) + 1, pack_bf16(d.y, d.w));
    }
  }
};

// Writes a whole job's results to `output`, and any other stretch's to `partials`. So that the stores fill whole lines,
// four octets at a time pass through the warp's own columns of a tile that has been added.
INLINE void write_stretch(const WarpResults& own, Tile& tile, int partial, Vectors vectors, const Output& output,
                          const Partials& partials) {
  u16* results = output.results;
  if (partial != NONE) {
    results = partials.results;
    vectors = {partial, 0, 6, partial + 1, VECTORS};
    if (own.writes_sum()) partials.sums[vectors.index(own.sum_vector())] = own.sum;
  } else if (output.log_sums && own.writes_sum() && vectors.exists(own.sum_vector())) {
    output.log_sums[vectors.index(own.sum_vector())] = log_sum(own.sum.best, own.sum.mass);
  }
  results += 64 * own.warp + own.lane % 8 * 8;

  auto half_of = [&](int octet, int vector, int half) {  // 32 columns
    return reinterpret_cast<u16*>(&tile[16 * (octet % 4) + 8 * half + vector][64 * VALUE_BYTES * own.warp]);
  };
  UNROLL for (int first = 0; first < OCTETS; first += 4) {
    UNROLL for (int octet = first; octet < first + 4; ++octet) {
      own.store_octet(octet, [&](int vector, int part) { return half_of(octet, vector, part / 2) + part % 2 * 16; });
    }
    __syncwarp();
    ROLLED for (int octet = first; octet < first + 4; ++octet) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const int in_octet = 4 * i + own.lane / 8;
        const uint4 chunk = reinterpret_cast<const uint4*>(half_of(octet, in_octet, own.lane / 4 % 2))[own.lane % 4];
        const int vector = 8 * octet + in_octet;
        if (vectors.exists(vector)) *reinterpret_cast<uint4*>(results + vectors.index(vector) * LATENT) = chunk;
      }
    }
    __syncwarp();
  }
}

// Merges the results of a cluster's blocks. The vectors are dealt out to the blocks, and within a block to the warps.
// They overwrite the queries and the keys, with which all warps must be done.
INLINE void write_merged(const WarpResults& own, ClusterPartial& partial, const Vectors& vectors,
                         const Output& output) {
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    auto place_of = [&](int vector, int part) {
      return &partial.results[8 * octet + vector][64 * own.warp + 16 * part];
    };
    own.store_octet(octet, place_of);
  }
  if (own.writes_sum()) partial.sums[own.sum_vector()] = own.sum;
  const int splits = cluster_size();
  const int rank = cluster_rank();
  cluster_sync();
  for (int vector = rank + splits * own.warp; vector < VECTORS; vector += 8 * splits) {
    auto result_of = [&](int n) {  // each block begins with its own, so that no block is read by all
      const ClusterPartial& other = of_block(rank + n < splits ? rank + n : rank + n - splits, partial);
      return Result::load(other.results[vector], other.sums[vector]);
    };
    output.write(vectors, vector, merge(splits, result_of));
  }
  cluster_arrive();  // a block's shared memory must outlive the others' reads
  cluster_wait();
}
