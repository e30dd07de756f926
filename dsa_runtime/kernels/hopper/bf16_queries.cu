// `fused_queries.cu` for a `q_b_proj` in BF16: from the down-projections of up to 64 rows to their absorbed queries.
//
// A cluster takes one head of all rows, and each of its blocks multiplies a *slice* of the query latent's columns. The
// latent is not quantized, so the division by its norm can wait until the blocks have added up their products. All
// weights are loaded before `begin`. One more cluster writes the rows' keys to the cache.
//
// Constants: RANK, the query latent's width; OCTETS, the rows over 8; FLOAT16_QUERIES; and those of absorb.cuh.
#include "absorb.cuh"
#include "early.cuh"

constexpr int ROWS = 8 * OCTETS;
constexpr int TILES = HEAD_TILES / CLUSTER;  // of 16 of the head's columns, that a warp multiplies and a block sums
constexpr int WARPS = CLUSTER;
constexpr int THREADS = 32 * WARPS;
constexpr int SLICE = RANK / CLUSTER;
constexpr int PIECES = SLICE / 8;
constexpr int STEPS = SLICE / 32;
static_assert(SLICE % 64 == 0 && PIECES <= 32 && ROWS <= WARPS * CLUSTER && THREADS >= 16 * 8);

struct Shared {
  KeyUp key_up;
  uint4 slices[ROWS][PIECES + 4];  // times the gains; padded for the banks
  float4 parts[OCTETS * TILES][CLUSTER][32];
  int squares[CLUSTER][ROWS];  // the bits of floats
  float4 angles[8][16];        // of the octet that this block rotates
  HeadOctet head[OCTETS];
  Mailbox parts_arrived;
  Mailbox head_arrived;
};

// A lane's share of `q_b_proj`: in each step, 16-byte chunk t of rows g and g + 8 of the warp's tiles.
struct QueryWeights {
  uint4 chunks[STEPS][TILES][2];

  INLINE void load(const u16* weight, int first_output, int first_input) {
    weight += i64(first_output + threadIdx.x % 32 / 4) * RANK + first_input + threadIdx.x % 4 * 8;
    UNROLL for (int step = 0; step < STEPS; ++step) {
      UNROLL for (int i = 0; i < 2 * TILES; ++i) {
        chunks[step][i / 2][i % 2] = load_weights(weight + 8 * i * RANK + 32 * step);
      }
    }
  }
};

// A warp takes a row's slice at a time, and sends its sum of squares to every block. Missing rows repeat the last.
INLINE void read_slices(Shared& shared, const u16* raw, i64 stride, int rows, int rank, int warp, const Piece& gain) {
  constexpr int ROUNDS = (ROWS + WARPS - 1) / WARPS;
  const int lane = threadIdx.x % 32;
  uint4 pieces[ROUNDS];
  UNROLL for (int i = 0; i < ROUNDS; ++i) {
    const uint4* slice = reinterpret_cast<const uint4*>(raw + min(i * WARPS + warp, rows - 1) * stride + rank * SLICE);
    pieces[i] = lane < PIECES ? slice[lane] : uint4{};
  }
  UNROLL for (int i = 0; i < ROUNDS; ++i) {
    const int row = i * WARPS + warp;
    if (ROWS % WARPS && row >= ROWS) break;
    Piece x = Piece::from_bf16(pieces[i]);
    float sum_of_squares = 0;
    UNROLL for (int n = 0; n < 8; ++n) {
      sum_of_squares = fmaf(x.v[n], x.v[n], sum_of_squares);
      x.v[n] *= gain.v[n];
    }
    if (lane < PIECES) shared.slices[row][lane] = x.to_bf16();
    sum_of_squares = sum_lanes<32>(sum_of_squares);
    if (lane < CLUSTER) shared.parts_arrived.send(lane, shared.squares[rank][row], __float_as_int(sum_of_squares));
  }
}

// Warp w multiplies the tiles that block w sums, and sends them there.
INLINE void multiply(Shared& shared, const QueryWeights& weights, int rank, int warp) {
  const int lane = threadIdx.x % 32;
  ROLLED for (int octet = 0; octet < OCTETS; ++octet) {
    float4 even[TILES] = {};
    float4 odd[TILES] = {};
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const uint4 x = shared.slices[8 * octet + lane / 4][4 * step + lane % 4];
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        const auto& [upper, lower] = weights.chunks[step][tile];
        mma_bf16(even[tile], {upper.x, lower.x, upper.y, lower.y}, {x.x, x.y});
        mma_bf16(odd[tile], {upper.z, lower.z, upper.w, lower.w}, {x.z, x.w});
      }
    }
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
      const float4 a = even[tile];
      const float4 b = odd[tile];
      const float4 total = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
      shared.parts_arrived.send(warp, shared.parts[octet * TILES + tile][rank][lane], total);
    }
  }
}

