// KDA for one request's rows and one head: convolution, gates, state update and gated norm, with the state in
// registers.
//
// Only the update is serial. Before it the warps prepare up to eight rows side by side, and after it each normalizes
// one.
//
// Constants: RECORD, to keep the rows' inputs instead of the new state; REPLAY, to commit the records of many layers.
#include "kda.cuh"

constexpr int ROWS = 8;

struct Layer {
  u16* records;
  u16* histories;
  float* states;
  const float *taps, *log_rate, *bias;
};

struct Shared {
  Parts parts[ROWS];
  float4 readings[ROWS][DIM / 4];
  float4 weights[5][32 * ROWS];  // a thread's own: its channels' taps, or their bias and the rate; then the gain
  float strengths[ROWS];
};

INLINE int count_live(const int* slots, int rows) {
  int live = 0;
  for (int i = threadIdx.x % 32; i < rows; i += 32) live += slots[i] >= 0;
  return __reduce_add_sync(WARP, live);
}

extern "C" __global__ void __launch_bounds__(32 * ROWS, 2)
    kda_kernel(const int* row_starts, const int* requests, const int* slots, i64 request_count, i64 all_rows,
               i64 entries, i64 heads, float floor, const Layer* directory, u16* records, u16* histories, float* states,
               const float* taps, const float* log_rate, const float* bias, const u16* mixed, i64 mixed_stride,
               const u16* forget, i64 forget_stride, const u16* strength, i64 strength_stride, const u16* gate,
               i64 gate_stride, const float4* gains, float eps, u16* out) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, quad = 4 * warp + lane % 4, part = warp % 4;
  const int head = blockIdx.x % u32(heads), job = blockIdx.x / u32(heads), request = job % u32(request_count);
  const Layer layer =
      REPLAY ? directory[job / u32(request_count)] : Layer{records, histories, states, taps, log_rate, bias};
  const int width = heads * DIM, record = 4 * width + heads, column = head * DIM + 4 * lane;
  const int channel = part * width + column;  // this lane's first, within a record
  if (REPLAY) {
    mixed = layer.records, forget = mixed + 3 * width, strength = forget + width;
    mixed_stride = forget_stride = strength_stride = record;
  }

  // The previous kernel may yet write what is read here, so it serves only to prefetch.
  if (const u32 first = __ldcg(row_starts + request); lane == 0 && first < all_rows) {
    if (const u32 entry = __ldcg(requests + first); entry < entries) {
      prefetch(layer.states + (entry * heads + head) * DIM * DIM + warp * (DIM * DIM / ROWS), 4 * DIM * DIM / ROWS);
    }
  }
  auto weights = [&](int i) -> float4& { return shared.weights[i][threadIdx.x]; };
  UNROLL for (int i = 0; i < 4; ++i) {
    const float* source = part == DECAY ? layer.bias + column : layer.taps + (channel + i) * TAPS;
    weights(i) = *reinterpret_cast<const float4*>(source);
  }
  if (part == DECAY) weights(1).x = fast_exp(layer.log_rate[head]);
  if (!REPLAY) weights(4) = gains[lane];
  begin();

  // Step 1: find the request's live rows. Its padding rows give zeros.
  const i64 first = row_starts[request];
  const int rows = row_starts[request + 1] - first;
  if (rows <= 0) return;
  const i64 entry = requests[first];
  const int live = count_live(slots + first, rows);
  auto out_of = [&](int row) -> uint2& { return *reinterpret_cast<uint2*>(out + (first + row) * width + column); };
  for (int row = live + warp; row < rows && !REPLAY; row += ROWS) out_of(row) = {};
  if (live == 0) return;

  // Step 2: load the state into registers.
  float4* stored = reinterpret_cast<float4*>(layer.states + (entry * heads + head) * DIM * DIM) + quad;
  float4 state[16];
  UNROLL for (int i = 0; i < 16; ++i) state[i] = __ldcg(stored + state_offset(i));
  u16* history = layer.histories + entry * (TAPS - 1) * 3 * width + channel;
  // Rows before the first are the history's.
  auto input = [&](int row) {
    const u16* source = part == DECAY ? forget + (first + max(row, 0)) * forget_stride + column
                        : row < 0     ? history + (TAPS - 1 + row) * 3 * width
                                      : mixed + (first + row) * mixed_stride + channel;
    return *reinterpret_cast<const uint2*>(source);
  };

  // Step 3: take up to ROWS rows at a time.
  for (int start = 0; start < live; start += ROWS) {
    const int count = min(live - start, ROWS);
    const bool finishes = !REPLAY && warp < count;
    const uint2 own_gate =
        finishes ? *reinterpret_cast<const uint2*>(gate + (first + start + warp) * gate_stride + column) : uint2{};
    // The warps compute the rows' convolutions and decays side by side, and record the inputs if asked to.
    ROLLED for (int n = warp / 4; n < count; n += ROWS / 4) {
      const i64 row = first + start + n;
      uint2 window[TAPS];
      UNROLL for (int tap = 0; tap < TAPS; ++tap) window[tap] = input(start + n + tap - (TAPS - 1));
      const u16 logit = strength[row * strength_stride + head];
      shared.parts[n][part][lane] = part == DECAY ? decay(window[TAPS - 1], weights(0), weights(1).x, floor)
                                                  : convolve(window, weights, part != VALUE);
      if (part == DECAY && lane == 0) {
        shared.strengths[n] = sigmoid(unpack_bf16(logit).x);
        if (RECORD) layer.records[row * record + 4 * width + head] = logit;
      }
      if (RECORD) *reinterpret_cast<uint2*>(layer.records + row * record + channel) = window[TAPS - 1];
    }
    __syncthreads();

    // The delta rule goes row after row. Then a warp normalizes and gates each row's reading.
    ROLLED for (int n = 0; n < count; ++n) {
      const float4 partial_reading = update(state, shared.parts[n], shared.strengths[n], quad);
      if (REPLAY) continue;
      if (const float4 reading = whole_reading(partial_reading); lane < 4) shared.readings[n][quad] = reading;
    }
    __syncthreads();
    if (finishes) out_of(start + warp) = finish(shared.readings[warp][lane], own_gate, weights(4), eps);
  }

  // Step 4: unless the rows are only being verified, store the state and the history.
  UNROLL for (int i = 0; i < 16; ++i) if (!RECORD) __stcs(stored + state_offset(i), state[i]);
  if (!RECORD && warp >= 4 && part != DECAY) {
    uint2 last[TAPS - 1];
    UNROLL for (int i = 0; i < TAPS - 1; ++i) last[i] = input(live + i - (TAPS - 1));
    UNROLL for (int i = 0; i < TAPS - 1; ++i) * reinterpret_cast<uint2*>(history + i * 3 * width) = last[i];
  }
}
