// The pipeline of `experts.cu`, and the warps that load it.
//
// A stage holds one group of 128 inputs: of 256 rows of weights, which TMA copies, and of a tile's rows, which are
// scattered over the batch and so are gathered by threads.
#pragma once
#include "expert_tasks.cuh"

constexpr int MULTIPLIERS = 256;  // threads
constexpr int LOADERS = 96;
constexpr int THREADS = MULTIPLIERS + LOADERS + 32;
constexpr int BLOCK_BYTES = GROUP * GROUP;
static_assert(PANEL == 2 * GROUP);

// With these interleavings a thread gets two adjacent activations, or four adjacent outputs.
using GateUpMap = TensorMap<2>;
using DownMap = TensorMap<4>;

struct Stage {
  u8 weights[2][BLOCK_BYTES];  // gates and values, or the two halves of a panel
  u8 rows[TILE_ROWS * GROUP];
};

using ActivationTile = u32[TILE_ROWS][GROUP / 2 + 4];  // pairs of BF16, padded for the banks
static_assert(sizeof(ActivationTile) <= sizeof(Stage));

struct alignas(16) StageScales {
  float rows[TILE_ROWS];
  float weights[2];
};

struct Shared {
  Stage stages[STAGES];
  StageScales scales[STAGES];
  Schedule schedule;
  Ring<STAGES> ring;
};

// The activations between the two GEMMs. The scales lie by tile, so that L1 never holds some that are not yet written.
struct Activations {
  u8* values;     // [pairs, WIDTH]
  float* scales;  // [tiles, WIDTH_GROUPS, TILE_ROWS]

  INLINE float* scales_of(int tile, int group) const { return scales + (tile * WIDTH_GROUPS + group) * TILE_ROWS; }
};

// The warps that fill the stages.
struct Loader {
  Shared& shared;
  bool streams;  // whether weights that are read once should be the first to leave L2
  const u32 thread = threadIdx.x - MULTIPLIERS;
  u32 turn = 0;

  // Requests two blocks of a matrix with GROUPS groups of inputs, and their scales.
  template <int GROUPS, class Map>
  INLINE void load_weights(const Task& task, const Map& map, const float* scales, int block, int other_block,
                           int group) {
    Stage& stage = shared.stages[turn % STAGES];
    if (thread < 32 && is_elected()) {
      Barrier& barrier = shared.ring.filling(turn);
      const u64 policy = streams && task.only_reader ? evict_first() : evict_normally();
      barrier.arrive_expecting(2 * BLOCK_BYTES);
      map.fetch(stage.weights[0], block * GROUP, group * GROUP, barrier, policy);
      map.fetch(stage.weights[1], other_block * GROUP, group * GROUP, barrier, policy);
    }
    if (thread < 2) {
      copy_async(shared.scales[turn % STAGES].weights + thread,
                 scales + (thread ? other_block : block) * GROUPS + group);
    }
  }

  // Gathers one group of inputs for a task's rows, which are the rows `sources` of a matrix. The rest of the tile keeps
  // stale values, which reach only results that nobody stores.
  template <u32 COLUMNS>
  INLINE void load_rows(const int* sources, int rows, const u8* group) {
    u8* tile = shared.stages[turn % STAGES].rows;
    const int chunk = thread % 8;
    ROLLED for (int first = thread / 8 * 4; first < rows; first += LOADERS / 8 * 4) {
      const int4 four = *reinterpret_cast<const int4*>(sources + first);
      UNROLL for (int i = 0; i < 4; ++i) {
        const u8* source = group + 16 * chunk + u64(u32(word(four, i))) * COLUMNS;
        copy_async(tile + swizzle(u32(first + i) % 256, chunk), source, first + i < rows);
      }
    }
  }

  // The next task is asked for NOTICE steps before this one's end.
  INLINE void begin_stage(int step, int steps) {
    if (thread == 0 && step == max(steps - NOTICE, 0)) shared.schedule.wanted.arrive();
    shared.ring.await_empty(turn);
  }

  INLINE void end_stage() { shared.ring.filling(turn++).arrive_after_copies(); }

  INLINE void gate_up(const Task& task, const GateUpMap& map, const float* scales, const u8* x, const float* x_scales) {
    const int rows = task.rows;
    const int gates = task.expert * 2 * WIDTH_GROUPS + task.first;
    ROLLED for (int group = 0; group < HIDDEN_GROUPS; ++group) {
      begin_stage(group, HIDDEN_GROUPS);
      load_weights<HIDDEN_GROUPS>(task, map, scales, gates, gates + WIDTH_GROUPS, group);
      load_rows<HIDDEN>(task.sources, rows, x + group * GROUP);
      ROLLED for (int row = thread; row < rows; row += LOADERS) {
        const float* source = x_scales + task.sources[row] * HIDDEN_GROUPS + group;
        copy_async(shared.scales[turn % STAGES].rows + row, source);
      }
      end_stage();
    }
  }

  INLINE void down(const Task& task, const DownMap& map, const float* scales, Activations activations) {
    const int rows = task.rows;
    const int steps = task.panels * WIDTH_GROUPS;
    ROLLED for (int step = 0; step < steps; ++step) {
      const int block = task.expert * HIDDEN_GROUPS + 2 * (task.first + step / WIDTH_GROUPS);
      const int group = step % WIDTH_GROUPS;
      begin_stage(step, steps);
      load_weights<WIDTH_GROUPS>(task, map, scales, block, block + 1, group);
      load_rows<WIDTH>(task.pairs, rows, activations.values + group * GROUP);
      ROLLED for (int row = thread; row < rows; row += LOADERS) {
        copy_async(shared.scales[turn % STAGES].rows + row, activations.scales_of(task.tile, group) + row);
      }
      end_stage();
    }
  }
};
