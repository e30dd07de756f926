// Attention for the dense chunk, over expanded keys and values. kernels/dense_chunk.py says what those are.
//
// A block takes one head of 128 rows, and goes through all the keys that they see in tiles of 64. A row's mask hides
// those that it has not selected. One warp loads, and two warpgroups each take 64 rows. A warpgroup computes a tile's
// softmax while the tensor cores add up the values of the tile before.
//
// Constants: HEADS.
#include "attend_dense_softmax.cuh"
#include "pipeline.cuh"

constexpr int ROWS = 128;
constexpr int NOPE = 192;  // a key's columns that belong to one head
constexpr int LINE = 128;  // bytes. A slab is 64 BF16 columns of a tile, and so has one line for each row.
constexpr int SLABS = WIDTH * 2 / LINE;
constexpr int BUFFERS = 5;        // each holds a tile's keys or its values
constexpr int MULTIPLIERS = 256;  // threads
constexpr int HELD_STEPS = 8;     // the runs of 16 columns of the queries that stay in registers

using ByteMap = TensorMap<1>;

struct Shared {
  u8 queries[SLABS][ROWS * LINE];
  u8 buffers[BUFFERS][SLABS][KEYS * LINE];
  Ring<BUFFERS> ring;
  Barrier queries_arrived;
};

// As `DenseChunk.extent` has it.
struct Chunk {
  int first_row;
  int end_row;
  int keys;
};

INLINE void load_queries(Shared& shared, const ByteMap& queries, const ByteMap& rotated, int first_row, int head) {
  Barrier& barrier = shared.queries_arrived;
  barrier.arrive_expecting(sizeof(shared.queries));
  UNROLL for (int slab = 0; slab < SLABS - 1; ++slab) {
    queries.fetch(shared.queries[slab], first_row, (head * SLABS + slab) * LINE, barrier, evict_first());
  }
  rotated.fetch(shared.queries[SLABS - 1], first_row, head * LINE, barrier, evict_first());
}

// A tile's keys have an even turn in the ring, and its values the next one.
INLINE void load_tiles(Shared& shared, const ByteMap& expanded, int head, int tiles) {
  constexpr int HEAD_BYTES = 2 * (NOPE + WIDTH);
  ROLLED for (u32 turn = 0; turn < 2 * tiles; ++turn) {
    const bool is_keys = turn % 2 == 0;
    const int first_byte = head * HEAD_BYTES + (is_keys ? 0 : 2 * NOPE);
    Barrier& barrier = shared.ring.filling(turn);
    shared.ring.await_empty(turn);
    barrier.arrive_expecting(sizeof(shared.buffers[0]));
    for (int slab = 0; slab < SLABS; ++slab) {
      const bool is_rotated = is_keys && slab == SLABS - 1;
      const int byte = is_rotated ? HEADS * HEAD_BYTES : first_byte + slab * LINE;
      expanded.fetch(shared.buffers[turn % BUFFERS][slab], turn / 2 * KEYS, byte, barrier, evict_normally());
    }
  }
}

// A warpgroup's 64 queries. Their first columns stay in registers, which leaves shared memory less to deliver.
struct Queries {
  Operand<> in_shared;
  uint4 held[HELD_STEPS];

  INLINE explicit Queries(Shared& shared) : in_shared{start_of(&shared.queries[0][threadIdx.x / 128 * 64 * LINE])} {
    const int lane = threadIdx.x % 32;
    const int row = threadIdx.x / 32 * 16 + lane % 16;
    shared.queries_arrived.await(0);
    UNROLL for (int step = 0; step < HELD_STEPS; ++step) {
      held[step] = load_matrices<false>(&shared.queries[step / 4][swizzle(row, step % 4 * 2 + lane / 16)]);
    }
  }

  INLINE void start_scores(float4 (&scores)[KEYS / 8], Operand<> keys) const {
    begin_wgmma();
    UNROLL for (int step = 0; step < WIDTH / 16; ++step) {
      const u64 key_part = keys.after(step / 4 * KEYS * LINE + step % 4 * 32);
      if (step < HELD_STEPS)
        wgmma_scores(scores, held[step], key_part, step > 0);
      else
        wgmma_scores(scores, in_shared.after(step / 4 * ROWS * LINE + step % 4 * 32), key_part, step > 0);
    }
    commit_wgmma();
  }
};

