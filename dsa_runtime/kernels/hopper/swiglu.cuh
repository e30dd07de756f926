// The experts' activation.
#pragma once
#include "common.cuh"

// Clamped SwiGLU for two columns, with the reference's roundings to BF16.
INLINE u32 swiglu(float2 gates, float2 values, float limit) {
  auto one = [&](float gate, float value) {
    const float2 rounded = unpack_bf16(pack_bf16(gate, value));
    const float opening = rounded.x > limit ? limit : rounded.x;  // unlike fminf, a comparison keeps a NaN
    const float clamped = fabsf(rounded.y) > limit ? copysignf(limit, rounded.y) : rounded.y;
    return opening * sigmoid(opening) * clamped;
  };
  return pack_bf16(one(gates.x, values.x), one(gates.y, values.y));
}
