// Both of the prologue's GEMMs for a few rows, where all that counts is how soon the operands arrive.
//
// A block takes 32 outputs of the FP8 query matrix, of which each warp sums
// a group of inputs, and 16 outputs by 512 inputs of the BF16 key and gate matrix. Both operands of an MMA take their
// inputs in the order in which a lane loads them.
//
// Constants: OCTETS, the rows over 8; COLUMN_SCALES, if the latent's scales lie as DeepGEMM's do.
#include "mma.cuh"

constexpr int WARPS = 16, GROUP = 128, SPLIT = 32 * WARPS;

struct Shared {
  float4 sums[WARPS][3][OCTETS][32];  // two tiles of queries, then one of keys and gates
};

INLINE uint4 load(const void* row, int chunk, bool wanted) {
  uint4 v = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(static_cast<const uint4*>(row) + chunk), "r"(int(wanted)));
  return v;
}

// A lane's share.
struct Operands {
  uint4 key_weight[2], x[OCTETS], query_weight[2][4], latent[2][OCTETS];
  float weight_scale, latent_scale;  // lane i has row i's

  INLINE float4 multiply_keys(int n) const {
    const uint4 upper = key_weight[0], lower = key_weight[1];
    float4 sum = {};
    mma_bf16(sum, {upper.x, lower.x, upper.y, lower.y}, {x[n].x, x[n].y});
    mma_bf16(sum, {upper.z, lower.z, upper.w, lower.w}, {x[n].z, x[n].w});
    return sum;
  }

  INLINE void multiply_queries(float4 (&sums)[2][OCTETS]) const {
    UNROLL for (int i = 0; i < 16; ++i) {
      const int half = i / 8, step = i / 2 % 4, tile = i % 2;
      const uint2 upper = widen(word(query_weight[half][2 * tile], step));
      const uint2 lower = widen(word(query_weight[half][2 * tile + 1], step));
      UNROLL for (int n = 0; n < OCTETS; ++n) {
        mma_f16(sums[tile][n], {upper.x, lower.x, upper.y, lower.y}, widen(word(latent[half][n], step)));
      }
    }
    UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
      auto scale_of = [&](int row) { return __shfl_sync(WARP, latent_scale * weight_scale, row); };
      const float left = scale_of(i / 2 * 8 + threadIdx.x % 4 * 2),
                  right = scale_of(i / 2 * 8 + threadIdx.x % 4 * 2 + 1);
      float4& d = sums[i % 2][i / 2];
      d = {d.x * left, d.y * right, d.z * left, d.w * right};
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    project_kernel(const u16* x, const u16* key_weight, float* key_gates, i64 rows, i64 hidden, i64 key_outputs,
                   const u8* latent, const float* latent_scales, const u8* query_weight, const float* weight_scales,
                   u16* raw, i64 rank, i64 query_outputs) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, last = rows - 1;
  const int groups = rank / GROUP, key_tiles = key_outputs / 16;
  const int first_query = 32 * blockIdx.x, first_key = blockIdx.x % key_tiles * 16, split = blockIdx.x / key_tiles;
  const bool has_queries = first_query < query_outputs, has_keys = split * SPLIT < hidden;
  const bool has_group = has_queries && warp < groups;
  query_weight += first_query * rank + warp * GROUP, latent += warp * GROUP;
  key_weight += first_key * hidden + split * SPLIT + 32 * warp, x += split * SPLIT + 32 * warp;
  begin();

  // Step 1: issue every load before any is used.
  Operands operands;
  UNROLL for (int i = 0; i < 2; ++i) operands.key_weight[i] = load(key_weight + (g + 8 * i) * hidden, t, has_keys);
  UNROLL for (int i = 0; i < 8; ++i) {
    operands.query_weight[i % 2][i / 2] = load(query_weight + (g + i / 2 * 8) * rank, i % 2 * 4 + t, has_group);
  }
  operands.weight_scale = has_group ? weight_scales[first_query / GROUP * groups + warp] : 0;
#if COLUMN_SCALES
  operands.latent_scale = has_group && lane <= last ? latent_scales[warp * cdiv(rows, 4) * 4 + lane] : 0;
#else
  operands.latent_scale = has_group && lane <= last ? latent_scales[lane * groups + warp] : 0;
#endif
  UNROLL for (int n = 0; n < OCTETS; ++n) operands.x[n] =
      load(x + (8 * n + g) * hidden, t, has_keys && 8 * n + g <= last);
  UNROLL for (int n = 0; n < OCTETS; ++n) {
    const int row = 8 * n + g;
    UNROLL for (int i = 0; i < 2; ++i) operands.latent[i][n] =
        load(latent + row * rank, 4 * i + t, has_group && row <= last);
  }

  // Step 2: each warp multiplies its own inputs.
  // The keys' sums leave their registers first, or 32 rows would spill.
  UNROLL for (int n = 0; n < OCTETS; ++n) shared.sums[warp][2][n][lane] = operands.multiply_keys(n);
  float4 sums[2][OCTETS] = {};
  operands.multiply_queries(sums);
  UNROLL for (int i = 0; i < 2 * OCTETS; ++i) shared.sums[warp][i % 2][i / 2][lane] = sums[i % 2][i / 2];
  __syncthreads();

  // Step 3: a warp sums each tile over all the warps, and writes it.
  const int tile = warp % 3, n = warp / 3;
  if (n >= OCTETS || !(tile < 2 ? has_queries : has_keys)) return;
  float4 total = {};
  UNROLL for (int from = 0; from < WARPS; ++from) {
    const float4 d = shared.sums[from][tile][n][lane];
    total = {total.x + d.x, total.y + d.y, total.z + d.z, total.w + d.w};
  }
  auto write = [&](int row, int output, float value) {
    if (row > last) return;
    if (tile < 2)
      raw[row * query_outputs + first_query + 16 * tile + output] = pack_bf16(value, 0);
    else
      key_gates[(split * rows + row) * key_outputs + first_key + output] = value;
  };
  write(8 * n + 2 * t, g, total.x), write(8 * n + 2 * t + 1, g, total.y);
  write(8 * n + 2 * t, g + 8, total.z), write(8 * n + 2 * t + 1, g + 8, total.w);
}