INLINE float norm_of(const Shared& shared, int row, float eps) {
  float sum_of_squares = 0;
  UNROLL for (int from = 0; from < CLUSTER; ++from) sum_of_squares += __int_as_float(shared.squares[from][row]);
  return rsqrtf(sum_of_squares * (1.0f / RANK) + eps);
}

// One warp sums a tile over the cluster, applies the rows' norms, and sends it to every block.
INLINE void share_tile(Shared& shared, int octet, int tile, int rank, float eps) {
  const int lane = threadIdx.x % 32;
  float4 total = {};
  UNROLL for (int from = 0; from < CLUSTER; ++from) {
    const float4 d = shared.parts[octet * TILES + tile][from][lane];
    total = {total.x + d.x, total.y + d.y, total.z + d.z, total.w + d.w};
  }
  const float left = norm_of(shared, 8 * octet + lane % 4 * 2, eps);
  const float right = norm_of(shared, 8 * octet + lane % 4 * 2 + 1, eps);
  const uint2 pairs = by_row({total.x * left, total.y * right, total.z * left, total.w * right});
  const i64 both = u64(pairs.y) << 32 | pairs.x;
  UNROLL for (int to = 0; to < CLUSTER; ++to) {
    shared.head_arrived.send(to, shared.head[octet][rank * TILES + tile][lane], both);
  }
}

// The other registers are left to the kernel before this one.
extern "C" __global__ void __maxnreg__(192)
    bf16_queries_kernel(const u16* raw, i64 stride, i64 rows, i64 heads, const float* query_gains,
                        const float* latent_gains, float eps, const u16* weight, const u16* up, i64 up_stride,
                        const float* table, const int* positions, const int* slots, u8* cache, i64 reserved,
                        u16* absorbed, u16* rotated) {
  Shared& shared = shared_memory<Shared>();
  const int warp = uniform(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;
  const int rank = blockIdx.x % CLUSTER;
  const int head = blockIdx.x / CLUSTER;

  // The last cluster stores the keys, a row in each warp.
  if (head == heads) {
    const int row = warp * CLUSTER + rank;
    const int slot = row < rows ? slots[row] : -1;
    if (slot < 0 || slot == reserved) return;
    LatentWriter writer;
    writer.load(latent_gains, table + i64(positions[row]) * ROPE);
    begin();
    writer.write(raw + row * stride + RANK, eps, cache + i64(slot) * SLOT_BYTES);
    return;
  }

  // Step 1: load all that does not depend on the previous kernel. Block i will rotate octet i.
  if (threadIdx.x == 0) {
    shared.parts_arrived.open();
    shared.parts_arrived.expect(sizeof(shared.parts) + sizeof(shared.squares));
    shared.head_arrived.open();
    shared.head_arrived.expect(sizeof(shared.head));
  }
  __syncwarp();
  cluster_arrive();
  const int position = positions[min(8 * rank + int(threadIdx.x) / 16, int(rows) - 1)];
  QueryWeights weights;
  weights.load(weight, 16 * (head * HEAD_TILES + warp * TILES), rank * SLICE);
  const Piece gain = Piece::load(query_gains + rank * SLICE + 8 * min(lane, PIECES - 1));
  request_key_up<THREADS>(shared.key_up, up + head * up_stride, 16 * LATENT_TILES * rank);
  if (ROPE && threadIdx.x < 16 * 8) {
    const float* angles = table + i64(position) * ROPE + threadIdx.x % 16 * 4;
    copy_async(&shared.angles[threadIdx.x / 16][threadIdx.x % 16], angles, true);
  }
  commit_copies();
  cluster_wait();  // the others' mailboxes are open
  begin();

  // Step 2: the whole head's product with this block's slice.
  read_slices(shared, raw, stride, rows, rank, warp, gain);
  await_copies<0>();
  __syncthreads();
  multiply(shared, weights, rank, warp);

  // Step 3: this block's columns of the head.
  shared.parts_arrived.await_cluster();
  for (int job = warp; job < OCTETS * TILES; job += WARPS) share_tile(shared, job / TILES, job % TILES, rank, eps);
  shared.head_arrived.await_cluster();

  // Step 4: from the whole head, this block's columns of the result.
  for (int job = warp; job < OCTETS * LATENT_TILES; job += WARPS) {
    const int row = job / LATENT_TILES * 8 + lane / 4;
    const int column = 16 * (rank * LATENT_TILES + job % LATENT_TILES);
    const uint2 pairs = absorb<FLOAT16_QUERIES>(shared.key_up, shared.head[job / LATENT_TILES], job % LATENT_TILES);
    u32* out = reinterpret_cast<u32*>(absorbed + (row * heads + head) * LATENT + column) + lane % 4;
    if (row < rows && column < LATENT) {
      out[0] = pairs.x;
      out[4] = pairs.y;
    }
  }
  const int row = 8 * rank + lane / 4;
  if (ROPE && warp == WARPS - 1 && row < rows) {
    u32* out = reinterpret_cast<u32*>(rotated + (row * heads + head) * ROPE);
    write_rotated(shared.head[rank], shared.angles[lane / 4], out);
  }
}
