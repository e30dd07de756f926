// The prologue's epilogues. Sixteen lanes hold a vector. The first blocks finish a key each, and the others queries.
//
// Constants: HEADS; FP8; INTERLEAVED; HADAMARD; UE8M0; SPLITS, of the key and gate product; BATCH, the queries that a
// lane works on; EARLY, if the previous kernel wrote only the two products and has itself waited for all else.
#include "common.cuh"

constexpr int DIM = 128, VECTORS = 8, WIDTH = DIM + HEADS;
static_assert(SPLITS <= 16);

struct Shared {
  float key[DIM];
};

// Lane 0 gets the sum of the first COUNT, if the others hold zeros. All sixteen get that of all.
template <int COUNT = 16>
INLINE float sum_lanes(float x) {
  UNROLL for (int lanes = 1; lanes < COUNT; lanes *= 2) x += __shfl_xor_sync(WARP, x, lanes);
  return x;
}

// Eight adjacent values.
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
};

// RoPE on the first 64 columns. A row of the table holds 32 cosines, then 32 sines.
struct Rope {
  Piece cos, sin;

  INLINE Rope(const float* angles) {
    const int first = INTERLEAVED ? threadIdx.x % 8 * 4 : threadIdx.x % 4 * 8;
    UNROLL for (int i = 0; i < (INTERLEAVED ? 1 : 2); ++i) {
      reinterpret_cast<float4*>(cos.v)[i] = reinterpret_cast<const float4*>(angles + first)[i];
      reinterpret_cast<float4*>(sin.v)[i] = reinterpret_cast<const float4*>(angles + 32 + first)[i];
    }
  }

  INLINE Piece operator()(const Piece& x) const {
    Piece out = x;
    UNROLL for (int i = 0; i < 8; ++i) {
      const float partner = INTERLEAVED ? x.v[i ^ 1] : __shfl_xor_sync(WARP, x.v[i], 4);
      const int angle = INTERLEAVED ? i / 2 : i, second = INTERLEAVED ? i & 1 : threadIdx.x & 4;
      if (threadIdx.x % 16 < 8) out.v[i] = fmaf(x.v[i], cos.v[angle], (second ? partner : -partner) * sin.v[angle]);
    }
    return out;
  }
};

INLINE Piece hadamard(Piece x) {
  UNROLL for (int bit = 1; bit < DIM; bit *= 2) {
    const Piece old = x;
    UNROLL for (int i = 0; i < 8; ++i) {
      const float partner = bit < 8 ? old.v[(i ^ bit) % 8] : __shfl_xor_sync(WARP, old.v[i], bit / 8);
      x.v[i] = partner + ((threadIdx.x * 8 + i) & bit ? -old.v[i] : old.v[i]);
    }
  }
  UNROLL for (float& value : x.v) value *= 0.08838834764831845f;
  return x;
}

// Writes a rotated vector in the cache's type, and returns its scale.
INLINE float encode(Piece x, u8* vector, bool wanted) {
  if (HADAMARD) x = hadamard(x);
  if (!FP8) {
    if (wanted) reinterpret_cast<uint4*>(vector)[threadIdx.x % 16] = x.to_bf16();
    return 1;
  }
  float largest = 1e-4f;
  UNROLL for (float value : x.v) largest = fmaxf(largest, fabsf(value));
  UNROLL for (int lanes = 1; lanes < 16; lanes *= 2) largest = fmaxf(largest, __shfl_xor_sync(WARP, largest, lanes));
  float scale = divide(largest, 448, 1.0f / 448);
  if (UE8M0) scale = __int_as_float(__float_as_int(scale) + 0x7FFFFF & 0x7F800000);  // the mantissa carries over
  const float inverse = __fdividef(1, scale);
  u32 pairs[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    pairs[i] = pack_e4m3(divide(x.v[2 * i], scale, inverse), divide(x.v[2 * i + 1], scale, inverse));
  }
  if (wanted)
    reinterpret_cast<uint2*>(vector)[threadIdx.x % 16] = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  return scale;
}

extern "C" __global__ void __launch_bounds__(16 * VECTORS, 8)
    finish_kernel(const float* key_gates, const float* gain, const float* bias, const float* table,
                  const int* positions, const int* slots, u8* cache, i64 reserved, const uint4* raw, u8* queries,
                  float* gates, i64 rows, float gate_scale) {
  constexpr int VECTOR_BYTES = FP8 ? DIM : 2 * DIM, PAGE_BYTES = PAGE * (VECTOR_BYTES + 4 * FP8);
  const int lane = threadIdx.x % 16, block = blockIdx.x - rows;
  constexpr int ROW_BLOCKS = HEADS / VECTORS / BATCH;
  const i64 row = block < 0 ? blockIdx.x : block / ROW_BLOCKS;
  if (!EARLY) begin();
  const Rope rotate(table + i64(positions[row]) * 64);

  if (block < 0) {
    float* whole = shared_memory<Shared>().key;
    const int slot = slots[row];
    const Piece gains = Piece::load(gain + 8 * lane), biases = Piece::load(bias + 8 * lane);
    if (EARLY) begin();
    float parts[SPLITS], total = 0;
    UNROLL for (int split = 0; split < SPLITS; ++split) parts[split] =
        key_gates[(split * rows + row) * WIDTH + threadIdx.x];
    UNROLL for (float part : parts) total += part;
    whole[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    Piece key = Piece::load(whole + 8 * lane);
    float sum = 0, squares = 0;
    UNROLL for (float value : key.v) sum += value;
    const float mean = sum_lanes(sum) / DIM;
    UNROLL for (float& value : key.v) value -= mean, squares = fmaf(value, value, squares);
    const float norm = rsqrtf(sum_lanes(squares) / DIM + 1e-6f);
    UNROLL for (int i = 0; i < 8; ++i) key.v[i] = fmaf(key.v[i] * norm, gains.v[i], biases.v[i]);
    const bool wanted = threadIdx.x < 16 && slot >= 0 && slot != reserved;
    u8* page = cache + i64(slot / PAGE) * PAGE_BYTES;
    const float scale = encode(rotate(key), page + slot % PAGE * VECTOR_BYTES, wanted);
    if (FP8 && wanted && lane == 0) reinterpret_cast<float*>(page + PAGE * DIM)[slot % PAGE] = scale;
    return;
  }

  if (EARLY) begin();
  const int first_head = block % ROW_BLOCKS * VECTORS * BATCH + threadIdx.x / 16;
  uint4 rounded[BATCH];
  float gate[BATCH];
  UNROLL for (int n = 0; n < BATCH; ++n) {
    const int head = first_head + n * VECTORS;
    gate[n] = lane < SPLITS ? key_gates[(lane * rows + row) * WIDTH + DIM + head] : 0;
    rounded[n] = raw[(row * HEADS + head) * (DIM / 8) + lane];
  }
  UNROLL for (int n = 0; n < BATCH; ++n) {
    const i64 vector = row * HEADS + first_head + n * VECTORS;
    const float total = sum_lanes<SPLITS>(gate[n]);
    const float scale = encode(rotate(Piece::from_bf16(rounded[n])), queries + vector * VECTOR_BYTES, true);
    if (lane == 0) gates[vector] = total * gate_scale * scale;
  }
}
