// x @ weight.T in BF16, for the rows of a decode step.
//
// A block takes all rows and a tile of 64 outputs, and the blocks of a cluster split that tile's inputs, as in
// `cluster_linear.cu`. One warp loads, and one warpgroup multiplies. Weights set out before `begin`.
//
// Constants: TILE_ROWS; SPLITS, at least 2; STEPS, the groups of 128 inputs in a split; STAGES, at most STEPS.
#include "bf16_mma.cuh"
#include "pipeline.cuh"
#include "split_sums.cuh"

constexpr int MULTIPLIERS = 128;  // threads
constexpr int TILE_OUTPUTS = 64;
constexpr int LINE = 128;  // the bytes of a row in half a group

static_assert(STAGES >= 2 || STEPS == 1, "a stage is released only once the next has arrived");

using ByteMap = TensorMap<1>;

struct Stage {
  u8 weights[2][TILE_OUTPUTS * LINE];
  u8 rows[2][TILE_ROWS * LINE];
};

struct Shared {
  Stage stages[STAGES];
  float4 parts[SPLITS * OWN_OCTETS][MULTIPLIERS];  // by sender, then by octet
  Ring<STAGES> ring;
  Mailbox parts_arrived;
};

// A block's share of the product.
struct Tile {
  int first_output;
  int first_group;
};

// All that the loading thread does.
INLINE void load(Shared& shared, Tile tile, const ByteMap& x, const ByteMap& weight) {
  auto first_byte = [&](int step, int half) { return (2 * (tile.first_group + step) + half) * LINE; };
  auto load_weights = [&](int step) {
    Barrier& barrier = shared.ring.filling(step);
    barrier.arrive_expecting(sizeof(Stage));
    UNROLL for (int half = 0; half < 2; ++half) {
      u8* target = shared.stages[step % STAGES].weights[half];
      weight.fetch(target, tile.first_output, first_byte(step, half), barrier, evict_first());
    }
  };
  auto load_rows = [&](int step) {
    UNROLL for (int half = 0; half < 2; ++half) {
      u8* target = shared.stages[step % STAGES].rows[half];
      x.fetch(target, 0, first_byte(step, half), shared.ring.filling(step), evict_normally());
    }
  };
  x.prefetch();
  ROLLED for (int step = 0; step < STAGES; ++step) load_weights(step);
  begin();
  ROLLED for (int step = 0; step < STEPS; ++step) {
    if (step >= STAGES) {
      shared.ring.await_empty(step);
      load_weights(step);
    }
    load_rows(step);
  }
}

// A stage is released while the tensor cores work on the next.
INLINE void multiply(Shared& shared, float4 (&totals)[OCTETS]) {
  ROLLED for (int step = 0; step < STEPS; ++step) {
    const Operand<> stage = {start_of(&shared.stages[step % STAGES])};
    shared.ring.await_full(step);
    begin_wgmma();
    UNROLL for (int half = 0; half < 2; ++half) {
      const Operand<> weights = stage.after(half * sizeof(Stage::weights[0]));
      const Operand<> rows = stage.after(sizeof(Stage::weights) + half * sizeof(Stage::rows[0]));
      UNROLL for (int byte = 0; byte < LINE; byte += 32) wgmma_bf16(totals, weights.after(byte), rows.after(byte));
    }
    commit_wgmma();
    await_wgmma<1>();
    if (step > 0) shared.ring.release_as_warp(step - 1);
  }
  await_wgmma<0>();
  pin(totals);
}

INLINE void store(u16* out, Tile tile, int octet, float4 total, int rows, int outputs) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const int row = 8 * octet + threadIdx.x % 4 * 2 + i % 2;
    const int output = tile.first_output + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 * 8;
    if (row < rows && output < outputs) out[row * outputs + output] = pack_bf16(word(total, i), 0);
  }
}

extern "C" __global__ void __launch_bounds__(MULTIPLIERS + 32)
    bf16_linear_kernel(u16* out, const __grid_constant__ ByteMap x, const __grid_constant__ ByteMap weight, i64 rows,
                       i64 outputs) {
  Shared& shared = shared_memory<Shared>();
  const int split = blockIdx.x % SPLITS;
  const Tile tile = {int(blockIdx.x / SPLITS * TILE_OUTPUTS), split * STEPS};
  if (threadIdx.x == 0) {
    shared.ring.open(1, MULTIPLIERS / 32);
    shared.parts_arrived.open();
    shared.parts_arrived.expect(cdiv(OCTETS - split, SPLITS) * SPLITS * sizeof(shared.parts[0]));
  }
  __syncthreads();
  cluster_arrive();

  const u32 warp = uniform(threadIdx.x / 32);
  if (warp == MULTIPLIERS / 32) {
    if (is_elected()) load(shared, tile, x, weight);
    return;
  }

  begin();
  float4 totals[OCTETS] = {};
  multiply(shared, totals);

  exchange_parts(shared, split, totals);
  UNROLL for (int i = 0; i < OWN_OCTETS; ++i) {
    const int octet = i * SPLITS + split;
    if (octet < OCTETS) store(out, tile, octet, sum_parts(shared, i), rows, outputs);
  }
}
