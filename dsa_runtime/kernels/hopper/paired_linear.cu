// x @ weight.T in FP8 with block scales, as BF16, for a few hundred rows.
//
// Each block takes one tile, and all run at once. Their loads from L2 bound them, so two blocks with the same outputs
// share their weights. One warp loads, and each warpgroup multiplies 64 outputs. Weights set out before `begin`.
// TMA is slow to fill in zeros for rows that a matrix lacks, so no copy asks for any where that can be avoided.
//
// Constants: TILE_ROWS, at most the rows; WARPGROUPS, 2 or 3; STEPS, the groups of 128 inputs; STAGES, at most STEPS;
// AT_ONCE, the steps whose products a warpgroup starts together, which divides STEPS.
#include "pairs.cuh"
#include "scaled_mma.cuh"

constexpr int MULTIPLIERS = 128 * WARPGROUPS;  // threads
constexpr int TILE_OUTPUTS = 64 * WARPGROUPS;
constexpr int OCTETS = TILE_ROWS / 8;
constexpr int BANDS = (TILE_OUTPUTS + GROUP - 1) / GROUP;  // the rows of the weight's scales that a tile touches

using RowMap = TensorMap<1>;
using WeightMap = TensorMap<2>;  // of half a tile. A thread gets two adjacent outputs.

struct Stage {
  u8 weights[TILE_OUTPUTS * GROUP];
  u8 rows[TILE_ROWS * GROUP];
};

struct Shared {
  Stage stages[STAGES];
  float scales[BANDS][STEPS][TILE_ROWS + 2];  // the rows' times the weights'; padded for the banks
  Ring<STAGES> ring;
};

struct Tile {
  int first_row;
  int first_output;
};

// All that the loading thread does.
INLINE void load(Shared& shared, Tile tile, const RowMap& x, const WeightMap& weight, int outputs) {
  const int own_half = blockIdx.x % PAIR * (TILE_OUTPUTS / PAIR);
  const int first_output = tile.first_output + own_half < outputs ? tile.first_output + own_half : 0;
  auto load_weights = [&](int step) {
    Barrier& barrier = shared.ring.filling(step);
    barrier.arrive_expecting(sizeof(Stage));
    fetch_for_pair(weight, shared.stages[step % STAGES].weights + own_half * GROUP, first_output, step * GROUP,
                   barrier);
  };
  x.prefetch();
  ROLLED for (int step = 0; step < STAGES; ++step) load_weights(step);
  begin();
  ROLLED for (int step = 0; step < STEPS; ++step) {
    if (step >= STAGES) {
      shared.ring.await_empty(step);
      load_weights(step);
    }
    x.fetch(shared.stages[step % STAGES].rows, tile.first_row, step * GROUP, shared.ring.filling(step),
            evict_normally());
  }
}

INLINE void load_scales(Shared& shared, Tile tile, const float* x_scales, const float* weight_scales, int outputs) {
  constexpr int ROWS_AT_ONCE = MULTIPLIERS / STEPS;
  constexpr int PASSES = (TILE_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
  const int step = threadIdx.x % STEPS;
  const int first = threadIdx.x / STEPS;
  float of_weights[BANDS];
  UNROLL for (int band = 0; band < BANDS; ++band) {
    of_weights[band] = weight_scales[min(tile.first_output / GROUP + band, (outputs - 1) / GROUP) * STEPS + step];
  }
  begin();

  float of_rows[PASSES];
  UNROLL for (int i = 0; i < PASSES; ++i) {
    const int row = min(first + i * ROWS_AT_ONCE, TILE_ROWS - 1);
    of_rows[i] = x_scales[(tile.first_row + row) * STEPS + step];
  }
  UNROLL for (int i = 0; i < PASSES * BANDS; ++i) {
    const int row = first + i / BANDS * ROWS_AT_ONCE;
    const float scale = of_rows[i / BANDS] * of_weights[i % BANDS];
    if (first < ROWS_AT_ONCE && row < TILE_ROWS) shared.scales[i % BANDS][step][row] = scale;
  }
  sync_first<MULTIPLIERS>();
}

INLINE void multiply(Shared& shared, Tile tile, int warpgroup, float4 (&totals)[OCTETS]) {
  const int band = (tile.first_output % GROUP + 64 * warpgroup) / GROUP;
  const Operand<> stages = {start_of(shared.stages)};
  ROLLED for (u32 first = 0; first < STEPS; first += AT_ONCE) {
    float4 products[AT_ONCE][OCTETS];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const Operand<> stage = stages.after((first + i) % STAGES * sizeof(Stage));
      shared.ring.await_full(first + i);
      start_group(products[i], stage.after(warpgroup * 64 * GROUP), stage.after(TILE_OUTPUTS * GROUP));
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      if (i + 1 < AT_ONCE)
        await_wgmma<1>();
      else
        await_wgmma<0>();
      release_for_pair(shared.ring, first + i);
      add_scaled(totals, products[i], shared.scales[band][first + i], 1);
    }
  }
}

INLINE void store(u16* out, Tile tile, const float4 (&totals)[OCTETS], int outputs) {
  const int column = tile.first_output + threadIdx.x / 4 * 2;
  if (column >= outputs) return;
  out += i64(tile.first_row + threadIdx.x % 4 * 2) * outputs + column;
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    const float4 total = totals[octet];
    *reinterpret_cast<u32*>(out + 8 * octet * outputs) = pack_bf16(total.x, total.z);
    *reinterpret_cast<u32*>(out + (8 * octet + 1) * outputs) = pack_bf16(total.y, total.w);
  }
}

// `row_tiles` is even. A tile that would pass the last row moves back, and writes some of its neighbour's results
// again.
extern "C" __global__ void __launch_bounds__(MULTIPLIERS + 32)
    paired_linear_kernel(const float* x_scales, const __grid_constant__ RowMap x, const float* weight_scales,
                         const __grid_constant__ WeightMap weight, u16* out, i64 rows, i64 outputs, i64 row_tiles) {
  Shared& shared = shared_memory<Shared>();
  const int first_row = min(int(blockIdx.x % u32(row_tiles)) * TILE_ROWS, int(rows) - TILE_ROWS);
  const Tile tile = {first_row, int(blockIdx.x / u32(row_tiles)) * TILE_OUTPUTS};
  if (threadIdx.x == 0) shared.ring.open(1, PAIR * MULTIPLIERS / 32);
  __syncthreads();
  cluster_arrive();
  cluster_wait();

  const int warp = uniform(threadIdx.x / 32);
  if (warp == MULTIPLIERS / 32) {
    if (is_elected()) load(shared, tile, x, weight, outputs);
    __syncwarp();
    cluster_arrive();
  } else {
    load_scales(shared, tile, x_scales, weight_scales, outputs);
    float4 totals[OCTETS] = {};
    multiply(shared, tile, warp / 4, totals);
    cluster_arrive();
    store(out, tile, totals, outputs);
  }
  cluster_wait();
}
