// The shared memory of `fused_moe.cu`, and the thread that streams the experts' weights into it.
//
// Every block takes the same three slices of each expert: two gates, the two values that go with them, and its share
// of the outputs. Each slice is contiguous, and all have the same size.
//
// Constants: HIDDEN; SLOTS, the slices in the ring, an even number; IN_FLIGHT, the most that are on their way.
#pragma once
#include "moe_exchange.cuh"
#include "pipeline.cuh"

constexpr int GROUP = 128;
constexpr int WIDTH = 2 * BLOCKS;  // of an expert
constexpr int HIDDEN_GROUPS = HIDDEN / GROUP;
constexpr int WARP_GROUPS = 4;                      // of the inputs, that one warp multiplies
constexpr int WARPS = HIDDEN_GROUPS / WARP_GROUPS;  // that multiply
constexpr int MULTIPLIERS = 32 * WARPS;             // threads
constexpr int OUTPUTS = HIDDEN / BLOCKS;            // of a block
constexpr int MOST_LISTED = 1 + ROWS * TOP_K;
constexpr int SHARED_EXPERT = EXPERTS;
constexpr u8 NO_PAIR = 0xFF;
static_assert(IN_FLIGHT <= SLOTS && SLOTS <= WARPS);

struct alignas(128) Slice {
  u8 weights[2 * HIDDEN];
  float scales[2 * HIDDEN_GROUPS];  // for the outputs, the whole expert's. Gates and values use the first half
};

// The pair by which each row chose an expert.
union Choosers {
  u8 pairs[ROWS];
  u64 all;

  static constexpr u64 NONE = ~0ull;
};

// The shared expert, and then the routed experts that any row chose, in ascending order.
struct ExpertList {
  Choosers choosers[MOST_LISTED];
  int experts[MOST_LISTED];
  int count;
};

struct Shared {
  Slice slots[SLOTS];
  float logits[WARPS][ROWS][4];            // summed over a warp's inputs
  float4 gate_ups[WARPS][PAIRS];           // likewise: two gates and two values
  uint4 activations[PAIRS][32];            // as they arrive, and then in float16, as the mma takes them
  float2 activation_scales[PAIRS];         // of the two groups, times the pair's weight
  float totals[SLOTS][ROWS][OUTPUTS + 4];  // of the experts whose outputs came through a slot; padded for the banks
  float pair_weights[PAIRS];
  alignas(16) float bias[EXPERTS];
  Choosers choosers[EXPERTS + 1];
  ExpertList list;
  Ring<SLOTS> ring;
  Barrier router_arrived;
  Barrier multiplied[MOST_LISTED];  // a listed expert's `gate_ups` are complete
};

// The layer's stacks, with the shared expert last.
struct Stacks {
  const u8* gate_up;
  const float* gate_up_scales;
  const u8* down;
  const float* down_scales;

  // The first row of this block's gates, or with `half` 1 of its values.
  INLINE static i64 gate_up_row(int expert, int half) { return (2 * expert + half) * WIDTH + 2 * blockIdx.x; }

  INLINE const u8* gate_up_slice(int expert, int half) const { return gate_up + gate_up_row(expert, half) * HIDDEN; }
  INLINE const u8* down_slice(int expert) const { return down + (i64(expert) * HIDDEN + blockIdx.x * OUTPUTS) * WIDTH; }
};

// A layer's weights are read once, so these two make them the first to leave L2.
INLINE void stream(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier)), "l"(evict_first())
      : "memory");
}

INLINE void prefetch_slice(const u8* weights) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(weights), "r"(2 * HIDDEN),
               "l"(evict_first()));
}

// For one thread. The ring carries the gates and values of all listed experts, and then their outputs.
struct Loader {
  Shared& shared;
  Stacks stacks;

  // More slices in flight would be no faster, and the blocks' messages would queue behind them.
  INLINE void load(u32 turn, const u8* weights, const float* scales, int scale_count) {
    if (turn >= IN_FLIGHT) shared.ring.await_full(turn - IN_FLIGHT);
    shared.ring.await_empty(turn);
    Slice& slice = shared.slots[turn % SLOTS];
    Barrier& barrier = shared.ring.filling(turn);
    barrier.arrive_expecting(sizeof(slice.weights) + scale_count * sizeof(float));
    stream(slice.scales, scales, scale_count * sizeof(float), barrier);
    stream(slice.weights, weights, sizeof(slice.weights), barrier);
  }

  // `place` is the expert's in the list.
  INLINE void load_gate_up(int expert, int place) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float* scales = stacks.gate_up_scales + Stacks::gate_up_row(expert, half) / GROUP * HIDDEN_GROUPS;
      load(2 * place + half, stacks.gate_up_slice(expert, half), scales, HIDDEN_GROUPS);
    }
  }

  // It needs no routing. Its outputs' turn in the ring comes much later, so those wait in L2.
  INLINE void load_shared_expert() {
    load_gate_up(SHARED_EXPERT, 0);
    prefetch(stacks.down_slice(SHARED_EXPERT), 2 * HIDDEN);
  }

  INLINE void load_the_rest() {
    const ExpertList& list = shared.list;
    const int count = list.count;
    ROLLED for (int place = 1; place < count; ++place) load_gate_up(list.experts[place], place);
    ROLLED for (int place = 0; place < count; ++place) {
      const int expert = list.experts[place];
      const float* scales = stacks.down_scales + expert * 2 * HIDDEN_GROUPS;
      load(2 * count + place, stacks.down_slice(expert), scales, 2 * HIDDEN_GROUPS);
    }
  }
};
