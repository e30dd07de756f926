// The pipeline of `packed_experts.cu`, and the warps that load it.
//
// A stage holds 128 bytes of each of PANEL rows of weights, which TMA copies. Those are one span of codes, or a quarter
// of a span of an unquantized shared expert. They come in two halves: the gates and the values, or the two halves of a
// panel. The stage also has the same columns of a tile's rows, which are scattered and so are gathered by threads.
#pragma once
#include "expert_tasks.cuh"
#include "unpack.cuh"

constexpr int TEAM = 2 * PANEL;  // the threads that multiply one stage. TEAMS teams take turns
constexpr int MULTIPLIERS = TEAMS * TEAM;
constexpr int LOADERS = 96;
constexpr int THREADS = MULTIPLIERS + LOADERS + 32;
constexpr int HALF = PANEL / 2;
constexpr int LINE = 128;    // bytes
constexpr int QUARTER = 64;  // the BF16 columns of a line
static_assert(STAGES % TEAMS == 0, "a team that skipped a phase of a barrier could mistake it for its own");

using LineMap = TensorMap<1>;

struct Stage {
  u8 weights[PANEL * LINE];
  u8 rows[SPAN / QUARTER][TILE_ROWS * LINE];
};

struct StageScales {
  ScaleTile<PANEL> groups;
  float rows[PANEL / ROW_SCALE_ROWS];  // only in a product's last stage
};

struct Shared {
  Stage stages[STAGES];
  StageScales scales[STAGES];
  float4 partial_sums[TEAMS > 1 ? 2 * TEAM : 1];
  Schedule schedule;
  Ring<STAGES> ring;
};

// Whether a task is for the unquantized shared expert, which is the last one.
INLINE bool is_plain(const Task& task) { return PLAIN_SHARED && uniform(task.expert) == EXPERTS - 1; }

// The stages of one product.
template <Kind KIND, bool PLAIN>
constexpr u32 STEPS = (KIND == GATE_UP ? HIDDEN : WIDTH) / (PLAIN ? QUARTER : SPAN);

// The order of a task's stages. The teams share out the inputs of `GATE_UP`, and the panels of `DOWN`. Stage i of the
// task is a step of the product for one of its panels.
template <Kind KIND, bool PLAIN>
struct Order {
  static constexpr u32 SIDE_BY_SIDE = KIND == DOWN ? TEAMS : 1;

  static INLINE u32 length(const Task& task) { return STEPS<KIND, PLAIN> * (KIND == DOWN ? uniform(task.panels) : 1); }
  static INLINE u32 step(u32 i) { return KIND == DOWN ? i / SIDE_BY_SIDE % STEPS<KIND, PLAIN> : i; }
  static INLINE u32 panel(u32 i) { return i / (SIDE_BY_SIDE * STEPS<KIND, PLAIN>)*SIDE_BY_SIDE + i % SIDE_BY_SIDE; }
};

// The fields of a `PackedWeight`, and the shared expert's matrix.
struct Stack {
  const LineMap& codes;
  const u8* scales;
  const u8* zero_points;
  const float* row_scales;
  const LineMap& plain;
};

// The warp that loads the weights.
struct WeightLoader {
  Shared& shared;
  Stack gate_up;
  Stack down;
  bool streams;  // whether weights that are read once should be the first to leave L2
  const u32 lane = threadIdx.x % 32;
  u32 turn = 0;

  // For the halves that begin at the rows `first` and `first + APART` of a stack with SPANS spans.
  template <int SPANS, int APART>
  INLINE void load_scales(const Stack& stack, u32 first, u32 span) {
    StageScales& scales = shared.scales[turn % STAGES];
    auto past_first = [](u32 row) { return row / HALF * APART + row % HALF; };
    const i64 own_span = i64(first + lane) * SPANS + span;
    UNROLL for (int row = 0; row < PANEL; row += 32) {
      scales.groups.request(row + lane, stack.scales, stack.zero_points, own_span + past_first(row) * SPANS);
    }
    if (ENCODING == NVFP4 && span == SPANS - 1 && lane < PANEL / ROW_SCALE_ROWS) {
      copy_async(scales.rows + lane, stack.row_scales + (first + past_first(lane * ROW_SCALE_ROWS)) / ROW_SCALE_ROWS);
    }
  }

