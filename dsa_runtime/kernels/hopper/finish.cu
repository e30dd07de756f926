// The prologue's epilogues. Sixteen lanes hold a vector. A block finishes one key or several queries.
//
// Constants: HEADS; FP8; INTERLEAVED; HADAMARD; UE8M0; SPLITS, of the key and gate product; BATCH, the queries that a
// lane works on; EARLY, if the previous kernel wrote only the two products and has itself waited for all else;
// POSITION_BYTES and SLOT_BYTES, of those indices.
#include "piece.cuh"

constexpr int DIM = 128, VECTORS = 8, WIDTH = DIM + HEADS;
constexpr int RESIDENT = BATCH > 1 && INTERLEAVED && !HADAMARD ? 12 : 8;  // blocks; other forms need more registers
static_assert(SPLITS <= 16);

struct Shared {
  float key[DIM];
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
  const float scale = x.fp8_scale(UE8M0);
  if (const uint2 values = x.to_fp8(scale); wanted) reinterpret_cast<uint2*>(vector)[threadIdx.x % 16] = values;
  return scale;
}

extern "C" __global__ void __launch_bounds__(16 * VECTORS, RESIDENT)
    finish_kernel(const float* key_gates, const float* gain, const float* bias, const float* table,
                  const Index<POSITION_BYTES>* positions, const Index<SLOT_BYTES>* slots, u8* cache, i64 reserved,
                  const uint4* raw, u8* queries, float* gates, i64 rows, float gate_scale) {
  constexpr int VECTOR_BYTES = FP8 ? DIM : 2 * DIM, PAGE_BYTES = PAGE * (VECTOR_BYTES + 4 * FP8);
  // Keys come first. Many rows are faster backwards, from the queries that the GEMM wrote last.
  const int turn = BATCH > 1 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int lane = threadIdx.x % 16, block = turn - rows;
  constexpr int ROW_BLOCKS = HEADS / VECTORS / BATCH;
  const i64 row = block < 0 ? turn : block / ROW_BLOCKS;
  if (!EARLY) begin();
  const Rope rotate(table + i64(int(positions[row])) * 64);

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
    const float mean = sum_lanes<16>(sum) / DIM;
    UNROLL for (float& value : key.v) value -= mean, squares = fmaf(value, value, squares);
    const float norm = rsqrtf(sum_lanes<16>(squares) / DIM + 1e-6f);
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
