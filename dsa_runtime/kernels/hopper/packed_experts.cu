// Both GEMMs of 4-bit experts, with SwiGLU between them.
//
// It has the plan of `experts.cu`. One persistent block runs on each multiprocessor. One warp fetches tasks
// (expert_tasks.cuh), three warps load their operands (packed_stages.cuh), and the others multiply
// (packed_products.cuh). A row's result does not depend on its tile, on its place there, or on the block that takes it.
// It does depend on TEAMS.
//
// Constants: EXPERTS, HIDDEN, WIDTH, CHOICES, PANEL, TEAMS, TILE_ROWS, STAGES, NOTICE; PLAIN_SHARED, whether the
// last expert is unquantized; and those of unpack.cuh.
#include "packed_products.cuh"

constexpr bool NEEDS_REGISTERS = TILE_ROWS > 32;  // the multipliers then take some of the other warps'
static_assert(THREADS == 640, "as the launcher and the numbers of registers assume");

// Where the tasks' results go.
struct Results {
  u16* activations;  // [pairs, WIDTH]
  u16* outputs;      // [pairs, HIDDEN]
  Counters* counters;
  float limit;
};

// Takes the narrowest matrix instruction that holds the task's rows.
template <int ROWS, int... WIDER>
INLINE void multiply_task(Shared& shared, u32& turn, const Task& task, const Results& results) {
  if constexpr (ROWS < TILE_ROWS) {
    if (uniform(task.rows) > ROWS) return multiply_task<WIDER...>(shared, turn, task, results);
  }
  Multiplier<ROWS / 8> multiplier = {shared, turn};
  if (uniform(task.kind) == DOWN) return multiplier.down(task, results.outputs);
  multiplier.gate_up(task, results.activations, results.counters->activated + task.tile, results.limit);
}

// All that a multiplying warp does.
INLINE void multiply_tasks(Shared& shared, const Results& results) {
  u32 stage_turn = TEAMS > 1 ? uniform(threadIdx.x / TEAM) : 0;
  for (u32 turn = 0;; ++turn) {
    const Task& task = shared.schedule.tasks[turn % TASKS];
    shared.schedule.ring.await_full(turn);
    if (uniform(task.kind) == STOP) return;
    multiply_task<8, 16, 32, 48, 64>(shared, stage_turn, task, results);
    shared.schedule.ring.release_as_warp(turn);  // the loaders are done with it too, since its last stage has arrived
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    packed_experts_kernel(const u16* x, const __grid_constant__ LineMap gate_up_codes, const u8* gate_up_scales,
                          const u8* gate_up_zero_points, const float* gate_up_row_scales,
                          const __grid_constant__ LineMap plain_gate_up, const __grid_constant__ LineMap down_codes,
                          const u8* down_scales, const u8* down_zero_points, const float* down_row_scales,
                          const __grid_constant__ LineMap plain_down, const int* counts, const int* members,
                          Counters* counters, u16* activations, u16* outputs, i64 pairs, i64 panels, i64 streams,
                          float limit) {
  Shared& shared = shared_memory<Shared>();
  Schedule& schedule = shared.schedule;
  const u32 warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.ring.open(LOADERS + 1, TEAM / 32);
    schedule.ring.open(32, MULTIPLIERS / 32);
    schedule.wanted.open(1);
    gate_up_codes.prefetch();
    down_codes.prefetch();
  }
  __syncthreads();
  begin();

  if (warp < MULTIPLIERS / 32) {
    if constexpr (NEEDS_REGISTERS) grow_registers<112>();
    return multiply_tasks(shared, {activations, outputs, counters, limit});
  }
  if constexpr (NEEDS_REGISTERS) shrink_registers<32>();
  if (warp == THREADS / 32 - 1) return fetch_tasks(schedule, counters, counts, members, pairs, panels);
  if (warp < THREADS / 32 - 2) return load_tasks(schedule, RowLoader{shared, x, activations});
  const Stack gate_up = {gate_up_codes, gate_up_scales, gate_up_zero_points, gate_up_row_scales, plain_gate_up};
  const Stack down = {down_codes, down_scales, down_zero_points, down_row_scales, plain_down};
  load_tasks(schedule, WeightLoader{shared, gate_up, down, streams != 0});
}
