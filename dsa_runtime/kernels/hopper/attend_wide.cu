// Sparse attention for 64 heads at a time, with heads on the long side of the MMA.
//
// A block takes one row's keys, 64 at a time, or in a cluster of two every other 64. Each of its two warpgroups scores
// half of those keys, and then sums half of the latent's columns over all of them. FP8 keys pass through registers, and
// become BF16 while the tensor cores score the previous tile.
//
// Constants: FP8; ROPE, 64 or 0; SPLITS, 1 or 2; LOG_SUMS, if those are written too.
#include "cluster.cuh"
#include "mma.cuh"

constexpr int HEADS = 64, KEYS = 64, LATENT = 512, SLOT_BYTES = (FP8 ? 528 : 1024) + 2 * ROPE;
constexpr int PANELS = (LATENT + ROPE) / 64, PANEL_BYTES = 64 * 128;  // 64 columns of 64 vectors

struct Shared {
  u8 queries[PANELS][PANEL_BYTES];
  u8 keys[2][PANELS][PANEL_BYTES];
  u8 weights[PANEL_BYTES];
  float2 exchange[2][128];  // a value for each of a thread's two heads
  Mailbox mailbox;
};

// An eighth of an FP8 slot: 16 values of each group, and 8 rotated ones.
struct Part {
  uint4 groups[4], scales, rotated;

  INLINE void load(const u8* cache, int slot) {
    const uint4* chunks = reinterpret_cast<const uint4*>(cache + i64(slot) * SLOT_BYTES);
    auto chunk = [&](int i) { return slot < 0 ? uint4{} : chunks[i]; };
    UNROLL for (int group = 0; group < 4; ++group) groups[group] = chunk(8 * group + threadIdx.x % 8);
    scales = chunk(32);
    if (ROPE) rotated = chunk(33 + threadIdx.x % 8);
  }

  INLINE void store(u8 (&panels)[PANELS][PANEL_BYTES], int key) const {
    const int eighth = threadIdx.x % 8, upper = eighth / 4;
    auto at = [&](int panel, int chunk) -> uint4& {
      return reinterpret_cast<uint4&>(panels[panel][swizzle(key, chunk)]);
    };
    UNROLL for (int i = 0; i < 8; ++i) {
      // Lanes that write to different panels take their halves in opposite order, which keeps them in different banks.
      const int group = i / 2, second = i % 2 ^ upper;
      const float scale = __uint_as_float(word(scales, group));
      const uint2 a = widen(second ? groups[group].z : groups[group].x);
      const uint2 b = widen(second ? groups[group].w : groups[group].y);
      auto pair = [&](u32 halves) { return pack_bf16(unpack_f16(halves).x * scale, unpack_f16(halves).y * scale); };
      at(2 * group + upper, eighth % 4 * 2 + second) = {pair(a.x), pair(a.y), pair(b.x), pair(b.y)};
    }
    if (ROPE) at(PANELS - 1, eighth) = rotated;
  }
};

// Over the four lanes and the two warpgroups that share heads g and g + 8.
template <class Combine>
INLINE float2 reduce(Shared& shared, float2 x, Combine combine) {
  UNROLL for (int lanes : {1, 2}) {
    x = {combine(x.x, __shfl_xor_sync(WARP, x.x, lanes)), combine(x.y, __shfl_xor_sync(WARP, x.y, lanes))};
  }
  shared.exchange[threadIdx.x / 128][threadIdx.x % 128] = x;
  __syncthreads();
  const float2 other = shared.exchange[1 - threadIdx.x / 128][threadIdx.x % 128];
  return {combine(x.x, other.x), combine(x.y, other.y)};
}

