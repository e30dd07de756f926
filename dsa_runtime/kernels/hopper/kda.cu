// KDA for one request and head: convolution, gates, state update and gated norm, with the state in registers.
//
// Only the update is serial, and it needs no barrier: a warp has 16 of the state's columns, and a lane 4 of those for
// 16 keys. Before it the warps prepare up to eight rows side by side, and after it each normalizes one.
//
// A replay must leave the state of plain decoding to the bit, so no product here is left for the compiler to contract.
//
// Constants: RECORD, to keep the rows' inputs instead of the new state; REPLAY, to commit the records of many layers;
// SINGLE, if no request has more than one row.
#include "common.cuh"

constexpr int DIM = 128, TAPS = 4, ROWS = 8;
enum Part { QUERY, KEY, VALUE, DECAY };

struct Layer {
  u16* records;
  u16* histories;
  float* states;
  const float *taps, *log_rate, *bias;
};

struct Shared {
  float4 parts[4][ROWS][DIM / 4];
  float4 readings[ROWS][DIM / 4];
  float4 weights[5][32 * ROWS];  // a thread's own: its channels' taps, or their bias and the rate; then the gain
  float strengths[ROWS];
};

INLINE float4 to_floats(uint2 pairs) {
  const float2 a = unpack_bf16(pairs.x), b = unpack_bf16(pairs.y);
  return {a.x, a.y, b.x, b.y};
}

INLINE float dot(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, __fmul_rn(a.x, b.x)))); }

INLINE float4 times(float4 v, float x) {
  return {__fmul_rn(v.x, x), __fmul_rn(v.y, x), __fmul_rn(v.z, x), __fmul_rn(v.w, x)};
}

INLINE float4 plus_times(float4 total, float4 v, float x) {
  return {fmaf(v.x, x, total.x), fmaf(v.y, x, total.y), fmaf(v.z, x, total.z), fmaf(v.w, x, total.w)};
}

template <class Function>
INLINE float4 each(Function f) {
  return {f(0), f(1), f(2), f(3)};
}

INLINE float4 sum_over_keys(float4 v) {
  UNROLL for (int lanes : {4, 8, 16}) v =
      each([&](int i) { return word(v, i) + __shfl_xor_sync(WARP, word(v, i), lanes); });
  return v;
}

INLINE int count_live(const int* slots, int rows) {
  int live = 0;
  for (int i = threadIdx.x % 32; i < rows; i += 32) live += slots[i] >= 0;
  return __reduce_add_sync(WARP, live);
}

// A warp puts a row's reading of the state under the norm and the gate.
INLINE uint2 finish(float4 reading, uint2 gate, float4 gain, float eps) {
  const float norm = rsqrtf(sum_lanes<32>(dot(reading, reading)) * (1.0f / DIM) + eps);
  const float4 y =
      each([&](int i) { return word(reading, i) * norm * word(gain, i) * sigmoid(word(to_floats(gate), i)); });
  return {pack_bf16(y.x, y.y), pack_bf16(y.z, y.w)};
}

