// Sparse attention for tens of rows, in row groups of four. It takes the place of `fused_attend.cu`.
//
// A block takes one part of a row group's selections, and loads and widens only once a key that several rows have
// selected. Eight warps score a tile, while eight take the softmax of the one before and add up its keys. Four more
// only request keys, since a request holds its warp until the copy engine takes it. `fused_values.cu` merges the parts.
//
// Constants: PARTS; and those of group_tiles.cuh.
#include "cluster.cuh"
#include "group_tiles.cuh"
#include "pipeline.cuh"

constexpr int STAGES = 4;
constexpr int WARP_KEYS = TILE / LOADING_WARPS;  // that a warp requests of each tile

struct Shared {
  KeyTile tiles[STAGES];
  union {
    MarkTable table;
    Scores scores;
  };
  Weights weights;
  Union keys;
  float inverse_masses[VECTORS];
  Mailbox arrived[STAGES];
  Barrier emptied[STAGES];
};

// A point at which the scoring and the adding warps meet. One side passes it, and the other waits for that.
template <int NUMBER>
struct Handover {
  static constexpr int COUNT = 32 * (SCORING_WARPS + ADDING_WARPS);

  INLINE static void pass() { asm volatile("barrier.arrive %0, %1;" ::"n"(NUMBER), "n"(COUNT) : "memory"); }
  INLINE static void await() { asm volatile("barrier.sync %0, %1;" ::"n"(NUMBER), "n"(COUNT) : "memory"); }
};

using ScoresWritten = Handover<1>;
using ScoresRead = Handover<2>;

INLINE void sync_adders() { asm volatile("barrier.sync 3, %0;" ::"n"(32 * ADDING_WARPS) : "memory"); }

// What a block has to do.
struct Job {
  int first_row;
  int rows;  // that exist
  int heads;
  int part;
  int keys;

  INLINE int tiles() const { return cdiv(keys, TILE); }
  INLINE int keys_from(int tile) const { return keys - tile * TILE; }

  // The number of a row's first vector among all parts' results.
  INLINE int result_of(int row) const { return ((first_row + row) * PARTS + part) * heads; }
};

INLINE const KeyTile& await_tile(Shared& shared, u32 tile) {
  shared.arrived[tile % STAGES].await(tile / STAGES);
  return shared.tiles[tile % STAGES];
}

// A warp that requests its share of each tile.
struct Loader {
  Shared& shared;
  const Job& job;
  const u8* cache;

  INLINE void announce(u32 tile) const {
    if (threadIdx.x == THREADS - 1) shared.arrived[tile % STAGES].expect(min(job.keys_from(tile), TILE) * SLOT_BYTES);
  }

  // Takes the keys for which `is_wanted(marks)`.
  template <class Filter>
  INLINE void request(u32 tile, Filter is_wanted) const {
    const u32 lane = threadIdx.x % 32;
    const u32 place = lane * LOADING_WARPS + threadIdx.x / 32 % LOADING_WARPS;
    const int key = tile * TILE + place;
    if (lane < WARP_KEYS && key < job.keys && is_wanted(shared.keys.marks[key])) {
      const u8* source = cache + i64(shared.keys.slots[key]) * SLOT_BYTES;
      shared.arrived[tile % STAGES].fetch(shared.tiles[tile % STAGES][place], source, SLOT_BYTES);
    }
    __syncwarp();
  }

  // The keys of this step's rows must wait for the previous kernel.
  INLINE void run() const {
    const int first_tiles = min(job.tiles(), STAGES);
    ROLLED for (int tile = 0; tile < first_tiles; ++tile) {
      announce(tile);
      request(tile, [](u32 marks) { return !(marks & NEW); });
    }
    begin();
    ROLLED for (int tile = 0; tile < first_tiles; ++tile) request(tile, [](u32 marks) { return marks & NEW; });
    ROLLED for (u32 tile = STAGES; tile < job.tiles(); ++tile) {
      shared.emptied[tile % STAGES].await(tile / STAGES - 1);
      announce(tile);
      request(tile, [](u32) { return true; });
    }
  }
};

