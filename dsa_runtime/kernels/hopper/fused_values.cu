// From attention's latents to the input of `o_proj`: each head's product with the value half of `kv_b_proj`, in FP8.
//
// `fused_attend.cu` has split a row's keys into PARTS. Each part is multiplied like a row of its own, and the products
// are weighted by the parts' softmax sums. A cluster takes eight such vectors, and 128 outputs, which share a scale.
// Its two blocks split the inputs, and load their weights into registers before `begin`.
//
// Constants: PARTS, a divisor of 8.
#include "cluster.cuh"
#include "early.cuh"
#include "mma.cuh"
#include "softmax_parts.cuh"

constexpr int GROUP = 128;
constexpr int LATENT = 512;
constexpr int THREADS = 256;
constexpr int SPLITS = 2;
constexpr int CHUNKS = LATENT / SPLITS / 32;  // of 16 bytes, that a lane has of a row
constexpr int ROWS = 8 / PARTS;

struct Shared {
  float4 sums[SPLITS][4][GROUP / 2 + 2];  // two adjacent outputs of vectors 2 t and 2 t + 1; padded for the banks
  Mailbox sums_arrived;
};

// Outputs 4 lane to 4 lane + 3 of one of the cluster's rows.
INLINE float4 sum_row(const Shared& shared, int row, const float (&shares)[PARTS]) {
  float4 total = {};
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const int vector = row * PARTS + part;
    UNROLL for (int split = 0; split < SPLITS; ++split) {
      const float4* pairs = &shared.sums[split][vector / 2][threadIdx.x % 32 * 2];
      const float4 a = pairs[0];
      const float4 b = pairs[1];
      const float4 d = vector % 2 ? float4{a.y, a.w, b.y, b.w} : float4{a.x, a.z, b.x, b.z};
      const float share = shares[part];
      total = {total.x + share * d.x, total.y + share * d.y, total.z + share * d.z, total.w + share * d.w};
    }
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

extern "C" __global__ void __launch_bounds__(THREADS, 2)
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
  const int first_input = split * (LATENT / SPLITS) + 8 * t;
  if (threadIdx.x == 0) {
    shared.sums_arrived.open();
    shared.sums_arrived.expect(SPLITS * 8 * GROUP * sizeof(float));
  }
  __syncwarp();
  cluster_arrive();

  // Step 1: load this lane's two adjacent rows of the weight.
  const int pair = 8 * warp + g;
  value_up += head * up_stride + (group % int(head_groups) * GROUP + 2 * pair) * LATENT + first_input;
  uint4 weights[CHUNKS][2];
  UNROLL for (int i = 0; i < 2 * CHUNKS; ++i) weights[i / 2][i % 2] =
      load_weights(value_up + i % 2 * LATENT + i / 2 * 32);
  cluster_wait();  // the first block's mailbox is open
  begin();

  // Step 2: multiply, and send the sums to the cluster's first block.
  const int vector = min(first_row * PARTS + g, int(rows) * PARTS - 1);
  const uint4* x = reinterpret_cast<const uint4*>(latents + (vector * heads + head) * LATENT + first_input);
  uint4 inputs[CHUNKS];
  UNROLL for (int i = 0; i < CHUNKS; ++i) inputs[i] = x[4 * i];
  const int row = first_row + warp;
  const bool has_row = split == 0 && warp < ROWS && row < rows;
  float shares[PARTS] = {1};
  if (PARTS > 1 && has_row) {
    UNROLL for (int part = 0; part < PARTS; ++part) shares[part] = log_sums[(row * PARTS + part) * heads + head];
  }
  float4 a = {};
  float4 b = {};
  UNROLL for (int i = 0; i < CHUNKS; ++i) {
    const auto& [upper, lower] = weights[i];
    mma_bf16(a, {upper.x, lower.x, upper.y, lower.y}, {inputs[i].x, inputs[i].y});
    mma_bf16(b, {upper.z, lower.z, upper.w, lower.w}, {inputs[i].z, inputs[i].w});
  }
  const float4 total = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  shared.sums_arrived.send(0, shared.sums[split][t][pair], total);

  // Step 3: there a warp finishes each row.
  if (!has_row) return;
  if (PARTS > 1) to_shares(shares);
  shared.sums_arrived.await_cluster();
  const int at = row * groups + group;
  write_group(sum_row(shared, warp, shares), values + at * (GROUP / 4), scales + at);
}
