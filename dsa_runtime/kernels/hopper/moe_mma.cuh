// How a warp of `fused_moe.cu` multiplies four rows of weights by eight rows of the batch, 128 bytes of each at a time.
//
// To fill the mma, each row's bytes are cut into two halves. The weights' halves are the eight columns, and the batch's
// are the sixteen rows. Only the products of matching halves count. Lane 4 g + t gets both for batch row g and weight
// row t.
#pragma once
#include "mma.cuh"

INLINE int warp() { return threadIdx.x / 32; }
INLINE int lane() { return threadIdx.x % 32; }

// The rows that a lane loads. Of the batch's it has 16-byte chunks t and t + 4, and of the weights' `load_chunk`.
INLINE int batch_row() { return lane() / 4; }
INLINE int weight_row() { return lane() / 8; }
INLINE uint4 load_chunk(const u8* bytes) { return reinterpret_cast<const uint4*>(bytes)[lane() % 8]; }

INLINE float matching_halves(float4 product) { return product.x + product.w; }

// For a chunk of FP8 weights. `inputs[i]` are the batch's float16 values that go with its word i.
INLINE float group_product(uint4 chunk, const uint4 (&inputs)[4]) {
  float4 product = {};
  UNROLL for (int i = 0; i < 4; ++i) mma_f16(product, inputs[i], widen(word(chunk, i)));
  return matching_halves(product);
}
