// KDA's arithmetic for one row and head.
//
// A warp prepares one part of a row, four channels to a lane. For the update a warp has 16 of the state's columns, and
// a lane 4 of those for 16 keys, so it needs no barrier.
//
// A replay must leave the state of plain decoding to the bit, so no product here is left for the compiler to contract.
#pragma once
#include "common.cuh"

constexpr int DIM = 128, TAPS = 4;
enum Part { QUERY, KEY, VALUE, DECAY };

using Parts = float4[4][DIM / 4];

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

INLINE float4 decay(uint2 logits, float4 bias, float rate, float floor) {
  return each([&](int i) {
    return fast_exp(__fmul_rn(floor, sigmoid(__fmul_rn(rate, word(to_floats(logits), i) + word(bias, i)))));
  });
}

// `taps(i)` are those of the lane's channel i.
template <class Taps>
INLINE float4 convolve(const uint2 (&window)[TAPS], Taps taps, bool normalized) {
  const float4 x = each([&](int i) {
    const float sum = dot(each([&](int tap) { return word(to_floats(window[tap]), i); }), taps(i));
    return __fmul_rn(sum, sigmoid(sum));
  });
  return normalized ? times(x, rsqrtf(sum_lanes<32>(dot(x, x)) + 1e-6f)) : x;
}

// Where a lane's i-th four floats lie within the state, from its first column.
INLINE int state_offset(int i) { return (i / 4 * 32 + threadIdx.x % 32 / 4 * 4 + i % 4) * (DIM / 4); }

// Returns the reading of the lane's columns, which are the `quad`-th four.
INLINE float4 update(float4 (&state)[16], const Parts& parts, float strength, int quad) {
  auto channel = [&](Part part, int i) { return word(parts[part][i / 4 * 8 + threadIdx.x % 32 / 4], i % 4); };
  float4 known = {}, reading = {};
  UNROLL for (int i = 0; i < 16; ++i) {
    state[i] = times(state[i], channel(DECAY, i));
    known = plus_times(known, state[i], channel(KEY, i));
  }
  __syncwarp();  // or the queries are loaded so early that registers spill
  const float4 delta = times(plus_times(parts[VALUE][quad], sum_over_keys(known), -1), strength);
  UNROLL for (int i = 0; i < 16; ++i) {
    state[i] = plus_times(state[i], delta, channel(KEY, i));
    reading = plus_times(reading, state[i], channel(QUERY, i));
  }
  return reading;
}

INLINE float4 whole_reading(float4 partial_reading) {
  return times(sum_over_keys(partial_reading), 0.08838834764831845f);  // DIM^-1/2
}

// A warp puts a row's reading of the state under the norm and the gate.
INLINE uint2 finish(float4 reading, uint2 gate, float4 gain, float eps) {
  const float norm = rsqrtf(sum_lanes<32>(dot(reading, reading)) * (1.0f / DIM) + eps);
  const float4 y =
      each([&](int i) { return word(reading, i) * norm * word(gain, i) * sigmoid(word(to_floats(gate), i)); });
  return {pack_bf16(y.x, y.y), pack_bf16(y.z, y.w)};
}
