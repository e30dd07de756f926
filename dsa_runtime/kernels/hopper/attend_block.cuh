// What the roles of attend_wide.cu share: a block's shared memory, and the signals by which they hand tiles on.
//
// An octet is eight vectors. A tile is 64 keys, and a slab 16 of them. An FP8 key's level is the power of two by which
// it is divided to fit float16, and by which its weight is multiplied in return.
#pragma once
#include "attend_output.cuh"
#include "roles.cuh"

constexpr int OCTETS = VECTORS / 8;
constexpr int KEYS = 64;  // in a tile
constexpr int SLABS = KEYS / 16;
constexpr int GROUPS = 4;  // of 128 FP8 columns, each with a scale of its own
constexpr int VALUE_BYTES = FP8 ? 1 : 2;
constexpr int SCALES_AT = 512;
constexpr int ROPE_AT = FP8 ? 528 : 1024;
constexpr int SLOT_BYTES = ROPE_AT + 2 * ROPE;
// A key has room for rotated values even if it has none, since scores borrow that. It takes an odd number of 16-byte
// chunks, so that eight keys lie in different banks.
constexpr int PITCH = ROPE_AT + 128 | 16;
constexpr int PANELS = (LATENT + ROPE) / 64;
constexpr int PANEL_BYTES = VECTORS * 128;  // 128 bytes of every vector

// The tiles of keys in shared memory: as many as fit beside the queries.
constexpr int FP8_STAGES = VECTORS == 64 ? 3 : 4;
constexpr int STAGES = FP8 ? FP8_STAGES : 2;

using Tile = u8[KEYS][PITCH];
using ScorerBarrier = Barrier<1, 128>;
using FetcherBarrier = Barrier<2, 128>;
using AdderBarrier = Barrier<3, 256>;
using StartBarrier = Barrier<4, 384>;  // the adders tell the scorer that the first queries are there

// A stretch without keys has one tile, which only passes through the roles.
enum class Position { INNER, LAST, EMPTY };

// Where a tile stands in the block's work.
struct alignas(16) Progress {
  Position position;  // in its stretch
  int job;
  int partial;   // as in `Stretch`
  int next_job;  // that of the block's next stretch, or NONE
};

// What is known of a tile's keys besides their values.
struct KeyNotes {
  Progress progress;
  u8 masks[SLABS][8][2];  // of keys g and g + 8; bit j says that octet j attends to the key
#if FP8
  uint2 factors[GROUPS][SLABS][4];  // float16 scales in units of 2^level, of keys 2 t, 2 t + 1, 2 t + 8 and 2 t + 9
  float4 levels[SLABS][8];          // the level of key g and 2^-level, and the same for key g + 8
#endif
};

// What each vector's totals are multiplied by: their decay before a tile is added, and 1 / mass after a stretch's last.
struct alignas(8) Rescaling {
  float factors[VECTORS];
  u8 has_decay[8];  // by octet, and read as one word. The other octets' decays are not written
};

// What a block of a cluster has found for its stretch.
struct ClusterPartial {
  Sum sums[VECTORS];
  u16 results[VECTORS][LATENT + 8];  // BF16; the padding spreads a warp's stores over the banks
};

// A tile's weights, with a row for each vector.
using WeightPanel = u8[PANEL_BYTES];

// The room for one tile, and the signals that come once for each tile in it.
struct alignas(FP8 ? 1024 : 16) Stage {
#if FP8
  WeightPanel weights;
#endif
  Tile keys;
  KeyNotes notes;
  Rescaling rescaling;
  Signal fetched;
  Signal scored;
  Signal weighed;
  Signal added[SLABS];  // each frees a slab, and the last also the rest of the stage
};

struct Shared {
#if !FP8
  WeightPanel weights;  // BF16 keys leave no room for one in each stage
#endif
  union {
    u8 queries[PANELS][PANEL_BYTES];
    ClusterPartial partial;
  };
  Stage stages[STAGES];
  int tiles[4];  // as each warp of the fetcher has counted them
#if FP8
  // What turns each vector's scores into base 2, by stretch. The scorer may be STAGES stretches ahead of the adders.
  float units[STAGES + 1][VECTORS];
#endif
};

// A tile's turn in the ring of stages.
struct Turn {
  Shared* shared;
  u32 offset = 0;  // of the stage, in bytes
  u32 lap = 0;     // lap -1 has ended at the start

  INLINE Stage& stage() const { return *reinterpret_cast<Stage*>(reinterpret_cast<u8*>(shared->stages) + offset); }
  INLINE Position position() const { return stage().notes.progress.position; }

  INLINE u8* weights() const {
#if FP8
    return stage().weights;
#else
    return shared->weights;
#endif
  }

  INLINE Turn next() const {
    const bool wraps = offset == (STAGES - 1) * sizeof(Stage);
    return {shared, wraps ? 0 : offset + u32(sizeof(Stage)), lap + wraps};
  }

  // That of the previous tile in the same stage.
  INLINE Turn a_lap_earlier() const { return {shared, offset, lap - 1}; }

  INLINE void await_fetched() const { stage().fetched.await(lap); }
  INLINE void await_scored() const { stage().scored.await(lap); }
  INLINE void await_weighed() const { stage().weighed.await(lap); }
  INLINE void await_added(int slab) const { stage().added[slab].await(lap); }
};

// The same value, by a shuffle that the compiler can neither repeat nor move. So what is computed from it stays after
// it. That keeps addresses from being hoisted out of the loop over tiles, which has no registers to spare.
INLINE u32 here(u32 value) { return __shfl_xor_sync(WARP, value, 0); }

INLINE u32 lane_here() { return here(threadIdx.x) % 32; }

// Where a lane's scores for a tile lie. For an octet and a slab it has four: those of vectors 2 t and 2 t + 1 with key
// g, and then with key g + 8. They borrow idle memory. Lanes 0 to 15 use the place of the octet's weights, and the
// others that of the slab's rotated values.
struct ScorePlaces {
  u8* weights;
  u32 first;  // in bytes from there
  u32 octet_bytes;
  u32 slab_bytes;

  INLINE ScorePlaces(const Turn& turn, u32 lane) : weights(turn.weights()) {
    const u32 keys = turn.stage().keys[0] - weights;
    first = lane < 16 ? 16 * lane : keys + lane / 8 % 2 * PITCH + ROPE_AT + lane % 8 * 16;
    octet_bytes = lane < 16 ? 1024 : 2 * PITCH;
    slab_bytes = lane < 16 ? 256 : 16 * PITCH;
  }

  INLINE float4& at(int octet, int slab) const {
    return *reinterpret_cast<float4*>(weights + (first + octet * octet_bytes + slab * slab_bytes));
  }
};

// Where a lane's row of an ldmatrix lies in a slab, in bytes.
INLINE u32 matrix_row_of(u32 lane) { return lane % 16 * PITCH + lane / 16 * 16; }

// Whether a warp of the adders has an octet to weigh. There are eight warps, and at most as many octets.
INLINE bool has_octet(int warp) { return OCTETS == 8 || warp < OCTETS; }

// The first of a lane's two vectors of an octet.
INLINE int first_vector(int octet, u32 lane) { return 8 * octet + lane % 4 * 2; }

// A lane's two vectors of an octet, in an array by vector.
INLINE float2& pair_of(float (&values)[VECTORS], int octet, u32 lane) {
  return reinterpret_cast<float2&>(values[first_vector(octet, lane)]);
}

INLINE float power_of_two(int exponent) { return __int_as_float(exponent + 127 << 23); }
