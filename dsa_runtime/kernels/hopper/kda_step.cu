// KDA for one head of a request's only row, as in plain decoding.
//
// Many heads are bound by the bytes of their states. A few are a chain of latencies, so each is spread by columns over
// a cluster, whose first block gathers the readings for the norm.
//
// Constants: SPLITS, the blocks of a cluster.
#include "cluster.cuh"
#include "kda.cuh"

constexpr int UPDATERS = 8 / SPLITS, WARPS = UPDATERS < 4 ? 4 : UPDATERS, STATE = DIM * DIM / 4;

struct Shared {
  Parts parts;
  float4 readings[DIM / 4];
  Mailbox mailbox;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 16 / WARPS)
    kda_step_kernel(const int* requests, const int* slots, i64 entries, i64 heads, float floor, u16* histories,
                    float4* states, const float4* taps, const float* log_rate, const float4* bias, const u16* mixed,
                    i64 mixed_stride, const u16* forget, i64 forget_stride, const u16* strength, i64 strength_stride,
                    const u16* gate, i64 gate_stride, const float4* gains, float eps, u16* out) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = blockIdx.x % SPLITS, job = blockIdx.x / SPLITS;
  const int head = job % u32(heads), quad = 4 * (rank * UPDATERS + warp) + lane % 4;
  const i64 row = job / u32(heads);
  const int width = heads * DIM, column = head * DIM + 4 * lane, channel = warp * width + column;
  auto state_of = [&](i64 entry) { return states + (entry * heads + head) * STATE; };
  auto history_of = [&](i64 entry, int i) { return histories + (entry * (TAPS - 1) + i) * 3 * width + channel; };
  auto four = [](const u16* source) { return *reinterpret_cast<const uint2*>(source); };

  if (SPLITS > 1) {
    if (threadIdx.x == 0) shared.mailbox.open();
    cluster_arrive();
  }
  // The previous kernel may yet write the entry, so this is a guess. Blocks that start late gain from the prefetch too:
  // memory serves one bulk request 10% faster than the warps' loads.
  u32 guess = __ldcg(requests + row);
  if (guess >= entries) guess = 0;
  if (threadIdx.x == 0) prefetch(state_of(guess) + rank * STATE / SPLITS, 16 * STATE / SPLITS);
  if (warp < DECAY && lane < TAPS - 1 && rank == 0) prefetch(history_of(guess, lane) - 4 * lane, 2 * DIM);
  float4 weights[4] = {};  // the taps of a lane's channels; or their bias, the rate and their gain
  UNROLL for (int i = 0; i < 4; ++i) if (warp < DECAY) weights[i] = taps[channel + i];
  if (warp == DECAY) weights[0] = bias[column / 4], weights[1].x = log_rate[head], weights[2] = gains[lane];
  if (SPLITS > 1) cluster_wait();
  begin();

  // Step 1: load the row's inputs, and its request's history and state.
  const int entry = __ldcg(requests + row), slot = __ldcg(slots + row);
  uint2 window[TAPS];
  if (warp < DECAY) window[TAPS - 1] = four(mixed + row * mixed_stride + channel);
  if (warp == DECAY) window[TAPS - 1] = four(forget + row * forget_stride + column);
  const uint2 own_gate = warp == DECAY ? four(gate + row * gate_stride + column) : uint2{};
  const u16 logit = strength[row * strength_stride + head];
  float4 state[16];
  auto fetch = [&](i64 entry) {
    UNROLL for (int i = 0; i < TAPS - 1; ++i) if (warp < DECAY) window[i] = four(history_of(entry, i));
    UNROLL for (int i = 0; i < 16; ++i) if (warp < UPDATERS) state[i] =
        __ldcg(state_of(entry) + quad + state_offset(i));
  };
  if (SPLITS > 1) fetch(guess);  // which saves a trip to L2
  uint2& result = *reinterpret_cast<uint2*>(out + row * width + column);
  if (slot < 0) {
    if (warp == DECAY && rank == 0) result = {};
    return;
  }
  if (SPLITS == 1 || entry != guess) fetch(entry);

  // Step 2: a warp each computes the query, the key, the value and the decay.
  if (SPLITS > 1 && rank == 0 && threadIdx.x == 0) shared.mailbox.expect(sizeof shared.readings);
  if (warp < DECAY) shared.parts[warp][lane] = convolve(window, [&](int i) { return weights[i]; }, warp != VALUE);
  if (warp == DECAY) shared.parts[DECAY][lane] = decay(window[TAPS - 1], weights[0], fast_exp(weights[1].x), floor);
  auto keep_history = [&] {
    UNROLL for (int i = 0; i < TAPS - 1; ++i) {
      if (warp < DECAY) *reinterpret_cast<uint2*>(history_of(entry, i)) = window[i + 1];
    }
  };
  if (SPLITS == 1) keep_history();
  __syncthreads();

  // Step 3: the delta rule on this block's columns. The readings go to the cluster's first block.
  if (warp < UPDATERS) {
    const float4 reading = whole_reading(update(state, shared.parts, sigmoid(unpack_bf16(logit).x), quad));
    if (lane < 4 && SPLITS > 1) shared.mailbox.send(0, shared.readings[quad], reading);
    if (lane < 4 && SPLITS == 1) shared.readings[quad] = reading;
    UNROLL for (int i = 0; i < 16; ++i) __stcg(state_of(entry) + quad + state_offset(i), state[i]);
  }
  // Step 4: that block normalizes and gates them.
  if (rank > 0) return;
  if (SPLITS == 1) __syncthreads();
  if (SPLITS > 1) shared.mailbox.await_cluster();
  if (warp == DECAY) result = finish(shared.readings[lane], own_gate, weights[2], eps);
  if (SPLITS > 1) keep_history();  // only now have all blocks read it
}
