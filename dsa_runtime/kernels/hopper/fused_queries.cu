// From a few rows' down-projections to their absorbed queries: the query latent's norm and quantization, its product
// with `q_b_proj`, and then each head's product with the key half of `kv_b_proj`, and RoPE.
//
// A cluster takes one head of ROWS rows. Each of its blocks computes 32 of the head's columns. The blocks exchange
// those, and each absorbs some of the latent's columns. All weights are loaded before `begin`. The last clusters write
// the rows' keys to the cache. With ROWS above 8, the previous kernel has done the norm and the quantization.
//
// Constants: those of absorb.cuh and query_latents.cuh.
#include "absorb.cuh"
#include "early.cuh"
#include "quantized_latents.cuh"
#include "query_latents.cuh"

constexpr int OCTETS = (ROWS + 7) / 8;
static_assert(CLUSTER * TILES == HEAD_TILES && OCTETS <= CLUSTER && WARPS <= CLUSTER && WARPS % TILES == 0);

struct Shared {
  KeyUp key_up;
#if ROWS > 8
  QuantizedLatents latents;
#else
  QueryLatents<CLUSTER> latents;
#endif
  float4 angles[8][16];  // of the octet that this block rotates
  HeadOctet head[OCTETS];
  Mailbox head_arrived;
};

// A lane's share of the block's rows of `q_b_proj`: 16-byte chunks t and t + 4 of rows g and g + 8, in two groups.
struct QueryWeights {
  uint4 chunks[TILES][2][4];
  float scales[2];

  INLINE void load(const u8* weight, const float* weight_scales, int first_output) {
    const int first_group = threadIdx.x / 32 * 2;
    weight += i64(first_output + threadIdx.x % 32 / 4) * RANK + first_group * GROUP + threadIdx.x % 4 * 16;
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
      UNROLL for (int i = 0; i < 8; ++i) {
        const u8* source = weight + (16 * tile + i % 2 * 8) * RANK + i / 2 * 64;
        chunks[tile][i / 4][i % 4] = load_weights(source);
      }
    }
    UNROLL for (int i = 0; i < 2; ++i) scales[i] = weight_scales[first_output / GROUP * GROUPS + first_group + i];
  }

  // Keeps the compiler from widening the weights once before a loop, for which the registers have no room.
  INLINE void pin() {
    UNROLL for (int i = 0; i < TILES * 8; ++i) {
      uint4& chunk = chunks[i / 8][i / 4 % 2][i % 4];
      asm volatile("" : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w));
    }
  }
};

// Leaves each warp's part of the block's tiles in shared memory.
INLINE void multiply(Shared& shared, const QueryWeights& weights, int octet) {
  const int warp = threadIdx.x / 32;
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  float4 totals[TILES] = {};
  UNROLL for (int step = 0; step < 2; ++step) {
    const int group = 2 * warp + step;
    float4 products[TILES] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      const uint4 x = shared.latents.chunk(8 * octet + g, 8 * group + 4 * half + t);
      UNROLL for (int i = 0; i < 4; ++i) {
        UNROLL for (int tile = 0; tile < TILES; ++tile) {
          const uint2 a = widen(word(weights.chunks[tile][step][2 * half], i));
          const uint2 b = widen(word(weights.chunks[tile][step][2 * half + 1], i));
          mma_f16(products[tile], {a.x, b.x, a.y, b.y}, widen(word(x, i)));
        }
      }
    }
    const float left = weights.scales[step] * shared.latents.scale(8 * octet + 2 * t, group);
    const float right = weights.scales[step] * shared.latents.scale(8 * octet + 2 * t + 1, group);
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
      const float4 d = products[tile];
      float4& total = totals[tile];
      total = {total.x + d.x * left, total.y + d.y * right, total.z + d.z * left, total.w + d.w * right};
    }
  }
  __syncwarp();
  UNROLL for (int tile = 0; tile < TILES; ++tile) shared.latents.sum(octet, warp, tile) = totals[tile];
}

// Sums the block's tiles over its warps, and sends them to every block of the cluster.
INLINE void share_tiles(Shared& shared, int rank, int warp) {
  constexpr int SENDERS = OCTETS == 1 ? WARPS / TILES : 1;  // the warps that share the sending of a tile
  const int tile = warp % TILES;
  ROLLED for (u32 i = warp / TILES; i < OCTETS * SENDERS; i += WARPS / TILES) {
    const int octet = i / SENDERS;
    float4 total = {};
    UNROLL for (int from = 0; from < WARPS; ++from) {
      const float4 d = shared.latents.sum(octet, from, tile);
      total = {total.x + d.x, total.y + d.y, total.z + d.z, total.w + d.w};
    }
    const uint2 pairs = by_row(total);
    for (int to = i % SENDERS; to < CLUSTER; to += SENDERS) {
      shared.head_arrived.send(to, shared.head[octet][rank * TILES + tile][threadIdx.x % 32], as_long(pairs));
    }
  }
}