// Block i finishes the columns of warpgroup i, and the key buffers take what the other block has for them. Returns
// whether this warpgroup has a result.
INLINE bool merge(Shared& shared, int half, float4 (&total)[4][8], float2& best, float2& mass) {
  auto inbox = [&](int i) -> float4& { return reinterpret_cast<float4*>(shared.keys)[128 * i + threadIdx.x % 128]; };
  fence_async();
  cluster_arrive();
  cluster_wait();
  if (half != cluster_rank()) {
    UNROLL for (int j = 0; j < 32; ++j) shared.mailbox.send(half, inbox(j), total[j / 8][j % 8]);
    shared.mailbox.send(half, inbox(32), {best.x, best.y, mass.x, mass.y});
    return false;
  }
  if (threadIdx.x % 128 == 0) shared.mailbox.expect(33 * 128 * sizeof(float4));
  shared.mailbox.await_cluster();
  const float4 norm = inbox(32);
  const float2 top = {fmaxf(best.x, norm.x), fmaxf(best.y, norm.y)};
  const float2 a = {fast_exp2(best.x - top.x), fast_exp2(best.y - top.y)};
  const float2 b = {fast_exp2(norm.x - top.x), fast_exp2(norm.y - top.y)};
  mass = {a.x * mass.x + b.x * norm.z, a.y * mass.y + b.y * norm.w};
  best = top;
  UNROLL for (int j = 0; j < 32; ++j) {
    float4 &d = total[j / 8][j % 8], e = inbox(j);
    d = {a.x * d.x + b.x * e.x, a.x * d.y + b.x * e.y, a.y * d.z + b.y * e.z, a.y * d.w + b.y * e.w};
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(256, 1)
    attend_wide_kernel(const u16* queries, i64 row_stride, i64 head_stride, const u16* rotated_queries,
                       i64 rotated_row_stride, i64 rotated_head_stride, const u8* cache, const int* selection, u16* out,
                       i64 heads, i64 k, float scale, float* log_sums) {
  Shared& shared = shared_memory<Shared>();
  const int half = __shfl_sync(WARP, threadIdx.x / 128, 0), warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  const int head_blocks = cdiv(heads, HEADS), first_head = blockIdx.x / SPLITS % head_blocks * HEADS;
  const int own_head = 16 * warp + lane / 4, t = lane % 4, chunk = threadIdx.x % 8;
  const i64 row = blockIdx.x / SPLITS / head_blocks;
  auto slot_at = [&](int own_place) {
    const int place = (own_place / KEYS * SPLITS + blockIdx.x % SPLITS) * KEYS + own_place % KEYS;
    return place < k ? selection[row * k + place] : -1;
  };
  if (SPLITS > 1 && threadIdx.x == 0) shared.mailbox.open();
  begin();

  // Step 1: start copying the queries to shared memory, and count the tiles that hold a real slot.
  UNROLL for (int vector = threadIdx.x / 8; vector < HEADS; vector += 32) {
    const int head = min(first_head + vector, int(heads) - 1);
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      const u16* source = panel < LATENT / 64 ? queries + row * row_stride + head * head_stride + 64 * panel
                                              : rotated_queries + row * rotated_row_stride + head * rotated_head_stride;
      copy_async(&shared.queries[panel][swizzle(vector, chunk)], source + 8 * chunk, true);
    }
  }
  int end = 0;  // a short context leaves most of its selection empty
  UNROLL_4 for (int place = threadIdx.x; place < k; place += 256) end = slot_at(place) < 0 ? end : place + 1;
  int* ends = reinterpret_cast<int*>(shared.weights);
  end = __reduce_max_sync(WARP, end);
  if (lane == 0) ends[threadIdx.x / 32] = end;
  __syncthreads();
  const int tiles = __reduce_max_sync(WARP, cdiv(ends[lane % 8], KEYS));

  // Step 2: start on the first two tiles. BF16 keys are copied as they are, and FP8 keys pass through registers.
  auto slots_of = [&](int tile) {
    return int2{slot_at(tile * KEYS + threadIdx.x / 8), slot_at(tile * KEYS + 32 + threadIdx.x / 8)};
  };
  auto copy = [&](int tile, int2 slots) {
    UNROLL for (int i = 0; i < 2 && tile < tiles; ++i) {
      const int slot = i ? slots.y : slots.x, at = swizzle(32 * i + threadIdx.x / 8, chunk);
      const u8* source = cache + i64(slot) * SLOT_BYTES + 16 * chunk;
      UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        copy_async(&shared.keys[tile % 2][panel][at], source + 128 * panel, slot >= 0);
      }
    }
    commit_copies();
  };
  Part parts[2];
  auto load = [&](int2 slots) { parts[0].load(cache, slots.x), parts[1].load(cache, slots.y); };
  auto store = [&](int tile) {
    UNROLL for (int i = 0; i < 2; ++i) parts[i].store(shared.keys[tile % 2], 32 * i + threadIdx.x / 8);
  };
  if (FP8)
    commit_copies(), load(slots_of(0)), store(0), load(slots_of(1));
  else
    copy(0, slots_of(0)), copy(1, slots_of(1));

  // Step 3: the online softmax, one tile of keys at a time.
  float2 best = {-1e30f, -1e30f}, mass = {};  // finite, so that a tile without keys never computes inf - inf
  float4 total[4][8] = {};
  for (int tile = 0; tile < tiles; ++tile) {
    const int2 coming = slots_of(tile + 2);
    const int own_slot = slot_at(tile * KEYS + 32 * half + lane);
    await_copies<FP8 ? 0 : 1>();
    fence_async();
    __syncthreads();

    // Score this warpgroup's half of the keys, and meanwhile convert the next tile's if they are FP8.
    float4 scores[4];
    const u64 query = describe(shared.queries), keys = describe(shared.keys[tile % 2]);
    begin_wgmma();
    UNROLL for (int step = 0; step < 4 * PANELS; ++step) {
      const int at = step / 4 * (PANEL_BYTES / 16) + step % 4 * 2;
      wgmma_bf16(scores, query + at, keys + at + half * (PANEL_BYTES / 32), step > 0);
    }
    commit_wgmma();
    if (FP8) store(tile + 1), load(coming);
    await_wgmma<0>();
    pin(scores);

    // Mask the empty places, update the running maximum, and put the weights into shared memory.
    const u32 present = __ballot_sync(WARP, own_slot >= 0) >> 2 * t;
    float2 top = best;
    UNROLL for (int j = 0; j < 4; ++j) {
      const float left = present >> 8 * j & 1 ? 0 : -INF, right = present >> 8 * j & 2 ? 0 : -INF;
      float4& s = scores[j];
      s = {s.x * scale + left, s.y * scale + right, s.z * scale + left, s.w * scale + right};
      top = {fmaxf(top.x, fmaxf(s.x, s.y)), fmaxf(top.y, fmaxf(s.z, s.w))};
    }
    top = reduce(shared, top, [](float a, float b) { return fmaxf(a, b); });
    const float2 decay = {fast_exp2(best.x - top.x), fast_exp2(best.y - top.y)};
    best = top, mass = {mass.x * decay.x, mass.y * decay.y};
    UNROLL for (int j = 0; j < 4; ++j) {
      auto weigh = [&](int head, float left, float right) {
        left = fast_exp2(left), right = fast_exp2(right);
        reinterpret_cast<u32*>(&shared.weights[swizzle(head, 4 * half + j)])[t] = pack_bf16(left, right);
        return left + right;
      };
      mass.x += weigh(own_head, scores[j].x - best.x, scores[j].y - best.x);
      mass.y += weigh(own_head + 8, scores[j].z - best.y, scores[j].w - best.y);
    }
    UNROLL for (auto& panel : total) {
      UNROLL for (float4& d : panel) d = {d.x * decay.x, d.y * decay.x, d.z * decay.y, d.w * decay.y};
      pin(panel);
    }
    __syncthreads();

    // Add all of the tile's weighted keys to this warpgroup's half of the columns.
    uint4 weights[4];
    UNROLL for (int step = 0; step < 4; ++step) {
      weights[step] = load_matrices<false>(&shared.weights[swizzle(16 * warp + lane % 16, 2 * step + lane / 16)]);
    }
    begin_wgmma();
    UNROLL for (int i = 0; i < 16; ++i) {
      const int step = i / 4, panel = i % 4;
      wgmma_bf16(total[panel], weights[step], keys + (4 * half + panel) * (PANEL_BYTES / 16) + step * 128, true);
    }
    commit_wgmma();
    await_wgmma<0>();
    UNROLL for (auto& panel : total) pin(panel);
    if (!FP8) __syncthreads(), copy(tile + 2, coming);
  }

  // Step 4: merge the cluster's two splits if there are any, divide by the weights' sum, and write the result.
  await_copies<0>();  // the queries, if there was no tile
  mass = reduce(shared, mass, [](float a, float b) { return a + b; });
  if (SPLITS > 1 && !merge(shared, half, total, best, mass)) return;
  UNROLL for (int lower = 0; lower < 2; ++lower) {
    const int head = first_head + own_head + 8 * lower;
    const float sum = lower ? mass.y : mass.x, share = sum == 0 ? 0 : __fdividef(1, sum);
    if (LOG_SUMS && half == 0 && t == 0 && head < heads) {
      log_sums[row * heads + head] = log_sum(lower ? best.y : best.x, sum);
    }
    u32* pairs = reinterpret_cast<u32*>(out + (row * heads + head) * LATENT + 256 * half) + t;
    UNROLL for (int j = 0; j < 32; ++j) {
      const float4 d = total[j / 8][j % 8];
      if (head < heads) pairs[4 * j] = pack_bf16((lower ? d.z : d.x) * share, (lower ? d.w : d.y) * share);
    }
  }
}
