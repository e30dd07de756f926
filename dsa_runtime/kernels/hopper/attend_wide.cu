// Sparse attention for 64 query vectors at a time: 64 heads of one row, or all heads of a row group.
//
// A cluster shares the vectors' keys, and each block takes tiles of 64. Its four warpgroups have three roles:
// - the fetcher copies each key to shared memory as it lies in the cache,
// - the scorer multiplies a tile's keys with the queries (attend_scorer.cuh),
// - two adders take the softmax of the tile before, and sum its weighted keys (attend_adders.cuh).
// Keys are the operand that wgmma takes from registers. So FP8 values are widened on their way there, and shared memory
// carries half the bytes that converted keys would need.
//
// Constants: FP8; ROPE, 64 or 0; UNION, if the keys are a row group's union from attend_union.cu, with a mask for each.
#include "attend_adders.cuh"
#include "attend_prepare.cuh"
#include "attend_results.cuh"
#include "attend_scorer.cuh"

constexpr int ADDER_REGISTERS = 184;
constexpr int FETCHER_REGISTERS = 24;
constexpr int SCORER_REGISTERS = 512 - 2 * ADDER_REGISTERS - FETCHER_REGISTERS;

// Each warp requests four keys of every slab. An empty place keeps what it held, and the scorer masks that.
INLINE void run_fetcher(Shared& shared, const KeyList& list, const u8* cache) {
  const int lane = threadIdx.x % 32, first_place = __shfl_sync(WARP, threadIdx.x / 32 % 4 * 4, 0);
  const int place = lane / 4 % SLABS * 16 + first_place + lane % 4;
  Key key = list.at(place);
  int tiles = STAGES;  // the first ones need not wait for the count
  for (u32 tile = 0; tile < tiles; ++tile) {
    const int stage = tile % STAGES;
    const Key next = list.at((tile + 1) * KEYS + place);
    const u32 present = __ballot_sync(WARP, key.mask) & 0xFFFF;
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      if (tile >= STAGES) shared.added[stage][slab].await(tile / STAGES - 1);
      if (slab == 0) {
        if (lane < 16) shared.notes[stage].masks[place] = key.mask;
        __syncwarp();
        if (is_elected()) shared.fetched[stage].expect_more(__popc(present) * SLOT_BYTES);
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        const u8* source = cache + i64(__shfl_sync(WARP, key.slot, 4 * slab + i)) * SLOT_BYTES;
        u8* target = shared.keys[stage][16 * slab + first_place + i];
        if (is_elected() && present >> 4 * slab + i & 1) shared.fetched[stage].fetch(target, source, SLOT_BYTES);
      }
    }
    shared.fetched[stage].arrive();
    key = next;
    if (tile + 1 == STAGES) tiles = await_tiles(shared);
  }
}

INLINE int multiprocessors() {
  int count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}

// With UNION, `lists` has the groups' unions and `lengths` their lengths, and a group has 64 >> row_shift rows. The
// previous launch is then attend.cu for the other groups. It writes no input of this one, so `begin` can come last.
extern "C" __global__ void __launch_bounds__(512, 1)
    attend_wide_kernel(const u16* queries, i64 row_stride, i64 head_stride, const u16* rotated_queries,
                       i64 rotated_row_stride, i64 rotated_head_stride, const u8* cache, const int* lists, u16* out,
                       i64 heads, i64 k, float scale, float* log_sums, const int* lengths, i64 rows, i64 row_shift) {
  Shared& shared = shared_memory<Shared>();
  const int warpgroup = __shfl_sync(WARP, threadIdx.x / 128, 0);
  // A prompt's last rows take longest, so they go first.
  const int job = (gridDim.x - 1 - blockIdx.x) / cluster_size();
  const int head_blocks = cdiv(heads, VECTORS), group = job / head_blocks;
  auto vectors_of = [&](int job) {
    return Vectors{job / head_blocks * (VECTORS >> row_shift), job % head_blocks * VECTORS, int(row_shift), int(rows),
                   int(heads)};
  };
  const Queries latent = {queries, row_stride, head_stride};
  const Queries rotated = {rotated_queries, rotated_row_stride, rotated_head_stride};
  const KeyList list = {lists + group * k, UNION ? lengths[group] : int(k), cluster_size(), cluster_rank()};
  if (UNION && list.length < 0) {
    if (blockIdx.x == 0) begin();  // the launch must not end before the previous one
    return;
  }
  if (threadIdx.x == 0) {
    shared.prepared.open(8);
    UNROLL for (Signal& signal : shared.fetched) signal.open(4);
    UNROLL for (int i = 0; i < STAGES * SLABS; ++i) shared.added[i / SLABS][i % SLABS].open(8);
    shared.scored.open(4);
    shared.taken.open(8);
    fence_async();
  }
  __syncthreads();
  if (!UNION) begin();

  if (warpgroup == 3) {
    shrink_registers<FETCHER_REGISTERS>();
    run_fetcher(shared, list, cache);
  } else if (warpgroup == 2) {
    shrink_registers<SCORER_REGISTERS>();
    run_scorer(shared, scale);
    // The job that is likely to follow on this multiprocessor finds its queries in L2.
    if (const int later = job - multiprocessors(); later >= 0) {
      const Vectors vectors = vectors_of(later);
      const int vector = threadIdx.x % 128 / 2;
      if (vectors.exists(vector) && threadIdx.x % 2 == 0) prefetch(latent.of(vectors, vector), 2 * LATENT);
      if (ROPE && vectors.exists(vector) && threadIdx.x % 2) prefetch(rotated.of(vectors, vector), 2 * ROPE);
    }
  } else {
    grow_registers<ADDER_REGISTERS>();
    prepare(shared, latent, rotated, vectors_of(job), list);
    run_adders(shared);
    if (UNION) begin();
    const Output output = {out, log_sums};
    if (cluster_size() == 1)
      write_alone(shared, vectors_of(job), output);
    else
      write_merged(shared, vectors_of(job), output);
  }
}