extern "C" __global__ void __launch_bounds__(32 * ROWS, 2)
    kda_kernel(const int* row_starts, const int* requests, const int* slots, i64 request_count, i64 all_rows,
               i64 entries, i64 heads, float floor, const Layer* directory, u16* records, u16* histories, float* states,
               const float* taps, const float* log_rate, const float* bias, const u16* mixed, i64 mixed_stride,
               const u16* forget, i64 forget_stride, const u16* strength, i64 strength_stride, const u16* gate,
               i64 gate_stride, const float4* gains, float eps, u16* out) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, part = warp % 4;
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

  const i64 first = row_starts[request];
  const int rows = row_starts[request + 1] - first;
  if (rows <= 0) return;
  const i64 entry = requests[first];
  const int live = SINGLE ? slots[first] >= 0 : count_live(slots + first, rows);
  auto out_of = [&](int row) -> uint2& { return *reinterpret_cast<uint2*>(out + (first + row) * width + column); };
  for (int row = live + warp; row < rows && !REPLAY; row += ROWS) out_of(row) = {};
  if (live == 0) return;

  float4* stored = reinterpret_cast<float4*>(layer.states + (entry * heads + head) * DIM * DIM) + 4 * warp + lane % 4;
  auto key_of = [&](int i) { return i / 4 * 32 + 4 * g + i % 4; };
  float4 state[16];
  UNROLL for (int i = 0; i < 16; ++i) state[i] = __ldcg(stored + key_of(i) * (DIM / 4));
  u16* history = layer.histories + entry * (TAPS - 1) * 3 * width + channel;
  // Rows before the first are the history's.
  auto input = [&](int row) {
    const u16* source = part == DECAY ? forget + (first + max(row, 0)) * forget_stride + column
                        : row < 0     ? history + (TAPS - 1 + row) * 3 * width
                                      : mixed + (first + row) * mixed_stride + channel;
    return *reinterpret_cast<const uint2*>(source);
  };

  for (int start = 0; start < live; start += ROWS) {
    const int count = min(live - start, ROWS);
    const bool finishes = !REPLAY && warp < count;
    const uint2 own_gate =
        finishes ? *reinterpret_cast<const uint2*>(gate + (first + start + warp) * gate_stride + column) : uint2{};
    ROLLED for (int n = warp / 4; n < count; n += ROWS / 4) {
      const i64 row = first + start + n;
      uint2 window[TAPS];
      UNROLL for (int tap = 0; tap < TAPS; ++tap) window[tap] = input(start + n + tap - (TAPS - 1));
      const u16 logit = strength[row * strength_stride + head];
      float4 x;
      if (part == DECAY) {
        x = each([&](int i) {
          const float opening =
              sigmoid(__fmul_rn(weights(1).x, word(to_floats(window[TAPS - 1]), i) + word(weights(0), i)));
          return fast_exp(__fmul_rn(floor, opening));
        });
        if (lane == 0) shared.strengths[n] = sigmoid(unpack_bf16(logit).x);
        if (RECORD && lane == 0) layer.records[row * record + 4 * width + head] = logit;
      } else {
        x = each([&](int i) {
          const float sum = dot(each([&](int tap) { return word(to_floats(window[tap]), i); }), weights(i));
          return __fmul_rn(sum, sigmoid(sum));
        });
        if (part != VALUE) x = times(x, rsqrtf(sum_lanes<32>(dot(x, x)) + 1e-6f));
      }
      shared.parts[part][n][lane] = x;
      if (RECORD) *reinterpret_cast<uint2*>(layer.records + row * record + channel) = window[TAPS - 1];
    }
    __syncthreads();

    ROLLED for (int n = 0; n < count; ++n) {
      auto own = [&](Part part, int i) { return word(shared.parts[part][n][i / 4 * 8 + g], i % 4); };
      float4 known = {}, reading = {};
      UNROLL for (int i = 0; i < 16; ++i) {
        state[i] = times(state[i], own(DECAY, i));
        known = plus_times(known, state[i], own(KEY, i));
      }
      __syncwarp();  // or the queries are loaded so early that registers spill
      const float4 value = shared.parts[VALUE][n][4 * warp + lane % 4];
      const float4 delta = times(plus_times(value, sum_over_keys(known), -1), shared.strengths[n]);
      UNROLL for (int i = 0; i < 16; ++i) {
        state[i] = plus_times(state[i], delta, own(KEY, i));
        reading = plus_times(reading, state[i], own(QUERY, i));
      }
      if (REPLAY) continue;
      reading = times(sum_over_keys(reading), 0.08838834764831845f);
      if (g == 0) shared.readings[n][4 * warp + lane] = reading;
    }
    __syncthreads();
    if (finishes) out_of(start + warp) = finish(shared.readings[warp][lane], own_gate, weights(4), eps);
  }

  UNROLL for (int i = 0; i < 16; ++i) if (!RECORD) __stcs(stored + key_of(i) * (DIM / 4), state[i]);
  if (!RECORD && warp >= 4 && part != DECAY) {
    uint2 last[TAPS - 1];
    UNROLL for (int i = 0; i < TAPS - 1; ++i) last[i] = input(live + i - (TAPS - 1));
    UNROLL for (int i = 0; i < TAPS - 1; ++i) * reinterpret_cast<uint2*>(history + i * 3 * width) = last[i];
  }
}