INLINE void start_sums(float4 (&totals)[WIDTH / 8], const uint4 (&weights)[KEYS / 16], Operand<> values) {
  constexpr u64 SLAB_STRIDE = u64(KEYS * LINE / 16) << 16;  // the descriptor's field for a transposed operand
  begin_wgmma();
  UNROLL for (int step = 0; step < KEYS / 16; ++step) {
    wgmma_values(totals, weights[step], values.after(16 * step * LINE) | SLAB_STRIDE);
  }
  commit_wgmma();
}

INLINE void attend(Shared& shared, Softmax& softmax, const Masks& masks, int tiles) {
  const Operand<> buffers = {start_of(shared.buffers)};
  auto arrived = [&](u32 turn) {
    shared.ring.await_full(turn);
    return buffers.after(turn % BUFFERS * sizeof(shared.buffers[0]));
  };
  const Mask first_mask = masks.load(0);
  Mask mask = masks.load(min(1, tiles - 1));
  const Queries queries(shared);
  float4 scores[KEYS / 8];
  uint4 weights[KEYS / 16];

  queries.start_scores(scores, arrived(0));
  await_wgmma<0>();
  shared.ring.release_as_warp(0);
  softmax.weigh(scores, first_mask);
  to_operand(weights, scores);

  ROLLED for (u32 tile = 1; tile < tiles; ++tile) {
    const Mask later_mask = masks.load(min(tile + 1, tiles - 1));
    queries.start_scores(scores, arrived(2 * tile));
    start_sums(softmax.totals, weights, arrived(2 * tile - 1));
    await_wgmma<1>();
    shared.ring.release_as_warp(2 * tile);
    const float2 decay = softmax.weigh(scores, mask);
    await_wgmma<0>();
    shared.ring.release_as_warp(2 * tile - 1);
    softmax.shrink(decay);
    to_operand(weights, scores);
    mask = later_mask;
  }
  start_sums(softmax.totals, weights, arrived(2 * tiles - 1));
  await_wgmma<0>();
  pin(softmax.totals);
}

// The rows of the chunk that come last see the most keys, so the first blocks take them.
extern "C" __global__ void __launch_bounds__(MULTIPLIERS + 128, 1)
    attend_dense_kernel(const Chunk* extent, const __grid_constant__ ByteMap queries,
                        const __grid_constant__ ByteMap rotated, const __grid_constant__ ByteMap expanded,
                        const u64* all_masks, i64 mask_words, float scale, u8* values, float* scales, i64 row_stride,
                        i64 group_stride) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.ring.open(1, MULTIPLIERS / 32);
    shared.queries_arrived.open(1);
  }
  __syncthreads();
  begin();

  const Chunk chunk = *extent;
  const int head = blockIdx.x % HEADS;
  const int from_end = blockIdx.x / HEADS;
  const int place = cdiv(chunk.end_row - chunk.first_row, ROWS) - 1 - from_end;
  if (place < 0) return;
  const int first_row = chunk.first_row + place * ROWS;
  const int later_rows = max(chunk.end_row - first_row - ROWS, 0);
  const int tiles = uniform(cdiv(chunk.keys - later_rows, KEYS));

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= MULTIPLIERS / 32) {
    shrink_registers<24>();
    if (warp == MULTIPLIERS / 32 && is_elected()) {
      load_queries(shared, queries, rotated, first_row, head);
      load_tiles(shared, expanded, head, tiles);
    }
    __syncwarp();
  } else {
    grow_registers<240>();
    const int row = first_row + 16 * warp + threadIdx.x % 32 / 4;  // and the row 8 further on
    auto mask_of = [&](int row) { return all_masks + min(row, chunk.end_row - 1) * mask_words; };
    Softmax softmax = {scale};
    attend(shared, softmax, {mask_of(row), mask_of(row + 8)}, tiles);
    UNROLL for (int half = 0; half < 2; ++half) {
      const i64 own_row = row + 8 * half;
      float* own_scales = scales + own_row * row_stride + head * (WIDTH / GROUP) * group_stride;
      softmax.write(half, own_row < chunk.end_row, values + (own_row * HEADS + head) * WIDTH, own_scales, group_stride);
    }
  }
}
