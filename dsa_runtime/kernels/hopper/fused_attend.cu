// Sparse attention for so few rows that all their keys fit in the card's shared memory. It follows `fused_queries.cu`.
//
// A block takes KEYS of one row's keys and eight of its heads. It loads the keys before `begin`, except those that the
// previous kernel is writing. What remains is all latency, so 16 warps share each step, and the softmax takes one pass.
// The blocks of a cluster merge their results into one *part*, and `fused_values.cu` merges a row's parts.
//
// Constants: SPLITS, the blocks of a cluster, from 2 to 16; and those of fused_keys.cuh.
#include "cluster.cuh"
#include "fused_keys.cuh"
#include "softmax_parts.cuh"

constexpr int HEADS = 8;
constexpr int SCALES = FP8 ? 4 : 1;          // of a key
constexpr int OWNED_WARPS = WARPS / SPLITS;  // whose columns a block merges

// What a block receives from its cluster.
struct Inbox {
  float4 means[OWNED_WARPS][SPLITS][32];  // a lane's four pairs of float16: by head, then by tile
  int log_sums[HEADS][SPLITS];            // the bits of floats
};

struct alignas(16) Shared {
  Keys keys;
  Inbox inbox;
  float scores[4][HEADS][KEYS + 4];  // by quarter of the columns; padded for the banks
  bool is_empty[KEYS];
  float inverse_masses[HEADS];
  Mailbox inbox_filled;

  // Pairs of keys' weights, each times the key's scale for that quarter. They take the place of the head's scores.
  INLINE u32* weights(int quarter, int head) { return reinterpret_cast<u32*>(scores[quarter][head]); }
};

struct ScoredKey {
  float score;  // in base 2
  float4 scales;

  INLINE static ScoredKey load(const Shared& shared, int head, int key, float softmax_scale) {
    float sum = 0;
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) sum += shared.scores[quarter][head][key];
    const float4 scales = FP8 ? reinterpret_cast<const float4&>(shared.keys[key][LATENT]) : float4{};
    return {shared.is_empty[key] ? -INF : sum * softmax_scale, scales};
  }

  INLINE float level() const {
    if (!FP8) return score;
    const float largest = fmaxf(fmaxf(fabsf(scales.x), fabsf(scales.y)), fmaxf(fabsf(scales.z), fabsf(scales.w)));
    return level_of(score, largest);
  }
};

// One warp turns a head's scores into weights, and tells the cluster their log-sum.
INLINE void weigh(Shared& shared, int head, int rank, float softmax_scale) {
  constexpr int ROUNDS = (KEYS + 63) / 64;
  const int lane = threadIdx.x % 32;
  ScoredKey keys[ROUNDS][2];
  float best = NO_KEYS;
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    UNROLL for (int i = 0; i < 2; ++i) {
      keys[round][i] = ScoredKey::load(shared, head, min(64 * round + 2 * lane, KEYS - 2) + i, softmax_scale);
      best = fmaxf(best, keys[round][i].level());
    }
  }
  best = max_lanes(best);
  __syncwarp();  // all have read the scores

  float mass = 0;
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    const int pair = 32 * round + lane;
    if (KEYS % 64 && pair >= KEYS / 2) break;
    const auto& [first, second] = keys[round];
    const float a = fast_exp2(first.score - best);
    const float b = fast_exp2(second.score - best);
    mass += a + b;
    UNROLL for (int i = 0; i < SCALES; ++i) {
      const u32 scaled = pack_f16(a * word(first.scales, i), b * word(second.scales, i));
      shared.weights(i, head)[pair] = FP8 ? scaled : pack_bf16(a, b);
    }
  }
  mass = sum_lanes<32>(mass);
  if (lane == 0) shared.inverse_masses[head] = mass == 0 ? 0 : reciprocal(mass);
  const float log_sum = best + __log2f(mass);
  if (lane < SPLITS) shared.inbox_filled.send(lane, shared.inbox.log_sums[head][rank], __float_as_int(log_sum));
}

// One warp averages its 32 columns of the keys, and sends them to the block that merges those.
INLINE void average(Shared& shared, int warp, int rank) {
  const int lane = threadIdx.x % 32;
  const u32* weights = shared.weights(FP8 ? warp / 4 : 0, lane / 4) + lane % 4;
  float4 totals[2] = {};
  UNROLL_4 for (int slab = 0; slab < SLABS; ++slab) {
    add_keys(totals, shared.keys, slab, {weights[8 * slab], weights[8 * slab + 4]});
  }
  const float even = shared.inverse_masses[2 * (lane % 4)];
  const float odd = shared.inverse_masses[2 * (lane % 4) + 1];
  auto pair = [](float a, float b, float factor) { return __uint_as_float(pack_f16(a * factor, b * factor)); };
  const auto& [left, right] = totals;
  const float4 means = {pair(left.x, left.z, even), pair(right.x, right.z, even), pair(left.y, left.w, odd),
                        pair(right.y, right.w, odd)};
  shared.inbox_filled.send(warp / OWNED_WARPS, shared.inbox.means[warp % OWNED_WARPS][rank][lane], means);
}

