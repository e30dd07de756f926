// The first GEMM of 4-bit experts and SwiGLU, for a few rows.
//
// A block takes eight gates of one row's choice of expert and the eight values that go with them, and its warps share
// out the inputs. An unquantized shared expert has blocks of its own, which come first. Each of those takes two gates
// and their values, which are about as many bytes, for all rows.
//
// Constants: WARPS; STEPS, the spans of a warp; WIDTH; CHOICES; PLAIN_SHARED, whether the last choice is
// an unquantized shared expert; and those of unpack.cuh.
#include "packed_thin.cuh"
#include "swiglu.cuh"

constexpr int SPANS = WARPS * STEPS;
constexpr int HIDDEN = SPANS * SPAN;
constexpr int ROUTED_CHOICES = CHOICES - PLAIN_SHARED;
constexpr int SHARED_BLOCKS = PLAIN_SHARED ? WIDTH / 2 : 0;
constexpr int TILES = WIDTH / 8;

struct Shared {
  Patch patches[WARPS][STEPS];
  RowSpan inputs[WARPS][STEPS];
  float2 sums[WARPS][8];
};

// Where the results go.
struct Activations {
  u16* values;  // [rows * CHOICES, WIDTH]
  float limit;

  INLINE void store(u32 pair, u32 column, float2 gate_and_value) const {
    values[pair * WIDTH + column] = swiglu({gate_and_value.x, 0}, {gate_and_value.y, 0}, limit);
  }
};

INLINE float2 sum_over_warps(const Shared& shared, int i) {
  float2 total = {};
  UNROLL for (int warp = 0; warp < WARPS; ++warp) {
    total.x += shared.sums[warp][i].x;
    total.y += shared.sums[warp][i].y;
  }
  return total;
}

INLINE float dot(uint4 a, uint4 b) {
  float total = 0;
  UNROLL for (int i = 0; i < 4; ++i) {
    const float2 left = unpack_bf16(word(a, i));
    const float2 right = unpack_bf16(word(b, i));
    total += left.x * right.x + left.y * right.y;
  }
  return total;
}

// The weights wait in the place of the patches. A lane reads only what it copied itself.
INLINE void run_shared(Shared& shared, const u16* x, const u16* weights, Activations activations, int rows) {
  const u32 warp = threadIdx.x / 32;
  const u32 lane = threadIdx.x % 32;
  const u32 first_input = warp * STEPS * SPAN + 8 * lane;
  const u32 first_column = 2 * blockIdx.x;
  auto chunk = [&](int step, int column, int half) { return &shared.patches[warp][step].codes[column][half][lane]; };
  UNROLL for (int i = 0; i < 4 * STEPS; ++i) {
    const int step = i / 4;
    const int column = i / 2 % 2;
    const int half = i % 2;
    const u16* row = weights + (half * WIDTH + first_column + column) * HIDDEN;
    copy_async(chunk(step, column, half), row + first_input + step * SPAN, true);
  }
  commit_copies();
  begin();

  ROLLED for (int row = 0; row < rows; ++row) {
    uint4 inputs[STEPS];
    UNROLL for (int step = 0; step < STEPS; ++step) {
      inputs[step] = *reinterpret_cast<const uint4*>(x + row * HIDDEN + first_input + step * SPAN);
    }
    await_copies<0>();
    UNROLL for (int column = 0; column < 2; ++column) {
      float2 total = {};
      UNROLL for (int step = 0; step < STEPS; ++step) {
        total.x += dot(inputs[step], *chunk(step, column, 0));
        total.y += dot(inputs[step], *chunk(step, column, 1));
      }
      total = {sum_lanes<32>(total.x), sum_lanes<32>(total.y)};
      if (lane == 0) shared.sums[warp][row % 2 * 2 + column] = total;  // rows take turns, so one barrier suffices
    }
    __syncthreads();
    if (threadIdx.x >= 2) continue;
    const u32 last_pair = row * CHOICES + CHOICES - 1;
    activations.store(last_pair, first_column + threadIdx.x, sum_over_warps(shared, row % 2 * 2 + threadIdx.x));
  }
}

INLINE void run_routed(Shared& shared, const u16* x, const int* chosen, Stack<SPANS> stack, Activations activations,
                       u32 experts) {
  const u32 warp = threadIdx.x / 32;
  const u32 g = threadIdx.x % 32 / 4;
  const u32 block = blockIdx.x - SHARED_BLOCKS;
  const u32 row = block / TILES / ROUTED_CHOICES;
  const u32 pair = row * CHOICES + block / TILES % ROUTED_CHOICES;
  const u32 first_column = block % TILES * 8;
  begin();

  const u32 expert = chosen[pair];  // unsigned, so that a negative choice is too large
  if (expert >= experts) return;
  const i64 gate = 2 * WIDTH * expert + first_column + g;
  UNROLL for (int step = 0; step < STEPS; ++step) {
    const int span = warp * STEPS + step;
    shared.inputs[warp][step].request(x + row * HIDDEN + span * SPAN);
    stack.request(shared.patches[warp][step], gate, gate + WIDTH, span);
  }
  const float2 row_scales = stack.scales_of(gate, gate + WIDTH);

  float4 total = {};
  UNROLL for (int step = 0; step < STEPS; ++step) {
    await_patches<STEPS>(STEPS - 1 - step);
    multiply(total, shared.patches[warp][step], shared.inputs[warp][step]);
  }
  total = scale_rows(total, row_factors(row_scales));
  if (threadIdx.x % 4 == 0) shared.sums[warp][g] = {total.x, total.z};
  __syncthreads();
  if (threadIdx.x < 8) activations.store(pair, first_column + threadIdx.x, sum_over_warps(shared, threadIdx.x));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 3)
    packed_gate_up_kernel(const u16* x, const int* chosen, const u8* codes, const u8* scales, const u8* zero_points,
                          const float* row_scales, const u16* plain, u16* activations, i64 rows, i64 experts,
                          float limit) {
  Shared& shared = shared_memory<Shared>();
  if (int(blockIdx.x) < SHARED_BLOCKS) return run_shared(shared, x, plain, {activations, limit}, rows);
  run_routed(shared, x, chosen, {codes, scales, zero_points, row_scales}, {activations, limit}, experts);
}
