// x @ weight.T in FP8 with block scales, as BF16, for tens to hundreds of rows.
//
// Such a product has too few tiles to fill the card, so the blocks of a cluster split a tile's inputs. Each block then
// sums some of the tile's rows over all the splits, in a fixed order. One warp loads, and each warpgroup multiplies 64
// outputs. Weights depend on no earlier kernel, and so set out before `begin`.
//
// Constants: TILE_ROWS; WARPGROUPS, 1 or 2; SPLITS; STEPS, the groups of 128 inputs in a split; STAGES, at most STEPS.
#include "pipeline.cuh"
#include "scaled_mma.cuh"
#include "split_sums.cuh"

constexpr int MULTIPLIERS = 128 * WARPGROUPS;  // threads
constexpr int TILE_OUTPUTS = 64 * WARPGROUPS;
constexpr int GROUPS = SPLITS * STEPS;

using RowMap = TensorMap<1>;
using WeightMap = TensorMap<2>;  // a thread gets two adjacent outputs

struct Stage {
  u8 weights[TILE_OUTPUTS * GROUP];
  u8 rows[TILE_ROWS * GROUP];
};

struct Shared {
  Stage stages[STAGES];
  float4 parts[SPLITS > 1 ? SPLITS * OWN_OCTETS : 1][MULTIPLIERS];  // by sender, then by octet
  float scales[STEPS][TILE_ROWS + 2];  // the rows' times the weights'; padded for the banks
  Ring<STAGES> ring;
  Mailbox parts_arrived;
};

// A block's share of the product.
struct Tile {
  int first_row;
  int first_output;
  int first_group;
};

// All that the loading thread does.
INLINE void load(Shared& shared, Tile tile, const RowMap& x, const WeightMap& weight) {
  auto load_weights = [&](int step) {
    Barrier& barrier = shared.ring.filling(step);
    barrier.arrive_expecting(sizeof(Stage));
    const int column = (tile.first_group + step) * GROUP;
    weight.fetch(shared.stages[step % STAGES].weights, tile.first_output, column, barrier, evict_normally());
  };
  x.prefetch();
  for (int step = 0; step < STAGES; ++step) load_weights(step);
  begin();
  for (int step = 0; step < STEPS; ++step) {
    if (step >= STAGES) {
      shared.ring.await_empty(step);
      load_weights(step);
    }
    const int column = (tile.first_group + step) * GROUP;
    x.fetch(shared.stages[step % STAGES].rows, tile.first_row, column, shared.ring.filling(step), evict_normally());
  }
}

INLINE void load_scales(Shared& shared, Tile tile, const float* x_scales, const float* weight_scales, int rows) {
  constexpr int ROWS_AT_ONCE = MULTIPLIERS / STEPS;
  constexpr int PASSES = (TILE_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
  const int step = threadIdx.x % STEPS;
  const int first = threadIdx.x / STEPS;
  const float weight_scale = weight_scales[tile.first_output / GROUP * GROUPS + tile.first_group + step];
  begin();

  float scales[PASSES];
  UNROLL for (int i = 0; i < PASSES; ++i) {
    const int row = min(tile.first_row + first + i * ROWS_AT_ONCE, rows - 1);
    scales[i] = x_scales[row * GROUPS + tile.first_group + step];
  }
  UNROLL for (int i = 0; i < PASSES; ++i) {
    const int row = first + i * ROWS_AT_ONCE;
    if (first < ROWS_AT_ONCE && row < TILE_ROWS) shared.scales[step][row] = scales[i] * weight_scale;
  }
  sync_first<MULTIPLIERS>();
}

INLINE void store(u16* out, Tile tile, int octet, float4 total, int rows, int outputs) {
  const int row = tile.first_row + 8 * octet + threadIdx.x % 4 * 2;
  const int column = tile.first_output + threadIdx.x / 4 * 2;
  if (column >= outputs) return;
  out += i64(row) * outputs + column;
  if (row < rows) *reinterpret_cast<u32*>(out) = pack_bf16(total.x, total.z);
  if (row + 1 < rows) *reinterpret_cast<u32*>(out + outputs) = pack_bf16(total.y, total.w);
}

extern "C" __global__ void __launch_bounds__(MULTIPLIERS + 32)
    cluster_linear_kernel(const float* x_scales, const __grid_constant__ RowMap x, const float* weight_scales,
                          const __grid_constant__ WeightMap weight, u16* out, i64 rows, i64 outputs) {
  Shared& shared = shared_memory<Shared>();
  const int split = blockIdx.x % SPLITS;
  const int number = blockIdx.x / SPLITS;
  const int row_tiles = cdiv(rows, TILE_ROWS);
  const Tile tile = {number % row_tiles * TILE_ROWS, number / row_tiles * TILE_OUTPUTS, split * STEPS};
  if (threadIdx.x == 0) {
    shared.ring.open(1, MULTIPLIERS / 32);
    shared.parts_arrived.open();
    shared.parts_arrived.expect(cdiv(OCTETS - split, SPLITS) * SPLITS * sizeof(shared.parts[0]));
  }
  __syncthreads();
  if constexpr (SPLITS > 1) cluster_arrive();

  const u32 warp = uniform(threadIdx.x / 32);
  if (warp == MULTIPLIERS / 32) {
    if (is_elected()) load(shared, tile, x, weight);
    return;
  }

  load_scales(shared, tile, x_scales, weight_scales, rows);
  float4 totals[OCTETS] = {};
  ROLLED for (int step = 0; step < STEPS; ++step) {
    const Operand<> stage = {start_of(&shared.stages[step % STAGES])};
    shared.ring.await_full(step);
    float4 product[OCTETS];
    start_group(product, stage.after(warp / 4 * 64 * GROUP), stage.after(TILE_OUTPUTS * GROUP));
    await_wgmma<0>();
    add_scaled(totals, product, shared.scales[step], 1);
    shared.ring.release_as_warp(step);
  }

  if constexpr (SPLITS == 1) {
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) store(out, tile, octet, totals[octet], rows, outputs);
  } else {
    exchange_parts(shared, split, totals);
    UNROLL for (int i = 0; i < OWN_OCTETS; ++i) {
      const int octet = i * SPLITS + split;
      if (octet < OCTETS) store(out, tile, octet, sum_parts(shared, i), rows, outputs);
    }
  }
}
