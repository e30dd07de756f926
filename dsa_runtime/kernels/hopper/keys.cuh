// A key is an int that sorts as a float does, with both zeros equal and NaN just below -inf.
#pragma once
#include "common.cuh"

constexpr int INF_KEY = 0x7F800000, NAN_KEY = -INF_KEY - 1;

INLINE int to_key(float x) {
  const int bits = __float_as_int(x), magnitude = bits & 0x7FFFFFFF;
  return magnitude > INF_KEY ? NAN_KEY : bits < 0 ? -magnitude : magnitude;
}

INLINE float from_key(int key) { return key < 0 ? -__int_as_float(-key) : __int_as_float(key); }
