// The second GEMM of 4-bit experts and their weighted sum, for a few rows.
//
// A block takes some tiles of 16 outputs of one row, and each warp takes one of that row's routed choices. The warps
// also share out the inputs of an unquantized shared expert.
//
// It must follow `packed_gate_up`, which has waited for the routes, so that they can be read before `begin`.
//
// Constants: TILES; WIDTH; CHOICES; PLAIN_SHARED, whether the last choice is an unquantized shared expert; and
// those of unpack.cuh.
#include "packed_thin.cuh"

constexpr int WARPS = CHOICES - PLAIN_SHARED;
constexpr int SPANS = WIDTH / SPAN;
constexpr int OUTPUTS = 16 * TILES;  // of a block

struct Shared {
  Patch patches[WARPS][TILES][SPANS];
  RowSpan inputs[WARPS][SPANS];
  float sums[WARPS][OUTPUTS];
};

// Adds a warp's part of the shared expert's outputs, times `share`. Any order of the columns will do, if both operands
// have it. So a lane takes eight adjacent ones.
INLINE void add_shared(float2 (&totals)[TILES], const u16* activations, const u16* weights, float share) {
  auto eight = [](const u16* values) { return *reinterpret_cast<const uint4*>(values); };
  weights += threadIdx.x % 32 / 4 * WIDTH;
  ROLLED for (int column = threadIdx.x / 32 * 32 + threadIdx.x % 4 * 8; column < WIDTH; column += WARPS * 32) {
    const uint4 inputs = eight(activations + column);
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
      const uint4 upper = eight(weights + 16 * tile * WIDTH + column);
      const uint4 lower = eight(weights + (16 * tile + 8) * WIDTH + column);
      float4 product = {};
      mma_bf16(product, {upper.x, lower.x, upper.y, lower.y}, {inputs.x, inputs.y});
      mma_bf16(product, {upper.z, lower.z, upper.w, lower.w}, {inputs.z, inputs.w});
      totals[tile].x += product.x * share;
      totals[tile].y += product.z * share;
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, WARPS <= 8 ? 3 : 1)
    packed_down_kernel(const u16* activations, const volatile int* chosen, const float* route_weights, const u8* codes,
                       const u8* scales, const u8* zero_points, const float* row_scales, const u16* plain, u16* out,
                       i64 experts, i64 hidden) {
  Shared& shared = shared_memory<Shared>();
  const Stack<SPANS> stack = {codes, scales, zero_points, row_scales};
  const u32 warp = threadIdx.x / 32;
  const u32 g = threadIdx.x % 32 / 4;
  const u32 blocks_of_row = u32(hidden) / OUTPUTS;
  const u32 row = blockIdx.x / blocks_of_row;
  const u32 first_output = blockIdx.x % blocks_of_row * OUTPUTS;
  const u32 pair = row * CHOICES + warp;
  const u32 last_pair = row * CHOICES + CHOICES - 1;
  if (PLAIN_SHARED && threadIdx.x == 0) prefetch(plain + first_output * WIDTH, 2 * OUTPUTS * WIDTH);
  const bool takes_shared = PLAIN_SHARED && chosen[last_pair] == experts;
  const int expert = chosen[pair];
  const bool is_held = expert >= 0 && expert < experts;
  float2 own_scales[TILES];
  if (is_held) {
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
      const i64 upper = expert * hidden + first_output + 16 * tile + g;
      UNROLL for (int span = 0; span < SPANS; ++span) {
        stack.request(shared.patches[warp][tile][span], upper, upper + 8, span);
      }
      own_scales[tile] = stack.scales_of(upper, upper + 8);
    }
  }
  begin();

  UNROLL for (int span = 0; span < SPANS; ++span) {
    if (is_held) shared.inputs[warp][span].request(activations + pair * WIDTH + span * SPAN);
  }
  commit_copies();
  const float share = route_weights[pair];
  float2 totals[TILES] = {};
  if (takes_shared) {
    add_shared(totals, activations + last_pair * WIDTH, plain + first_output * WIDTH, route_weights[last_pair]);
  }
  await_patches<0>(0);
  UNROLL for (int tile = 0; tile < TILES; ++tile) {
    if (is_held) {
      float4 product = {};
      ROLLED for (int span = 0; span < SPANS; ++span) {
        multiply(product, shared.patches[warp][tile][span], shared.inputs[warp][span]);
      }
      product = scale_rows(product, row_factors(own_scales[tile]));
      totals[tile].x += product.x * share;
      totals[tile].y += product.z * share;
    }
    if (threadIdx.x % 4 == 0) {
      shared.sums[warp][16 * tile + g] = totals[tile].x;
      shared.sums[warp][16 * tile + g + 8] = totals[tile].y;
    }
  }
  __syncthreads();
  for (u32 output = threadIdx.x; output < OUTPUTS; output += 32 * WARPS) {
    float total = 0;
    UNROLL for (int from = 0; from < WARPS; ++from) total += shared.sums[from][output];
    out[row * hidden + first_output + output] = pack_bf16(total, 0);
  }
}
