// One warp normalizes a row's latent, rotates its key, and writes both to the latent cache.
//
// Constants: INTERLEAVED, and those of latent_slot.cuh.
#pragma once
#include "latent_slot.cuh"
#include "piece.cuh"

INLINE float2 rotate(float first, float second, float cos, float sin) {
  return {first * cos - second * sin, second * cos + first * sin};
}

// What a lane can load before the row exists. It has pieces `lane` and `lane + 32` of the latent, and one pair.
struct LatentWriter {
  Piece gains[2];
  float cos;
  float sin;

  INLINE void load(const float* all_gains, const float* angles) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 2; ++i) gains[i] = Piece::load(all_gains + 8 * (lane + 32 * i));
    if (ROPE) {
      cos = angles[lane];
      sin = angles[lane + ROPE / 2];
    }
  }

  INLINE void write(const u16* raw, float eps, u8* slot) const {
    const int lane = threadIdx.x % 32;
    const int first = INTERLEAVED ? 2 * lane : lane;
    const int second = INTERLEAVED ? 2 * lane + 1 : lane + ROPE / 2;
    const float2 pair = ROPE ? unpack_bf16(raw[LATENT + first] | raw[LATENT + second] << 16) : float2{};
    Piece pieces[2];
    float sum_of_squares = 0;
    UNROLL for (int i = 0; i < 2; ++i) {
      pieces[i] = Piece::from_bf16(reinterpret_cast<const uint4*>(raw)[lane + 32 * i]);
      UNROLL for (float value : pieces[i].v) sum_of_squares = fmaf(value, value, sum_of_squares);
    }
    const float norm = rsqrtf(sum_lanes<32>(sum_of_squares) * (1.0f / LATENT) + eps);

    UNROLL for (int i = 0; i < 2; ++i) {
      const int place = lane + 32 * i;
      UNROLL for (int n = 0; n < 8; ++n) pieces[i].v[n] *= norm * gains[i].v[n];
      if (FP8) {
        const float scale = pieces[i].fp8_scale(false);
        reinterpret_cast<uint2*>(slot)[place] = pieces[i].to_fp8(scale);
        if (lane % 16 == 0) reinterpret_cast<float*>(slot + LATENT)[place / 16] = scale;
      } else {
        reinterpret_cast<uint4*>(slot)[place] = pieces[i].to_bf16();
      }
    }
    if (ROPE) {
      const float2 rotated = rotate(pair.x, pair.y, cos, sin);
      u16* key = reinterpret_cast<u16*>(slot + ROPE_AT);
      key[first] = pack_bf16(rotated.x, 0);
      key[second] = pack_bf16(rotated.y, 0);
    }
  }
};
