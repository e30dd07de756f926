// What the roles of attend_wide.cu share: a block's job, its shared memory, and how keys become operands.
//
// A vector is one head's query, and an octet is eight vectors. A tile is 64 keys, and a slab 16 of them. An FP8 key's
// level is the power of two by which it is divided to fit float16, and by which its weight is multiplied in return.
#pragma once
#include "roles.cuh"

constexpr int VECTORS = 64;  // a block's queries: the heads of one row, or of all the rows of a row group
constexpr int OCTETS = VECTORS / 8;
constexpr int KEYS = 64;  // in a tile
constexpr int SLABS = KEYS / 16;
constexpr int LATENT = 512;
constexpr int VALUE_BYTES = FP8 ? 1 : 2;
constexpr int SCALES_AT = 512;
constexpr int ROPE_AT = FP8 ? 528 : 1024;
constexpr int SLOT_BYTES = ROPE_AT + 2 * ROPE;
constexpr int PITCH = SLOT_BYTES | 16;  // an odd number of chunks, so that eight keys lie in different banks
constexpr int PANELS = (LATENT + ROPE) / 64;
constexpr int PANEL_BYTES = VECTORS * 128;  // 64 columns of every vector
constexpr int STAGES = FP8 ? 3 : 2;         // tiles of keys in shared memory
constexpr float FLOOR = -1e30f;             // finite, so that a tile without keys never computes inf - inf

// A weight stays below 2^HEADROOM, which float16 holds. So the running maximum rarely has to follow the scores.
constexpr int HEADROOM = 15;

// BF16 keys with rotated values leave no room for a tile's scores, which then borrow memory that is idle.
#define SCORES_BORROW (!FP8 && ROPE)

using Tile = u8[KEYS][PITCH];
using ScorerBarrier = Barrier<1, 128>;
using AdderBarrier = Barrier<2, 256>;

// What a block has found for its share of the keys.
struct Partial {
  float masses[VECTORS];             // the weights' sums
  u16 results[VECTORS][LATENT + 8];  // BF16; the padding spreads a warp's stores over the banks
};

// What is known of a tile's keys besides their values.
struct alignas(16) KeyNotes {
  u8 masks[KEYS];  // bit j says that octet j attends to the key
#if FP8
  u16 factors[4][KEYS];       // float16 scales, by group of columns, in units of 2^level of each key
  float2 levels[SLABS][8];    // of keys g and g + 8
  float2 inverses[SLABS][8];  // 2^-level
#endif
};

struct Shared {
  u8 weights[PANEL_BYTES];
  union {
    struct {
      u8 queries[PANELS][PANEL_BYTES];
      Tile keys[STAGES];
    };
    Partial partial;
  };
  KeyNotes notes[STAGES];
  float decays[VECTORS];  // by how much each vector's totals decay before a tile is added
  float best[VECTORS];    // what each vector's weights are relative to, in base 2
#if FP8
  float units[VECTORS];  // the powers of two by which the queries were divided
#endif
#if !SCORES_BORROW
  float4 scores[OCTETS][SLABS][32];
#endif
  Signal scored;    // a tile's scores are there
  Signal taken;     // the adders have read them
  int tiles[8];     // as each warp of the adders has counted them
  Signal prepared;  // the queries and `tiles`
  Signal fetched[STAGES];
  Signal added[STAGES][SLABS];  // frees 16 keys; the last also frees the tile's weights
};

struct Key {
  int slot;
  int mask;  // 0 in an empty place
};

// One block's share of a list of keys. Tiles are dealt out in turn, since a short context fills only the first ones.
struct KeyList {
  const int* entries;
  int length;
  int splits;
  int rank;

  INLINE int own_places() const { return cdiv(cdiv(length, KEYS) - rank, splits) * KEYS; }

  INLINE Key at(int own_place) const {
    const int place = (own_place / KEYS * splits + rank) * KEYS + own_place % KEYS;
    if (UNION) {
      const int entry = place < length ? entries[place] : 0;
      return {entry >> 8, entry & 255};
    }
    const int slot = place < length ? entries[place] : -1;
    return {slot, slot < 0 ? 0 : 255};
  }
};

// Which row and head each of a block's vectors is.
struct Vectors {
  int first_row;
  int first_head;
  int row_shift;  // a row has 2^row_shift vectors
  int rows;
  int heads;

  INLINE i64 row(int vector) const { return first_row + (vector >> row_shift); }
  INLINE int head(int vector) const { return first_head + (vector & (1 << row_shift) - 1); }
  INLINE bool exists(int vector) const { return row(vector) < rows && head(vector) < heads; }
};

// Waits for the adders' preparation, and returns how many tiles the block has.
INLINE int await_tiles(Shared& shared) {
  shared.prepared.await(0);
  return __reduce_max_sync(WARP, shared.tiles[threadIdx.x % 8]);
}

// A lane's scores for an octet and a slab: those of vectors 2 t and 2 t + 1 with key g, and then with key g + 8.
INLINE float4& scores_at(Shared& shared, u32 tile, int octet, int slab) {
  const int lane = threadIdx.x % 32;
#if SCORES_BORROW
  // Half lie where the octet's weights will, and half in place of the tile's rotated values.
  if (slab < 2) return reinterpret_cast<float4*>(shared.weights)[64 * octet + 32 * slab + lane];
  u8* key = shared.keys[tile % STAGES][8 * octet + 4 * (slab - 2) + lane / 8];
  return reinterpret_cast<float4*>(key + ROPE_AT)[lane % 8];
#else
  return shared.scores[octet][slab][lane];
#endif
}

// Waits until the adders are done with a tile's weights.
INLINE void await_added(Shared& shared, u32 tile) { shared.added[tile % STAGES][SLABS - 1].await(tile / STAGES); }

// A lane's two vectors of an octet, in an array by vector.
INLINE float2& pair_of(float (&values)[VECTORS], int octet) {
  return reinterpret_cast<float2&>(values[8 * octet + threadIdx.x % 4 * 2]);
}

// Over the eight lanes that have the same two vectors.
template <class Combine>
INLINE float2 reduce_keys(float2 x, Combine combine) {
  UNROLL for (int lanes : {4, 8, 16}) {
    x = {combine(x.x, __shfl_xor_sync(WARP, x.x, lanes)), combine(x.y, __shfl_xor_sync(WARP, x.y, lanes))};
  }
  return x;
}

INLINE float2 max_over_keys(float2 x) {
  return reduce_keys(x, [](float a, float b) { return fmaxf(a, b); });
}

INLINE float2 sum_over_keys(float2 x) {
  return reduce_keys(x, [](float a, float b) { return a + b; });
}

// One ldmatrix brings two steps of 16 FP8 columns. These are a step's bytes of keys 0 to 7, and of keys 8 to 15.
INLINE uint2 bytes_of_step(const uint4* stored, int step) {
  const uint4 m = stored[step / 2 * 2];
  return step % 2 ? uint2{m.z, m.w} : uint2{m.x, m.y};
}

// total += a b^T for one step of 16 columns, in the type that the cache's values become.
INLINE void multiply(float4 (&total)[OCTETS], uint4 a, u64 b, bool add) {
  FP8 ? wgmma_f16_by_rows(total, a, b, add) : wgmma_bf16_by_rows(total, a, b, add);
}
