// How `experts.cu` and `packed_experts.cu` divide their work into tasks, and the warp that fetches them.
//
// An expert's rows are cut into equal tiles of at most TILE_ROWS. A `GATE_UP` task computes PANEL / 2 activations for
// one tile. A `DOWN` task computes some panels of PANEL outputs for one tile, once all of its activations are there.
//
// The blocks draw tasks from one counter, and every `GATE_UP` comes before every `DOWN`. So a task waits only for tasks
// that a running block has already drawn, and the wait ends however few blocks run at a time.
//
// The tiles are taken from the last to the first. The last expert is the shared one, whose tasks take longest.
#pragma once
#include "pipeline.cuh"
#include "scaled_mma.cuh"

constexpr int PANELS = HIDDEN / PANEL;
constexpr int HIDDEN_GROUPS = HIDDEN / GROUP;
constexpr int WIDTH_GROUPS = WIDTH / GROUP;
constexpr int GATE_UPS_OF_TILE = 2 * WIDTH / PANEL;
constexpr int TASKS = 4;  // that a block can hold

enum Kind { GATE_UP, DOWN, STOP };

struct alignas(16) Task {
  int pairs[TILE_ROWS];    // each row's (row, choice) pair, as row * CHOICES + choice
  int sources[TILE_ROWS];  // each row's number in the batch
  Kind kind;
  int expert;
  int tile;
  int rows;
  int first;         // the group of activations, or the first panel
  int panels;        // 1 for `GATE_UP`
  bool only_reader;  // whether the expert has no other tile, which would read the same weights
};

struct Schedule {
  Task tasks[TASKS];
  Ring<TASKS> ring;
  Barrier wanted;  // the loaders are near the end of their task
  int counts[EXPERTS];
  int tile_ends[EXPERTS];  // the number of tiles up to and including an expert's
};

// In global memory, and zero at the start.
struct Counters {
  int drawn;
  int activated[1];  // for each tile, its finished `GATE_UP` tasks
};

// After a barrier, one thread may call it for the writes of all.
INLINE void count_finished(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

INLINE void await_count(const int* counter, int count) {
  for (int seen = 0; seen < count;) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  }
}

// Fills `counts` and `tile_ends`, and returns the number of tiles.
INLINE int count_tiles(Schedule& schedule, const int* counts) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int first = 0; first < EXPERTS; first += 32) {
    if (first + lane < EXPERTS) schedule.counts[first + lane] = counts[first + lane];
  }
  int tiles = 0;
  UNROLL for (int first = 0; first < EXPERTS; first += 32) {
    const int expert = first + lane;
    const int end = tiles + running_sum(expert < EXPERTS ? cdiv(schedule.counts[expert], TILE_ROWS) : 0);
    if (expert < EXPERTS) schedule.tile_ends[expert] = end;
    tiles = __shfl_sync(WARP, end, 31);
  }
  __syncwarp();
  return tiles;
}

// Fills in a task's expert and rows.
INLINE void describe_tile(Task& task, int tile, const Schedule& schedule, const int* members, i64 pairs) {
  const int lane = threadIdx.x % 32;
  int earlier = 0;
  for (int expert = lane; expert < EXPERTS; expert += 32) earlier += schedule.tile_ends[expert] <= tile;
  const int expert = __reduce_add_sync(WARP, earlier);

  const int count = schedule.counts[expert];
  const int tiles = cdiv(count, TILE_ROWS);
  const int rows_of_each = cdiv(count, tiles);
  const int first_row = (tile - (schedule.tile_ends[expert] - tiles)) * rows_of_each;
  const int rows = min(rows_of_each, count - first_row);
  members += expert * pairs + first_row;
  UNROLL for (int first = 0; first < TILE_ROWS; first += 32) {
    if (first + lane >= rows) continue;
    const u32 pair = members[first + lane];
    task.pairs[first + lane] = pair;
    task.sources[first + lane] = pair / CHOICES;
  }
  if (lane == 0) {
    task.expert = expert;
    task.tile = tile;
    task.rows = rows;
    task.only_reader = tiles == 1;
  }
}

// A task's place in the whole layer.
struct Ticket {
  Kind kind;
  int tile;
  int part;  // among the tile's tasks of that kind
};

INLINE Ticket ticket_of(int number, int tiles, int downs_of_tile) {
  if (number < tiles * GATE_UPS_OF_TILE) return {GATE_UP, number / GATE_UPS_OF_TILE, number % GATE_UPS_OF_TILE};
  number -= tiles * GATE_UPS_OF_TILE;
  if (number < tiles * downs_of_tile) return {DOWN, number / downs_of_tile, number % downs_of_tile};
  return {STOP};
}

// All that one warp does. A `DOWN` task takes `panels` panels, which must divide PANELS.
INLINE void fetch_tasks(Schedule& schedule, Counters* counters, const int* counts, const int* members, i64 pairs,
                        int panels) {
  const bool leads = threadIdx.x % 32 == 0;
  int drawn = leads ? atomicAdd(&counters->drawn, 1) : 0;
  const int tiles = count_tiles(schedule, counts);

  for (u32 turn = 0;; ++turn) {
    Ticket ticket = ticket_of(__shfl_sync(WARP, drawn, 0), tiles, PANELS / panels);
    ticket.tile = tiles - 1 - ticket.tile;
    Task& task = schedule.tasks[turn % TASKS];
    schedule.ring.await_empty(turn);
    if (ticket.kind != STOP) describe_tile(task, ticket.tile, schedule, members, pairs);
    if (leads) {
      task.kind = ticket.kind;
      task.panels = ticket.kind == DOWN ? panels : 1;
      task.first = ticket.part * task.panels;
      if (ticket.kind == DOWN) await_count(counters->activated + ticket.tile, GATE_UPS_OF_TILE);
    }
    schedule.ring.filling(turn).arrive();
    if (ticket.kind == STOP) return;

    // A task that is drawn early could have gone to a block that is free sooner.
    schedule.wanted.await(turn);
    if (leads) drawn = atomicAdd(&counters->drawn, 1);
  }
}
