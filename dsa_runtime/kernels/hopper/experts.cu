// Both GEMMs of the FP8 experts for many rows, with SwiGLU and its quantization between them.
//
// One persistent block runs on each multiprocessor. One warp fetches tasks (expert_tasks.cuh), three warps load their
// operands (expert_stages.cuh), and two warpgroups multiply. A row's result does not depend on its tile, on its place
// there, or on the block that takes the task.
//
// Constants: EXPERTS, HIDDEN, WIDTH, CHOICES, PANEL, TILE_ROWS, STAGES, NOTICE.
#include "expert_stages.cuh"
#include "head_start.cuh"
#include "swiglu.cuh"

// For both halves of two pairs of BF16.
INLINE u32 larger_magnitudes(u32 a, u32 b) {
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// The compiler would split this store in two.
INLINE void store_if(bool wanted, void* target, uint2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int(wanted)),
               "l"(target), "r"(value.x), "r"(value.y));
}

// The two warpgroups that empty the stages.
struct Multiplier {
  Shared& shared;
  Activations activations;
  u16* outputs;
  Counters* counters;
  float limit;
  const u32 warp = uniform(threadIdx.x / 32);
  u32 turn = 0;

  // A warpgroup's two products of 64 outputs. For `GATE_UP` they are its half of the gates and of the values. For
  // `DOWN` they take turns at the rows of its block of weights, eight at a time.
  template <Kind KIND, int CHUNK, int CHUNKS>
  INLINE void multiply(float4 (&totals)[2][CHUNKS * CHUNK / 8]) {
    constexpr int EIGHT_ROWS = 8 * GROUP;
    using Weights = Operand<KIND == GATE_UP ? EIGHT_ROWS : 2 * EIGHT_ROWS>;
    const u32 warpgroup = warp / 4;
    ROLLED for (int step = 0; step < (KIND == GATE_UP ? HIDDEN_GROUPS : WIDTH_GROUPS); ++step) {
      const u32 stage = start_of(&shared.stages[turn % STAGES]);
      const Operand<> rows = Operand<>{stage}.after(2 * BLOCK_BYTES);
      const StageScales& scales = shared.scales[turn % STAGES];
      shared.ring.await_full(turn);
      fence_async();  // the rows came by `copy_async`
      UNROLL for (int i = 0; i < 2; ++i) {
        const int block = KIND == GATE_UP ? i : warpgroup;
        const int within_block = KIND == GATE_UP ? warpgroup * 64 * GROUP : i * EIGHT_ROWS;
        const Weights weights = Weights{stage}.after(block * BLOCK_BYTES + within_block);
        UNROLL for (int row = 0; row < CHUNKS * CHUNK; row += CHUNK) {
          float4 product[CHUNK / 8];
          start_group(product, weights, rows.after(row * GROUP));
          await_wgmma<0>();
          add_scaled(totals[i] + row / 8, product, scales.rows + row, scales.weights[block]);
        }
      }
      if (KIND == DOWN || step + 1 < HIDDEN_GROUPS) shared.ring.release_as_warp(turn);
      ++turn;
    }
  }

  // Each eight lanes quantize and store one row at a time.
  INLINE void quantize(const Task& task, const ActivationTile& tile) {
    const int chunk = threadIdx.x % 8;
    ROLLED for (int first = 4 * warp; first < task.rows; first += MULTIPLIERS / 8) {
      const int row = first + threadIdx.x % 32 / 8;
      const uint4* source = reinterpret_cast<const uint4*>(tile[row]) + 2 * chunk;
      const uint4 halves[2] = {source[0], source[1]};
      u32 peaks = 0;
      UNROLL for (int i = 0; i < 8; ++i) peaks = larger_magnitudes(peaks, word(halves[i / 4], i % 4));
      UNROLL for (int lanes = 1; lanes < 8; lanes *= 2) {
        peaks = larger_magnitudes(peaks, __shfl_xor_sync(WARP, peaks, lanes));
      }
      const float2 two = unpack_bf16(peaks);
      const float scale = divide(fmaxf(fmaxf(fabsf(two.x), fabsf(two.y)), 1e-4f), 448, 1.0f / 448);
      const float inverse = reciprocal(scale);
      auto narrow = [&](u32 pair) {
        const float2 values = unpack_bf16(pair);
        return pack_e4m3(divide(values.x, scale, inverse), divide(values.y, scale, inverse));
      };
      auto narrow_four = [&](u32 low, u32 high) { return narrow(low) | narrow(high) << 16; };
      const uint4 bytes = {narrow_four(halves[0].x, halves[0].y), narrow_four(halves[0].z, halves[0].w),
                           narrow_four(halves[1].x, halves[1].y), narrow_four(halves[1].z, halves[1].w)};
      if (row >= task.rows) continue;
      reinterpret_cast<uint4*>(activations.values + i64(task.pairs[row]) * WIDTH + task.first * GROUP)[chunk] = bytes;
      if (chunk == 0) activations.scales_of(task.tile, task.first)[row] = scale;
    }
  }

