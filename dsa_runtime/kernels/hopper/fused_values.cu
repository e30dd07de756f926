// From attention's latents to the input of `o_proj`: each head's product with the value half of `kv_b_proj`, in FP8.
//
// Attention has split a row's keys into PARTS, which are first merged by their softmax sums. A cluster takes ROWS rows,
// and 128 outputs, which share a scale. Its two blocks split the inputs, and load their weights into registers before
// `begin`.
//
// Constants: PARTS.
#include "cluster.cuh"
#include "early.cuh"
#include "mma.cuh"
#include "piece.cuh"
#include "softmax_parts.cuh"

constexpr int GROUP = 128;
constexpr int LATENT = 512;
constexpr int THREADS = 256;
constexpr int SPLITS = 2;
constexpr int CHUNKS = LATENT / SPLITS / 32;  // of 16 bytes, that a lane has of a row
constexpr int ROWS = THREADS / 32;

struct Shared {
  uint4 inputs[ROWS][4 * CHUNKS + 4];            // padded for the banks
  float4 sums[SPLITS][ROWS / 2][GROUP / 2 + 2];  // two adjacent outputs of two adjacent rows; padded for the banks
  Mailbox sums_arrived;
};

// Eight columns of one head of one row, merged and in BF16. The pointers are to the first part's.
INLINE uint4 merge_parts(const u16* latents, const float* log_sums, int heads) {
  float shares[PARTS];
  uint4 parts[PARTS];
  UNROLL for (int part = 0; part < PARTS; ++part) {
    shares[part] = log_sums[part * heads];
    parts[part] = *reinterpret_cast<const uint4*>(latents + part * heads * LATENT);
  }
  if (PARTS == 1) return parts[0];
  to_shares(shares);
  Piece total = {};
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const Piece piece = Piece::from_bf16(parts[part]);
    UNROLL for (int i = 0; i < 8; ++i) total.v[i] += shares[part] * piece.v[i];
  }
  return total.to_bf16();
}

// Outputs 4 lane to 4 lane + 3 of one of the cluster's rows.
INLINE float4 sum_row(const Shared& shared, int row) {
  float4 total = {};
  UNROLL for (int split = 0; split < SPLITS; ++split) {
    const float4* pairs = &shared.sums[split][row / 2][threadIdx.x % 32 * 2];
    const float4 a = pairs[0];
    const float4 b = pairs[1];
    const float4 d = row % 2 ? float4{a.y, a.w, b.y, b.w} : float4{a.x, a.z, b.x, b.z};
    total = {total.x + d.x, total.y + d.y, total.z + d.z, total.w + d.w};
  }
  return total;
}

// One warp rounds a group to BF16, and writes it in FP8.
INLINE void write_group(float4 total, u32* values, float* scale_out) {
  const float2 a = unpack_bf16(pack_bf16(total.x, total.y));
  const float2 b = unpack_bf16(pack_bf16(total.z, total.w));
  const float largest = fmaxf(fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(b.x), fabsf(b.y))), 1e-4f);
  const float scale = divide(__int_as_float(__reduce_max_sync(WARP, __float_as_int(largest))), 448, 1.0f / 448);
  const float inverse = __fdividef(1, scale);
  auto pack = [&](float2 x) { return pack_e4m3(divide(x.x, scale, inverse), divide(x.y, scale, inverse)); };
  values[threadIdx.x % 32] = pack(a) | pack(b) << 16;
  if (threadIdx.x % 32 == 0) *scale_out = scale;
}

extern "C" __global__ void __launch_bounds__(THREADS, PARTS <= 8 ? 2 : 1)
    fused_values_kernel(const u16* latents, const float* log_sums, i64 rows, i64 heads, const u16* value_up,
                        i64 up_stride, i64 head_groups, u32* values, float* scales) {
  Shared& shared = shared_memory<Shared>();
  const int warp = uniform(threadIdx.x / 32);
  allow_next_kernel();  // so that `o_proj` loads its weights while attention runs
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  const int split = blockIdx.x % SPLITS;
  const int groups = heads * head_groups;
  const int group = blockIdx.x / SPLITS % groups;
  const int first_row = blockIdx.x / SPLITS / groups * ROWS;
  const int head = group / int(head_groups);
  const int first_input = split * (LATENT / SPLITS);
  if (threadIdx.x == 0) {
    shared.sums_arrived.open();
    shared.sums_arrived.expect(SPLITS * ROWS * GROUP * sizeof(float));
  }
  __syncwarp();
  cluster_arrive();

  // Step 1: load this lane's two adjacent rows of the weight.
  const int pair = 8 * warp + g;
  value_up += head * up_stride + (group % int(head_groups) * GROUP + 2 * pair) * LATENT + first_input + 8 * t;
  uint4 weights[CHUNKS][2];
  UNROLL for (int i = 0; i < 2 * CHUNKS; ++i) weights[i / 2][i % 2] =
      load_weights(value_up + i % 2 * LATENT + i / 2 * 32);
  cluster_wait();  // the first block's mailbox is open
  begin();

  // Step 2: each warp merges the parts of one row.
  const int count = min(int(rows) - first_row, ROWS);
  const int vector = (first_row + min(warp, count - 1)) * PARTS * int(heads) + head;
  const u16* columns = latents + vector * LATENT + first_input + threadIdx.x % 32 * 8;
  shared.inputs[warp][threadIdx.x % 32] = merge_parts(columns, log_sums + vector, heads);
  __syncthreads();

  // Step 3: multiply, and send the sums to the cluster's first block.
  float4 a = {};
  float4 b = {};
  UNROLL for (int i = 0; i < CHUNKS; ++i) {
    const auto& [upper, lower] = weights[i];
    const uint4 x = shared.inputs[g][4 * i + t];
    mma_bf16(a, {upper.x, lower.x, upper.y, lower.y}, {x.x, x.y});
    mma_bf16(b, {upper.z, lower.z, upper.w, lower.w}, {x.z, x.w});
  }
  const float4 total = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  shared.sums_arrived.send(0, shared.sums[split][t][pair], total);

  // Step 4: there a warp finishes each row.
  if (split > 0 || warp >= count) return;
  shared.sums_arrived.await_cluster();
  const int at = (first_row + warp) * groups + group;
  write_group(sum_row(shared, warp), values + at * (GROUP / 4), scales + at);
}
