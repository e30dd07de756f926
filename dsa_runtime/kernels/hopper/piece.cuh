// Eight adjacent values. Sixteen adjacent lanes hold the 128 that share an FP8 scale.
#pragma once
#include "common.cuh"

struct Piece {
  float v[8];

  INLINE static Piece load(const float* at) {
    const float4 a = reinterpret_cast<const float4*>(at)[0], b = reinterpret_cast<const float4*>(at)[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }

  INLINE static Piece from_bf16(uint4 pairs) {
    const float2 a = unpack_bf16(pairs.x), b = unpack_bf16(pairs.y), c = unpack_bf16(pairs.z), d = unpack_bf16(pairs.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  INLINE uint4 to_bf16() const {
    return {pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7])};
  }

  INLINE float fp8_scale(bool ue8m0) const {
    float largest = 1e-4f;
    UNROLL for (float value : v) largest = fmaxf(largest, fabsf(value));
    UNROLL for (int lanes = 1; lanes < 16; lanes *= 2) largest = fmaxf(largest, __shfl_xor_sync(WARP, largest, lanes));
    const float scale = divide(largest, 448, 1.0f / 448);
    return ue8m0 ? __int_as_float(__float_as_int(scale) + 0x7FFFFF & 0x7F800000) : scale;  // the mantissa carries over
  }

  INLINE uint2 to_fp8(float scale) const {
    const float inverse = __fdividef(1, scale);
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      pairs[i] = pack_e4m3(divide(v[2 * i], scale, inverse), divide(v[2 * i + 1], scale, inverse));
    }
    return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }
};