  // A row's activations are spread over all the warps, so they meet in the task's last stage, which is still held.
  template <int OCTETS>
  INLINE void activate(const Task& task, const float4 (&gates)[OCTETS], const float4 (&values)[OCTETS]) {
    ActivationTile& tile = reinterpret_cast<ActivationTile&>(shared.stages[(turn - 1) % STAGES]);
    sync_first<MULTIPLIERS>();
    UNROLL for (int j = 0; j < OCTETS; ++j) {
      const int row = 8 * j + threadIdx.x % 4 * 2;
      tile[row][threadIdx.x / 4] = swiglu({gates[j].x, gates[j].z}, {values[j].x, values[j].z}, limit);
      tile[row + 1][threadIdx.x / 4] = swiglu({gates[j].y, gates[j].w}, {values[j].y, values[j].w}, limit);
    }
    sync_first<MULTIPLIERS>();
    quantize(task, tile);
    fence_async();
    shared.ring.release_as_warp(turn - 1);
    sync_first<MULTIPLIERS>();
    if (threadIdx.x == 0) count_finished(counters->activated + task.tile);
  }

  // A warp stores 64 adjacent bytes of each row.
  template <int OCTETS>
  INLINE void store_outputs(const Task& task, int panel, const float4 (&a)[OCTETS], const float4 (&b)[OCTETS]) {
    u8* columns = reinterpret_cast<u8*>(outputs + panel * PANEL + threadIdx.x / 4 * 4);
    const int rows = task.rows;
    UNROLL for (int j = 0; j < OCTETS; ++j) {
      const int row = 8 * j + threadIdx.x % 4 * 2;
      const int2 pairs = *reinterpret_cast<const int2*>(task.pairs + row);
      const uint2 even = {pack_bf16(a[j].x, b[j].x), pack_bf16(a[j].z, b[j].z)};
      const uint2 odd = {pack_bf16(a[j].y, b[j].y), pack_bf16(a[j].w, b[j].w)};
      store_if(row < rows, columns + i64(pairs.x) * (2 * HIDDEN), even);
      store_if(row + 1 < rows, columns + i64(pairs.y) * (2 * HIDDEN), odd);
    }
  }

  // A task of at most CHUNKS * CHUNK rows. Registers hold the totals of them all, but the product of only one chunk.
  template <int CHUNK, int CHUNKS = 1>
  INLINE void run(const Task& task) {
    if (task.kind == GATE_UP) {
      float4 totals[2][CHUNKS * CHUNK / 8] = {};
      multiply<GATE_UP, CHUNK, CHUNKS>(totals);
      activate(task, totals[0], totals[1]);
      return;
    }
    ROLLED for (int panel = task.first; panel < task.first + task.panels; ++panel) {
      float4 totals[2][CHUNKS * CHUNK / 8] = {};
      multiply<DOWN, CHUNK, CHUNKS>(totals);
      store_outputs(task, panel, totals[0], totals[1]);
    }
  }

  // Takes the narrowest wgmma that holds the task's rows.
  INLINE void run_smallest(const Task& task) {
    if (task.rows <= 16) return run<16>(task);
    if (task.rows <= 32) return run<32>(task);
    if (task.rows <= 64) return run<64>(task);
    if (task.rows <= 96) return run<96>(task);
    if (task.rows <= 128) return run<128>(task);
    if (task.rows <= 144) return run<72, 2>(task);
    static_assert(TILE_ROWS == 160);
    run<80, 2>(task);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    experts_kernel(const u8* x, const float* x_scales, const __grid_constant__ GateUpMap gate_up,
                   const float* gate_up_scales, const __grid_constant__ DownMap down, const float* down_scales,
                   const int* counts, const int* members, Counters* counters, u8* activation_values,
                   float* activation_scales, u16* outputs, i64 pairs, i64 panels, i64 streams, float limit,
                   const u8* early_weights, i64 early_bytes) {
  Shared& shared = shared_memory<Shared>();
  Schedule& schedule = shared.schedule;
  const Activations activations = {activation_values, activation_scales};
  if (threadIdx.x == 0) {
    shared.ring.open(LOADERS + 1, MULTIPLIERS / 32);
    schedule.ring.open(32, MULTIPLIERS / 32);
    schedule.wanted.open(1);
    gate_up.prefetch();
    down.prefetch();
  }
  __syncthreads();
  prefetch_together(early_weights, early_bytes);
  begin();

  if (threadIdx.x < MULTIPLIERS) {
    grow_registers<232>();
    Multiplier multiplier = {shared, activations, outputs, counters, limit};
    for (u32 turn = 0;; ++turn) {
      const Task& task = schedule.tasks[turn % TASKS];
      schedule.ring.await_full(turn);
      if (task.kind == STOP) return;
      multiplier.run_smallest(task);
      schedule.ring.release_as_warp(turn);  // the loaders are done with it too, since its last stage has arrived
    }
  } else {
    shrink_registers<40>();
    if (threadIdx.x >= MULTIPLIERS + LOADERS) return fetch_tasks(schedule, counters, counts, members, pairs, panels);
    Loader loader = {shared, streams != 0};
    for (u32 turn = 0;; ++turn) {
      const Task& task = schedule.tasks[turn % TASKS];
      schedule.ring.await_full(turn);
      if (task.kind == STOP) break;
      if (task.kind == GATE_UP) {
        loader.gate_up(task, gate_up, gate_up_scales, x, x_scales);
      } else {
        loader.down(task, down, down_scales, activations);
      }
    }
    commit_copies();
    await_copies<0>();
  }
}
