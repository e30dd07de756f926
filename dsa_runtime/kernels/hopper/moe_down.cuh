// The second GEMM of `fused_moe.cu`, and the weighted sum. A warp takes all the experts that come through one slot.
//
// Constants: PATIENT, the last experts whose activations a warp does not ask for before it has their weights.
#pragma once
#include "moe_mma.cuh"
#include "moe_slices.cuh"
#include "piece.cuh"

constexpr int QUADS_AT_ONCE = OUTPUTS / 8;  // of four outputs each: half of them, or registers would spill

// A lane has eight of the pair's activations. They are rounded to FP8, widened again, and laid out for the mma: by
// group, by word of a chunk, and by chunk of a half.
INLINE void quantize_activations(Shared& shared, int pair, uint4 activations) {
  const int group = lane() / 16;
  const int half = lane() / 8 % 2;
  const int chunk = lane() % 8 / 2;
  const Piece piece = Piece::from_bf16(activations);
  const float scale = piece.fp8_scale(false);
  const uint2 bytes = piece.to_fp8(scale);
  __syncwarp();  // all lanes have read what is overwritten here
  UNROLL for (int i = 0; i < 2; ++i) {
    const int word_of_chunk = lane() % 2 * 2 + i;
    const uint2 wide = widen(i == 0 ? bytes.x : bytes.y);
    u32* words = reinterpret_cast<u32*>(&shared.activations[pair][16 * group + 4 * word_of_chunk + chunk]);
    words[half] = wide.x;
    words[2 + half] = wide.y;
  }
  float* scales = reinterpret_cast<float*>(&shared.activation_scales[pair]);
  if (lane() % 16 == 0) scales[group] = scale * shared.pair_weights[pair];
}

// A whole warp calls `visit(pair)` for each row that chose an expert.
template <class Visit>
INLINE void for_each_pair(const Choosers& choosers, Visit visit) {
  const int own_pair = lane() < ROWS ? choosers.pairs[lane()] : NO_PAIR;
  ROLLED for (u32 rows = __ballot_sync(WARP, own_pair != NO_PAIR); rows; rows &= rows - 1) {
    visit(__shfl_sync(WARP, own_pair, __ffs(rows) - 1));
  }
}

// They have usually been sent long ago. So the warp first copies all of the expert's pairs at once, and then polls only
// for those that were incomplete.
INLINE void receive_activations(Shared& shared, const Messages& messages, const Choosers& choosers) {
  auto source = [&](int pair) { return &messages.activations[pair][4 * lane()]; };
  for_each_pair(choosers, [&](int pair) { copy_async(&shared.activations[pair][lane()], source(pair), true); });
  commit_copies();
  await_copies<0>();
  for_each_pair(choosers, [&](int pair) {
    uint4 words = shared.activations[pair][lane()];
    if (!__all_sync(WARP, has_arrived(words))) {
      poll([&] {
        words = read_four(source(pair));
        return has_arrived(words);
      });
    }
    quantize_activations(shared, pair, value_of(words));
  });
  __syncwarp();
}

// Adds one expert to its slot's totals. `pair` is the one by which the lane's row chose it, if any.
INLINE void add_expert(Shared& shared, int pair, u32 turn) {
  uint4 inputs[2][4] = {};
  float2 scales = {};
  if (pair != NO_PAIR) {
    UNROLL for (int i = 0; i < 8; ++i) inputs[i / 4][i % 4] = shared.activations[pair][4 * i + lane() % 4];
    scales = shared.activation_scales[pair];
  }

  const Slice& slice = shared.slots[turn % SLOTS];
  const float2* expert_scales = reinterpret_cast<const float2*>(slice.scales);
  float* totals = shared.totals[turn % SLOTS][batch_row()] + lane() % 4;
  shared.ring.await_full(turn);
  ROLLED for (int first = 0; first < OUTPUTS; first += 4 * QUADS_AT_ONCE) {
    float sums[QUADS_AT_ONCE];
    UNROLL for (int quad = 0; quad < QUADS_AT_ONCE; ++quad) {
      const u32 output = first + 4 * quad;
      const u8* weights = slice.weights + (output + weight_row()) * WIDTH;
      const float2 weight_scales = expert_scales[(blockIdx.x * OUTPUTS + output) / GROUP];
      sums[quad] = totals[output];
      sums[quad] += group_product(load_chunk(weights), inputs[0]) * (scales.x * weight_scales.x);
      sums[quad] += group_product(load_chunk(weights + GROUP), inputs[1]) * (scales.y * weight_scales.y);
    }
    UNROLL for (int quad = 0; quad < QUADS_AT_ONCE; ++quad) totals[first + 4 * quad] = sums[quad];
  }
  fence_async();
  __syncwarp();
  if (lane() < WARPS) shared.ring.emptied[turn % SLOTS].arrive();  // the ring counts on every warp
}

// For the warp whose number is `slot`.
INLINE void zero_totals(Shared& shared, int slot) {
  UNROLL for (int output = 0; output < OUTPUTS; output += 4) shared.totals[slot][batch_row()][output + lane() % 4] = 0;
}

// For the warp whose number is `slot`.
INLINE void multiply_downs(Shared& shared, const Messages& messages, int slot) {
  const int count = shared.list.count;
  const u32 first_turn = 2 * count;
  ROLLED for (int place = (slot + SLOTS - first_turn % SLOTS) % SLOTS; place < count; place += SLOTS) {
    const Choosers& choosers = shared.list.choosers[place];
    // With few experts, the last ones' activations are still being sent. To read them now would slow that.
    if (place < SLOTS && place >= count - PATIENT) shared.ring.await_full(first_turn + place);
    receive_activations(shared, messages, choosers);
    add_expert(shared, choosers.pairs[batch_row()], first_turn + place);
  }
}

// A thread takes one output of one row.
INLINE void store_outputs(const Shared& shared, u16* out, int rows) {
  static_assert(ROWS * OUTPUTS == MULTIPLIERS);
  const int row = threadIdx.x / OUTPUTS;
  const int column = threadIdx.x % OUTPUTS;
  if (row >= rows) return;
  float total = 0;
  UNROLL for (int slot = 0; slot < SLOTS; ++slot) total += shared.totals[slot][row][column];
  out[row * HIDDEN + blockIdx.x * OUTPUTS + column] = pack_bf16(total, 0);
}
