// `fused_values.cu` with a result in BF16: each head's product with the value half of `kv_b_proj`.
//
// Attention has split a row's keys into PARTS. Each part is a *vector*, and is multiplied like a row of its own. The
// products are then weighted by the parts' softmax sums. A block takes 16 vectors and 32 outputs of one head. Its warps
// split the inputs, and load their weights into registers before `begin`.
//
// Constants: PARTS, a divisor of 16.
#include "early.cuh"
#include "mma.cuh"
#include "softmax_parts.cuh"

constexpr int LATENT = 512;
constexpr int WARPS = 4;
constexpr int THREADS = 32 * WARPS;
constexpr int OCTETS = 2;
constexpr int ROWS = 8 * OCTETS / PARTS;
constexpr int TILES = 2;
constexpr int OUTPUTS = 16 * TILES;
constexpr int STEPS = LATENT / WARPS / 32;
constexpr int ROW_THREADS = OUTPUTS / 4;  // that finish a row
static_assert(ROWS * ROW_THREADS <= THREADS);

struct Shared {
  alignas(16) float sums[WARPS][8 * OCTETS][OUTPUTS + 4];  // padded for the banks
};

// Four adjacent outputs of one of the block's rows.
INLINE uint2 sum_row(const Shared& shared, int row, int first_output, const float (&shares)[PARTS]) {
  float4 total = {};
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const float share = shares[part];
    UNROLL for (int warp = 0; warp < WARPS; ++warp) {
      const float4 d = reinterpret_cast<const float4&>(shared.sums[warp][row * PARTS + part][first_output]);
      total = {total.x + share * d.x, total.y + share * d.y, total.z + share * d.z, total.w + share * d.w};
    }
  }
  return {pack_bf16(total.x, total.y), pack_bf16(total.z, total.w)};
}

// `log_sums` is not read if there is only one part.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    bf16_values_kernel(const u16* latents, const float* log_sums, i64 rows, i64 heads, const u16* value_up,
                       i64 up_stride, i64 head_width, u16* values) {
  Shared& shared = shared_memory<Shared>();
  allow_next_kernel();  // so that `o_proj` loads its weights while attention runs
  const int warp = threadIdx.x / 32;
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  const int width = heads * head_width;
  const int first_row = blockIdx.x / (width / OUTPUTS) * ROWS;
  const int first_output = blockIdx.x % (width / OUTPUTS) * OUTPUTS;
  const int head = first_output / int(head_width);
  const int first_input = warp * (LATENT / WARPS) + 8 * t;

  // Step 1: load 16 bytes of the rows g and g + 8 of each tile, for each step.
  value_up += head * up_stride + (first_output % int(head_width) + g) * LATENT + first_input;
  uint4 weights[STEPS][TILES][2];
  UNROLL for (int step = 0; step < STEPS; ++step) {
    UNROLL for (int i = 0; i < 2 * TILES; ++i) {
      weights[step][i / 2][i % 2] = load_weights(value_up + 8 * i * LATENT + 32 * step);
    }
  }
  begin();

  // Step 2: issue every load before any is used. Missing vectors repeat the last.
  uint4 inputs[OCTETS][STEPS];
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    const int vector = min(first_row * PARTS + 8 * octet + g, int(rows) * PARTS - 1);
    const uint4* x = reinterpret_cast<const uint4*>(latents + (vector * heads + head) * LATENT + first_input);
    UNROLL for (int step = 0; step < STEPS; ++step) inputs[octet][step] = x[4 * step];
  }
  const int own_row = threadIdx.x / ROW_THREADS;
  const int row = first_row + own_row;
  const bool has_row = own_row < ROWS && row < rows;
  float shares[PARTS] = {1};
  if (PARTS > 1 && has_row) {
    UNROLL for (int part = 0; part < PARTS; ++part) shares[part] = log_sums[(row * PARTS + part) * heads + head];
  }

  // Step 3: each warp multiplies its own inputs.
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
      float4 total = {};
      UNROLL for (int step = 0; step < STEPS; ++step) {
        const auto& [upper, lower] = weights[step][tile];
        const uint4 x = inputs[octet][step];
        mma_bf16(total, {upper.x, lower.x, upper.y, lower.y}, {x.x, x.y});
        mma_bf16(total, {upper.z, lower.z, upper.w, lower.w}, {x.z, x.w});
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        shared.sums[warp][8 * octet + 2 * t + i % 2][16 * tile + g + i / 2 * 8] = word(total, i);
      }
    }
  }
  __syncthreads();

  // Step 4: a thread finishes four outputs of a row.
  if (!has_row) return;
  if (PARTS > 1) to_shares(shares);
  const int own_output = threadIdx.x % ROW_THREADS * 4;
  uint2* out = reinterpret_cast<uint2*>(values + row * width + first_output + own_output);
  *out = sum_row(shared, own_row, own_output, shares);
}