// One thread merges the cluster's versions of the i-th pair in the inbox. Of the block's heads, `heads` exist.
INLINE void merge(const Inbox& inbox, int i, int rank, int heads, u16* out, float* log_sums) {
  const int owned = i / 128;
  const int g = i % 128 / 16;
  const int head = i % 16 / 2;
  const int tile = i % 2;
  float shares[SPLITS];
  UNROLL for (int from = 0; from < SPLITS; ++from) shares[from] = __int_as_float(inbox.log_sums[head][from]);
  const float log_sum = to_shares(shares);
  float2 total = {};
  UNROLL for (int from = 0; from < SPLITS; ++from) {
    const float2 mean = unpack_f16(reinterpret_cast<const u32*>(inbox.means[owned][from])[i % 128]);
    total = {total.x + shares[from] * mean.x, total.y + shares[from] * mean.y};
  }
  if (head >= heads) return;

  const u32 pair = pack_bf16(total.x, total.y);
  out += head * LATENT + 32 * (rank * OWNED_WARPS + owned) + 16 * tile;
  if (FP8) {
    reinterpret_cast<u32*>(out)[g] = pair;
  } else {
    out[g] = pair;
    out[g + 8] = pair >> 16;
  }
  if (rank == 0 && i < 2 * HEADS && tile == 0) log_sums[head] = log_sum;
}

// Half of the registers are left to the kernels before and after this one.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    fused_attend_kernel(const u16* absorbed, const u16* rotated, const u8* cache, const int* selection,
                        const int* written_slots, i64 rows, i64 heads, i64 k, i64 parts, float softmax_scale, u16* out,
                        float* log_sums) {
  Shared& shared = shared_memory<Shared>();
  const int warp = uniform(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;
  const int rank = blockIdx.x % SPLITS;
  const int octets = cdiv(heads, HEADS);
  const int first_head = int(blockIdx.x / SPLITS) % octets * HEADS;
  const int vector = int(blockIdx.x / SPLITS) / octets;
  const int row = vector / int(parts);
  if (threadIdx.x == 0) {
    shared.inbox_filled.open();
    shared.inbox_filled.expect(sizeof(Inbox));
  }
  __syncwarp();
  cluster_arrive();

  // Step 1: request the keys. Those of this step's rows must wait for the previous kernel.
  const int key = WARPS * lane + warp;
  const int place = (vector % int(parts) * SPLITS + rank) * KEYS + key;
  const int slot = key < KEYS && place < k ? selection[row * k + place] : -1;
  const int written = lane < rows ? written_slots[lane] : -1;
  bool is_new = false;
  for (int other = 0; other < rows; ++other) is_new |= slot == __shfl_sync(WARP, written, other);
  is_new &= slot >= 0;
  const u32 new_keys = __ballot_sync(WARP, is_new);
  const KeyLoader loader = {shared.keys, cache, slot};
  loader.request_each(__ballot_sync(WARP, key < KEYS && !is_new));
  if (key < KEYS) shared.is_empty[key] = slot < 0;
  const i64 query_at = row * heads + min(first_head + lane / 4, int(heads) - 1);
  cluster_wait();  // the others' mailboxes are open
  begin();
  Query query;
  query.load(absorbed + query_at * LATENT, rotated + query_at * ROPE, warp % 4);
  loader.request_each(new_keys);
  await_copies<0>();
  __syncthreads();

  // Step 2: a warp scores some slabs of 16 keys, on a quarter of the columns.
  for (int slab = warp / 4; slab < SLABS; slab += WARPS / 4) {
    const float4 scores = query.score(shared.keys, slab, warp % 4);
    auto* heads_scores = &shared.scores[warp % 4][2 * (lane % 4)];
    const int upper = 16 * slab + lane / 4;
    heads_scores[0][upper] = scores.x;
    heads_scores[1][upper] = scores.y;
    heads_scores[0][upper + 8] = scores.z;
    heads_scores[1][upper + 8] = scores.w;
  }
  __syncthreads();

  // Step 3: the softmax, and the weighted mean of the keys.
  if (warp < HEADS) weigh(shared, warp, rank, softmax_scale);
  __syncthreads();
  average(shared, warp, rank);

  // Step 4: each block merges some of the columns.
  const i64 out_at = vector * heads + first_head;
  for (int i = threadIdx.x; i < 128 * OWNED_WARPS; i += 32 * WARPS) {
    shared.inbox_filled.await_cluster();
    merge(shared.inbox, i, rank, heads - first_head, out + out_at * LATENT, log_sums + out_at);
  }
}