  template <Kind KIND, bool PLAIN>
  INLINE void load(const Task& task) {
    using Stages = Order<KIND, PLAIN>;
    constexpr int APART = KIND == GATE_UP ? WIDTH : HALF;  // the halves, in rows of the stack
    const Stack& stack = KIND == GATE_UP ? gate_up : down;
    const LineMap& map = PLAIN ? stack.plain : stack.codes;
    const u32 expert = PLAIN ? 0 : uniform(task.expert);
    const u32 part = uniform(task.first);
    const u32 start = KIND == GATE_UP ? expert * 2 * WIDTH + part * HALF : expert * HIDDEN + part * PANEL;
    const u64 policy = uniform(streams && task.only_reader) ? evict_first() : evict_normally();
    const int length = Stages::length(task);

    ROLLED for (int i = 0; i < length; ++i, ++turn) {
      if (i == max(length - NOTICE, 0) && lane == 0) shared.schedule.wanted.arrive();  // asks for the next task
      const u32 first = KIND == GATE_UP ? start : start + Stages::panel(i) * PANEL;
      const u32 step = Stages::step(i);
      Barrier& barrier = shared.ring.filling(turn);
      u8* weights = shared.stages[turn % STAGES].weights;
      shared.ring.await_empty(turn);
      if (is_elected()) {
        barrier.arrive_expecting(PANEL * LINE);
        map.fetch(weights, first, step * LINE, barrier, policy);
        map.fetch(weights + HALF * LINE, first + APART, step * LINE, barrier, policy);
      }
      if constexpr (!PLAIN) load_scales<STEPS<KIND, PLAIN>, APART>(stack, first, step);
      barrier.arrive_after_copies();
    }
  }
};

// The two warps that gather the rows. Each takes four of every eight. The rest of a tile keeps stale values, which
// reach only results that nobody stores.
struct RowLoader {
  Shared& shared;
  const u16* x;
  const u16* activations;
  const u32 lane = threadIdx.x % 32;
  const u32 first_row = threadIdx.x / 32 % 2 * 4;
  u32 turn = 0;

  // The tile's rows are the rows `sources` of a matrix. The warp copies one row's span at a time.
  template <u32 COLUMNS>
  INLINE void load_span(const u16* span, const int* sources, int rows) {
    u8* tile = shared.stages[turn % STAGES].rows[lane / 8];
    ROLLED for (int row = first_row; row < rows; row += 8, tile += 8 * LINE) {
      const int4 four = *reinterpret_cast<const int4*>(sources + row);
      UNROLL for (int i = 0; i < 4; ++i) {
        const u16* source = span + 8 * lane + u64(u32(word(four, i))) * COLUMNS;
        copy_async(tile + swizzle(first_row + i, lane % 8), source, row + i < rows);
      }
    }
  }

  // The warp copies four rows' quarters at a time.
  template <u32 COLUMNS>
  INLINE void load_quarter(const u16* quarter, const int* sources, int rows) {
    const u32 own_row = first_row + lane / 8;
    u8* target = shared.stages[turn % STAGES].rows[0] + swizzle(own_row, lane % 8);
    UNROLL for (int first = 0; first < TILE_ROWS; first += 8) {
      const u16* source = quarter + 8 * (lane % 8) + u64(u32(sources[first + own_row])) * COLUMNS;
      if (first + own_row < rows) copy_async(target + first * LINE, source, true);
    }
  }

  template <Kind KIND, bool PLAIN>
  INLINE void load(const Task& task) {
    using Stages = Order<KIND, PLAIN>;
    constexpr u32 COLUMNS = KIND == GATE_UP ? HIDDEN : WIDTH;
    const u16* matrix = KIND == GATE_UP ? x : activations;
    const int* sources = KIND == GATE_UP ? task.sources : task.pairs;
    const int rows = uniform(task.rows);
    const u32 length = Stages::length(task);
    ROLLED for (u32 i = 0; i < length; ++i, ++turn) {
      shared.ring.await_empty(turn);
      if constexpr (PLAIN) {
        load_quarter<COLUMNS>(matrix + Stages::step(i) * QUARTER, sources, rows);
      } else {
        load_span<COLUMNS>(matrix + Stages::step(i) * SPAN, sources, rows);
      }
      shared.ring.filling(turn).arrive_after_copies();
    }
  }
};

template <Kind KIND, class Loader>
INLINE void load_task(Loader& loader, const Task& task) {
  if (is_plain(task)) return loader.template load<KIND, true>(task);
  loader.template load<KIND, false>(task);
}

// All that a loading warp does.
template <class Loader>
INLINE void load_tasks(Schedule& schedule, Loader loader) {
  for (u32 turn = 0;; ++turn) {
    const Task& task = schedule.tasks[turn % TASKS];
    schedule.ring.await_full(turn);
    const int kind = uniform(task.kind);
    if (kind == STOP) break;
    if (kind == GATE_UP) {
      load_task<GATE_UP>(loader, task);
    } else {
      load_task<DOWN>(loader, task);
    }
  }
  commit_copies();
  await_copies<0>();
}