INLINE void run_scorer(Shared& shared, const Job& job, const u16* absorbed, const u16* rotated) {
  begin();
  Scorer scorer;
  UNROLL for (int row = 0; row < GROUP_ROWS; ++row) {
    const int head = min(int(threadIdx.x % 32 / 4), job.heads - 1);
    const int vector = (job.first_row + min(row, job.rows - 1)) * job.heads + head;
    scorer.load(row, absorbed + vector * LATENT, rotated + vector * ROPE);
  }
  ROLLED for (int tile = 0; tile < job.tiles(); ++tile) {
    scorer.score(await_tile(shared, tile), job.keys_from(tile), shared.scores);
    ScoresWritten::pass();
    ScoresRead::await();
  }
}

INLINE void finish_softmax(Shared& shared, const Job& job, const Softmax& softmax, float* log_sums) {
  UNROLL for (int i = 0; i < OWN_VECTORS; ++i) {
    const float mass = sum_lanes<32>(softmax.mass[i]);
    const int head = own_vector(i) % HEADS;
    if (threadIdx.x % 32 > 0) continue;
    shared.inverse_masses[own_vector(i)] = mass == 0 ? 0 : reciprocal(mass);
    if (own_row() < job.rows && head < job.heads) {
      log_sums[job.result_of(own_row()) + head] = softmax.best[i] + __log2f(mass);
    }
  }
}

INLINE void run_adder(Shared& shared, const Job& job, float softmax_scale, u16* out, float* log_sums) {
  begin();
  Softmax softmax;
  Adder adder;
  ROLLED for (int tile = 0; tile < job.tiles(); ++tile) {
    ScoresWritten::await();  // all adders are then done with the last weights, too
    const ScoredKeys scored = ScoredKeys::load(shared.scores, shared.keys.marks + tile * TILE, softmax_scale);
    ScoresRead::pass();
    softmax.weigh(scored, shared.weights);
    sync_adders();
    adder.add(await_tile(shared, tile), job.keys_from(tile), shared.weights);
    if (tile + STAGES < job.tiles()) {
      fence_async();
      shared.emptied[tile % STAGES].arrive_as_warp();
    }
  }
  finish_softmax(shared, job, softmax, log_sums);
  sync_adders();
  adder.multiply(shared.inverse_masses);
  UNROLL for (int row = 0; row < GROUP_ROWS; ++row) {
    if (row < job.rows) adder.store(row, out + job.result_of(row) * LATENT, job.heads);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fused_groups_kernel(const u16* absorbed, const u16* rotated, const u8* cache, const int* selection,
                        const int* written_slots, const int* positions, i64 rows, i64 heads, i64 k, float softmax_scale,
                        u16* out, float* log_sums) {
  Shared& shared = shared_memory<Shared>();
  const int warp = uniform(threadIdx.x / 32);
  const int first_row = blockIdx.x / PARTS * GROUP_ROWS;
  const int group_rows = min(int(rows) - first_row, GROUP_ROWS);
  const int part = blockIdx.x % PARTS;

  // Step 1: list the keys.
  const int row = first_row + min(listed_row(), group_rows - 1);
  const int written = threadIdx.x < rows ? written_slots[threadIdx.x] : -1;
  const int filled = min(u32(positions[row]) + 1, u32(k));
  if (warp < STAGES && is_elected()) {
    shared.arrived[warp].open();
    shared.emptied[warp].open(ADDING_WARPS);
  }
  Places places;
  places.load(selection + row * k, k, filled, part, PARTS, listed_row() < group_rows);
  const Job job = {first_row, group_rows, int(heads), part, shared.keys.fill(shared.table, places, written)};

  // Step 2: attend to them.
  if (warp < SCORING_WARPS) {
    grow_registers<112>();
    run_scorer(shared, job, absorbed, rotated);
  } else if (warp < SCORING_WARPS + ADDING_WARPS) {
    grow_registers<112>();
    run_adder(shared, job, softmax_scale, out, log_sums);
  } else {
    shrink_registers<32>();
    Loader{shared, job, cache}.run();
  }
}
