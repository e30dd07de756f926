// The routing of `fused_moe.cu`. A block scores four experts and sends the scores to all. Every block then chooses
// every row's experts for itself.
//
// Constants: those of routing.cuh; PREFETCHED.
#pragma once
#include "moe_mma.cuh"
#include "moe_slices.cuh"
#include "routing.cuh"

constexpr int WARP_LINES = 2 * WARP_GROUPS;  // of 128 bytes, in a warp's BF16 inputs
constexpr int SCORED = 4;                    // experts of a block

constexpr int ROUTER_SLOT = 2;  // the first after the shared expert's
static_assert(ROUTER_SLOT + SCORED <= SLOTS);

// If there are blocks enough, two score the same experts for alternate rows. Each then has half the inputs to load.
constexpr int TEAM = 2 * EXPERTS <= SCORED * BLOCKS ? 2 : 1;

INLINE int first_scored() { return blockIdx.x / TEAM * SCORED; }

INLINE bool scores_row(int row, int rows) {
  return first_scored() < EXPERTS && row < rows && row % TEAM == blockIdx.x % TEAM;
}

// For one thread. A row of the router's matrix is as large as a slice, so the block's rows borrow slots of the ring.
INLINE void load_router(Shared& shared, const u16* matrix, const float* bias, int rows) {
  constexpr int ROW_BYTES = sizeof(Slice::weights);
  const int count = scores_row(blockIdx.x % TEAM, rows) ? SCORED : 0;
  shared.router_arrived.arrive_expecting(count * ROW_BYTES + sizeof(shared.bias));
  ROLLED for (int i = 0; i < count; ++i) {
    const u16* row = matrix + (first_scored() + i) * HIDDEN;
    stream(shared.slots[ROUTER_SLOT + i].weights, row, ROW_BYTES, shared.router_arrived);
  }
  stream(shared.bias, bias, sizeof(shared.bias), shared.router_arrived);
}

// Over this warp's inputs. Lane 4 g + t takes batch row g and the block's expert t.
INLINE void compute_logits(Shared& shared, const u16* x, int rows) {
  const uint4* inputs = reinterpret_cast<const uint4*>(x + batch_row() * HIDDEN) + 8 * warp() * WARP_LINES;
  uint4 halves[WARP_LINES][2] = {};
  if (scores_row(batch_row(), rows)) {
    UNROLL for (int i = 0; i < 2 * WARP_LINES; ++i) halves[i / 2][i % 2] = inputs[4 * i + lane() % 4];
  }

  const u8* weights = shared.slots[ROUTER_SLOT + weight_row()].weights + 128 * warp() * WARP_LINES;
  shared.router_arrived.await(0);
  float4 sums[2] = {};
  UNROLL for (int i = 0; i < WARP_LINES; ++i) {
    const auto& [left, right] = halves[i];
    const uint4 chunk = load_chunk(weights + 128 * i);
    mma_bf16(sums[0], {left.x, right.x, left.y, right.y}, {chunk.x, chunk.y});
    mma_bf16(sums[1], {left.z, right.z, left.w, right.w}, {chunk.z, chunk.w});
  }
  shared.logits[warp()][batch_row()][lane() % 4] = matching_halves(sums[0]) + matching_halves(sums[1]);
  fence_async();  // the ring will overwrite the router's rows
}

// For one warp.
INLINE void send_scores(const Shared& shared, Messages& messages, int rows) {
  if (!scores_row(batch_row(), rows)) return;
  float logit = 0;
  UNROLL for (int from = 0; from < WARPS; ++from) logit += shared.logits[from][batch_row()][lane() % 4];
  send(&messages.scores[batch_row()][first_scored() + lane() % 4], __float_as_uint(sigmoid(logit)));
}

// For one warp. The first row's first PREFETCHED experts keep the memory busy until the rest are listed.
INLINE void route_row(Shared& shared, const Messages& messages, const Stacks& stacks, int row, float route_scale) {
  float scores[LANE_EXPERTS];
  poll([&] {
    bool arrived = true;
    UNROLL for (int j = 0; j < LANE_EXPERTS; ++j) {
      const u32 word = read(&messages.scores[row][32 * j + lane()]);
      arrived &= has_arrived(word);
      scores[j] = __uint_as_float(value_of(word));
    }
    return arrived;
  });
  const Choice choice = choose_experts(scores, shared.bias, [&](int i, int expert) {
    if (row == 0 && i < PREFETCHED && is_elected()) {
      prefetch_slice(stacks.gate_up_slice(expert, 0));
      prefetch_slice(stacks.gate_up_slice(expert, 1));
    }
  });
  if (lane() < CHOICES) {
    const int pair = row * CHOICES + lane();
    const bool is_routed = lane() < TOP_K;
    shared.choosers[is_routed ? choice.expert : SHARED_EXPERT].pairs[row] = pair;
    shared.pair_weights[pair] = is_routed ? choice.weight * route_scale : 1;
  }
}

// For one warp. An expert that several rows chose is listed once.
INLINE void list_experts(Shared& shared) {
  ExpertList& list = shared.list;
  Choosers choosers[LANE_EXPERTS];
  UNROLL for (int j = 0; j < LANE_EXPERTS; ++j) choosers[j] = shared.choosers[32 * j + lane()];
  int count = 1;
  UNROLL for (int j = 0; j < LANE_EXPERTS; ++j) {
    const bool is_chosen = choosers[j].all != Choosers::NONE;
    const u32 lanes = __ballot_sync(WARP, is_chosen);
    const int place = count + __popc(lanes & ((1u << lane()) - 1));
    if (is_chosen) {
      list.experts[place] = 32 * j + lane();
      list.choosers[place] = choosers[j];
    }
    count += __popc(lanes);
  }
  if (lane() == 0) {
    list.experts[0] = SHARED_EXPERT;
    list.choosers[0] = shared.choosers[SHARED_EXPERT];
    list.count = count;
  }
}