// Half of the registers are left to the kernels before and after this one.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    fused_queries_kernel(const u16* raw, i64 stride, i64 rows, i64 heads, const float* query_gains,
                         const float* latent_gains, float eps, const u8* weight, const float* weight_scales,
                         const u16* up, i64 up_stride, const float* table, const int* positions, const int* slots,
                         u8* cache, i64 reserved, u16* absorbed, u16* rotated, const u8* quantized,
                         const float* quantized_scales) {
  Shared& shared = shared_memory<Shared>();
  const int warp = uniform(threadIdx.x / 32);
  const int rank = blockIdx.x % CLUSTER;
  const int job = blockIdx.x / CLUSTER;

  // The last clusters store the keys, a row in each warp.
  const int query_jobs = cdiv(rows, ROWS) * int(heads);
  if (job >= query_jobs) {
    const int row = ((job - query_jobs) * WARPS + warp) * CLUSTER + rank;
    const int slot = row < rows ? slots[row] : -1;
    if (slot < 0 || slot == reserved) return;
    LatentWriter writer;
    writer.load(latent_gains, table + i64(positions[row]) * ROPE);
    begin();
    writer.write(raw + row * stride + RANK, eps, cache + i64(slot) * SLOT_BYTES);
    return;
  }

  // Step 1: load all that does not depend on the previous kernel.
  const int head = job % int(heads);
  const int first_row = job / int(heads) * ROWS;
  const int count = min(int(rows) - first_row, ROWS);
  if (threadIdx.x == 0) {
#if ROWS <= 8
    shared.latents.open(count);
#endif
    shared.head_arrived.open();
    shared.head_arrived.expect(sizeof(shared.head));
  }
  __syncwarp();
  cluster_arrive();
  const int rotated_octet = CLUSTER - 1 - rank;
  const bool rotates = ROPE && rotated_octet < OCTETS;
  const int position = positions[min(first_row + 8 * rotated_octet + int(threadIdx.x) / 16, int(rows) - 1)];
  QueryWeights weights;
  weights.load(weight, weight_scales, 16 * (head * HEAD_TILES + rank * TILES));
#if ROWS <= 8
  const Piece gain = Piece::load(query_gains + 8 * shared.latents.piece(rank));
#endif
  request_key_up<THREADS>(shared.key_up, up + head * up_stride, 16 * LATENT_TILES * rank);
  if (rotates && threadIdx.x < 16 * min(ROWS, 8)) {
    const float* angles = table + i64(position) * ROPE + threadIdx.x % 16 * 4;
    copy_async(&shared.angles[threadIdx.x / 16][threadIdx.x % 16], angles, true);
  }
  commit_copies();
  cluster_wait();  // the others' mailboxes are open
  begin();

  // Step 2: this block's columns of the head.
#if ROWS <= 8
  shared.latents.fill(raw + first_row * stride, stride, count, rank, warp, gain, eps);
  multiply(shared, weights, 0);
#else
  shared.latents.request(quantized + first_row * RANK, quantized_scales + first_row * GROUPS, count);
  ROLLED for (int octet = 0; octet < OCTETS; ++octet) {
    shared.latents.await_octet();
    weights.pin();
    multiply(shared, weights, octet);
  }
#endif
  await_copies<0>();
  __syncthreads();
  share_tiles(shared, rank, warp);
  shared.head_arrived.await_cluster();

  // Step 3: from the whole head, this block's columns of the result.
  const int g = threadIdx.x % 32 / 4;
  auto vector_in = [&](int octet) { return (first_row + 8 * octet + g) * heads + head; };
  ROLLED for (u32 i = warp; i < OCTETS * LATENT_TILES; i += WARPS) {
    const int octet = i / LATENT_TILES;
    const int column = 16 * (rank * LATENT_TILES + i % LATENT_TILES);
    if (column >= LATENT) continue;
    const uint2 pairs = absorb<FP8>(shared.key_up, shared.head[octet], i % LATENT_TILES);
    u32* out = reinterpret_cast<u32*>(absorbed + vector_in(octet) * LATENT + column) + threadIdx.x % 4;
    if (8 * octet + g < count) {
      out[0] = pairs.x;
      out[4] = pairs.y;
    }
  }
  if (rotates && warp == WARPS - 1 && 8 * rotated_octet + g < count) {
    u32* out = reinterpret_cast<u32*>(rotated + vector_in(rotated_octet) * ROPE);
    write_rotated(shared.head[rotated_octet], shared.angles[g], out);
  }
}
