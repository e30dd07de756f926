// The first GEMM of `fused_moe.cu`. All warps work on one expert at a time, each on its own groups of the inputs.
#pragma once
#include "moe_mma.cuh"
#include "moe_slices.cuh"
#include "swiglu.cuh"

// A lane's part of its row's FP8 inputs, in this warp's groups.
struct RowInputs {
  uint4 halves[WARP_GROUPS][2] = {};
  float4 scales = {};

  INLINE void load(const u8* x, const float* x_scales, int rows) {
    if (batch_row() >= rows) return;
    const uint4* chunks = reinterpret_cast<const uint4*>(x + batch_row() * HIDDEN + warp() * WARP_GROUPS * GROUP);
    UNROLL for (int i = 0; i < 2 * WARP_GROUPS; ++i) halves[i / 2][i % 2] = chunks[4 * i + lane() % 4];
    scales = reinterpret_cast<const float4*>(x_scales + batch_row() * HIDDEN_GROUPS)[warp()];
  }

  INLINE uint4 widened(int group, int i) const {
    const uint2 left = widen(word(halves[group][0], i));
    const uint2 right = widen(word(halves[group][1], i));
    return {left.x, right.x, left.y, right.y};
  }
};

// The two gates are weight rows 0 and 1. The two values, which are in the ring's next slot, are rows 2 and 3.
// Every batch row is multiplied, and those that chose the expert keep the product.
INLINE void multiply_gate_ups(Shared& shared, const RowInputs& x) {
  uint4 inputs[WARP_GROUPS][4];
  UNROLL for (int i = 0; i < 4 * WARP_GROUPS; ++i) inputs[i / 4][i % 4] = x.widened(i / 4, i % 4);

  const int count = shared.list.count;
  ROLLED for (int place = 0; place < count; ++place) {
    const u32 turn = 2 * place;
    const int pair = shared.list.choosers[place].pairs[batch_row()];
    const Slice* slices = &shared.slots[turn % SLOTS];
    const u8* weights = slices[weight_row() / 2].weights + weight_row() % 2 * HIDDEN + warp() * WARP_GROUPS * GROUP;
    shared.ring.await_full(turn);
    shared.ring.await_full(turn + 1);

    const float4 weight_scales = reinterpret_cast<const float4*>(slices[lane() % 4 / 2].scales)[warp()];
    float total = 0;
    UNROLL for (int group = 0; group < WARP_GROUPS; ++group) {
      const float product = group_product(load_chunk(weights + group * GROUP), inputs[group]);
      total += product * (word(x.scales, group) * word(weight_scales, group));
    }
    if (pair != NO_PAIR) reinterpret_cast<float*>(&shared.gate_ups[warp()][pair])[lane() % 4] = total;
    fence_async();
    shared.multiplied[place].arrive_as_warp();
    shared.ring.release_as_warp(turn);
    shared.ring.release_as_warp(turn + 1);
  }
}

// For one warp, in which a lane takes a row. It sends each expert's activations as soon as they are complete.
INLINE void send_activations(Shared& shared, Messages& messages, float limit) {
  const int count = shared.list.count;
  ROLLED for (int place = 0; place < count; ++place) {
    const int pair = lane() < ROWS ? shared.list.choosers[place].pairs[lane()] : NO_PAIR;
    __syncwarp();  // idle lanes must not start to wait while others have yet to send
    shared.multiplied[place].await(0);
    if (pair == NO_PAIR) continue;
    float4 total = {};
    UNROLL for (int from = 0; from < WARPS; ++from) {
      const float4 part = shared.gate_ups[from][pair];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    send(&messages.activations[pair][blockIdx.x], swiglu({total.x, total.y}, {total.z, total.w}, limit));
  }
}
