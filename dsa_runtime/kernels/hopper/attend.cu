// Sparse attention for 8 or 16 heads at a time, with keys on the long side of the MMA.
//
// A cluster shares one row's keys, and merges its results through shared memory. Four of a block's warps only request
// keys, since a request holds its warp for some 50 cycles. Each of the other four owns 128 of the latent's columns,
// which is one FP8 scale's worth. So a scale multiplies a key's score and its weight, never its values.
//
// The first `whole_rows` blocks each take a row alone, even in a cluster. So a launch can split only its last wave.
//
// Constants: FP8; ROPE, 64 or 0; OCTETS, the heads of a block over 8; KEYS, in a tile; SPLIT, if there is a cluster;
// LOG_SUMS, if those are written too.
#include "cluster.cuh"
#include "mma.cuh"

constexpr int THREADS = 256, STAGES = 2, LATENT = 512, STEPS = 8, SLABS = KEYS / 16;
constexpr int VALUE_BYTES = FP8 ? 512 : 1024, ROPE_AT = FP8 ? 528 : 1024, SLOT_BYTES = ROPE_AT + 2 * ROPE;
constexpr int PITCH = SLOT_BYTES | 16;  // an odd number of chunks, so that eight keys lie in different banks
constexpr float HEADROOM = 14;          // float16 weights reach 2^14, which leaves them their whole range

// What the blocks of a cluster send to the one that finishes some of the 32 steps of 16 columns.
struct Inbox {
  float4 totals[OCTETS][32][32];
  float4 norms[OCTETS][32][4];  // two heads' `best`, then their `mass`
};

struct alignas(16) Shared {
  u8 keys[STAGES][KEYS][PITCH];
  float4 scores[4][SLABS][OCTETS][32];  // each warp's share
  int2 ends[THREADS / 32];              // one past a warp's last key, and one of its slots
  Mailbox tiles[STAGES], results;
#if SPLIT
  Inbox inbox;
#endif
};  // and then the block's slots

// One warp's columns of eight heads' queries.
struct Query {
  uint2 latent[STEPS], rope;
  float2 unit = {1, 1};  // of heads 2 t and 2 t + 1

  INLINE void load(const u16* latent_row, const u16* rope_row, bool live) {
    const int warp = threadIdx.x / 32, t = threadIdx.x % 4;
    auto fragment = [&](const u16* at) {
      const u32* pairs = reinterpret_cast<const u32*>(at);
      return live ? uint2{pairs[t], pairs[t + 4]} : uint2{};
    };
    if (ROPE) rope = fragment(rope_row + 16 * warp);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const u16* at = latent_row + 128 * warp + 16 * step;
      // A lane gets four adjacent bytes of an FP8 key, so it takes the same four columns here.
      latent[step] = !FP8 ? fragment(at) : live ? reinterpret_cast<const uint2*>(at)[t] : uint2{};
    }
  }

  // e4m3 widens to float16 in one instruction, to bfloat16 in three. A power of two makes any query fit float16.
  INLINE void to_f16() {
    u32 largest = 0;
    UNROLL for (uint2 part : latent) largest = __vimax3_u16x2(largest, part.x & 0x7FFF7FFF, part.y & 0x7FFF7FFF);
    int exponent = max(max(largest >> 23, largest >> 7 & 255), 20u);
    UNROLL for (int lanes : {1, 2}) exponent = max(exponent, __shfl_xor_sync(WARP, exponent, lanes));
    const float up = __int_as_float(267 - exponent << 23), down = __int_as_float(exponent - 13 << 23);
    auto convert = [&](u32 pair) { return pack_f16(unpack_bf16(pair).x * up, unpack_bf16(pair).y * up); };
    UNROLL for (uint2& part : latent) part = {convert(part.x), convert(part.y)};
    unit = {__shfl_sync(WARP, down, threadIdx.x % 4 * 8), __shfl_sync(WARP, down, threadIdx.x % 4 * 8 + 4)};
  }
};

// The running softmax of heads 2 t and 2 t + 1, over one warp's columns.
struct Softmax {
  float2 best = {-1e30f, -1e30f};  // finite, so that a tile without keys never computes inf - inf
  float2 mass = {};
  float4 total[STEPS] = {};

  // Turns a tile's scores into the weights of its stored values.
  INLINE void weigh(float4 (&scores)[SLABS], const float2 (&scales)[SLABS], uint2 (&weights)[SLABS]) {
    float2 top = best;
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      // Counting a key's scale towards the maximum bounds weight times scale, which must fit float16.
      auto level = [](float scale) { return FP8 ? __log2f(fmaxf(fabsf(scale), 0x1p-60f)) - HEADROOM : 0; };
      const float upper = level(scales[slab].x), lower = level(scales[slab].y);
      const float4 s = scores[slab];
      top = {fmaxf(top.x, fmaxf(s.x + upper, s.z + lower)), fmaxf(top.y, fmaxf(s.y + upper, s.w + lower))};
    }
    UNROLL for (int lanes : {4, 8, 16}) {
      top = {fmaxf(top.x, __shfl_xor_sync(WARP, top.x, lanes)), fmaxf(top.y, __shfl_xor_sync(WARP, top.y, lanes))};
    }
    const float2 decay = {fast_exp2(best.x - top.x), fast_exp2(best.y - top.y)};
    best = top, mass = {mass.x * decay.x, mass.y * decay.y};
    UNROLL for (float4& d : total) d = {d.x * decay.x, d.y * decay.y, d.z * decay.x, d.w * decay.y};
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      auto key = [&](float first, float second, float scale) {
        first = fast_exp2(first - best.x), second = fast_exp2(second - best.y);
        mass.x += first, mass.y += second;
        return transpose(FP8 ? pack_f16(first * scale, second * scale) : pack_bf16(first, second));
      };
      const float4 s = scores[slab];
      weights[slab] = {key(s.x, s.y, scales[slab].x), key(s.z, s.w, scales[slab].y)};
    }
  }
};

INLINE void await_scores() { asm volatile("barrier.sync 1, 128;" ::: "memory"); }      // the four warps that compute
INLINE void await_free_stage() { asm volatile("barrier.sync 2, 256;" ::: "memory"); }  // all eight, from two places

// A quarter of a tile. An empty place gets a key that the row has anyway, since a weight of zero would keep a NaN.
INLINE void request(Shared& shared, int stage, int quarter, const u8* cache, const int* slots, int filler) {
  if (quarter == 0) shared.tiles[stage].expect(KEYS * SLOT_BYTES);
  int key_slots[KEYS / 4];
  UNROLL for (int i = 0; i < KEYS / 4; ++i) key_slots[i] = slots[quarter * (KEYS / 4) + i];
  UNROLL for (int i = 0; i < KEYS / 4; ++i) {
    const u8* source = cache + i64(key_slots[i] < 0 ? filler : key_slots[i]) * SLOT_BYTES;
    shared.tiles[stage].fetch(shared.keys[stage][quarter * (KEYS / 4) + i], source, SLOT_BYTES);
  }
}

// Calls use(step, operand) for the warp's columns of 16 keys. Transposed, the operand has a row for each column.
template <bool TRANSPOSED, class Use>
INLINE void read_values(const u8* row, Use use) {
  row += threadIdx.x / 32 * (VALUE_BYTES / 4);
  UNROLL for (int i = 0; i < VALUE_BYTES / 128; ++i) {
    const uint4 m = load_matrices<TRANSPOSED>(row + 32 * i);
    if constexpr (FP8) {
      auto operand = [](u32 upper, u32 lower) {
        // Bytes were transposed in pairs, so a word holds two columns of two keys.
        if (TRANSPOSED) upper = __byte_perm(upper, 0, 0x3120), lower = __byte_perm(lower, 0, 0x3120);
        const uint2 a = widen(upper), b = widen(lower);
        return TRANSPOSED ? uint4{a.x, a.y, b.x, b.y} : uint4{a.x, b.x, a.y, b.y};
      };
      use(2 * i, operand(m.x, m.y));
      use(2 * i + 1, operand(m.z, m.w));
    } else {
      use(i, TRANSPOSED ? uint4{m.x, m.z, m.y, m.w} : m);
    }
  }
}

INLINE void multiply(float4& total, uint4 a, uint2 b) { FP8 ? mma_f16(total, a, b) : mma_bf16(total, a, b); }

// Writes a lane's share of 16 columns of eight heads, of which `heads` exist.
INLINE void write(u16* out, int heads, float4 total, float2 mass) {
  const int g = threadIdx.x % 32 / 4, head = threadIdx.x % 4 * 2;
  auto one = [&](int head, float upper, float lower, float mass) {
    const float share = mass == 0 ? 0 : __fdividef(1, mass);
    const u32 pair = pack_bf16(upper * share, lower * share);
    if (head >= heads) return;
    if (FP8) reinterpret_cast<u32*>(out + head * LATENT)[g] = pair;
    if (!FP8) out[head * LATENT + g] = pair, out[head * LATENT + g + 8] = pair >> 16;
  };
  one(head, total.x, total.z, mass.x);
  one(head + 1, total.y, total.w, mass.y);
}

// Writes the log-sum-exps of eight heads, of which `heads` exist. Every warp has them, so only one calls this.
INLINE void write_log_sums(float* log_sums, int heads, float2 best, float2 mass) {
  const int lane = threadIdx.x % 32, head = 2 * lane;
  if (lane >= 4) return;
  if (head < heads) log_sums[head] = log_sum(best.x, mass.x);
  if (head + 1 < heads) log_sums[head + 1] = log_sum(best.y, mass.y);
}

INLINE void merge(const Softmax (&warp_softmax)[OCTETS], Mailbox& mailbox, Inbox& inbox, u16* out, float* log_sums,
                  int heads) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, splits = cluster_size(), rank = cluster_rank();
  const int shift = __ffs(splits) - 1, share = 32 >> shift;
  cluster_wait();
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    const Softmax& s = warp_softmax[octet];
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const int unit = warp * STEPS + step, place = (unit & share - 1) * splits + rank;
      const int owner = unit >> 5 - shift;
      mailbox.send(owner, inbox.totals[octet][place][lane], s.total[step]);
      if (lane < 4) mailbox.send(owner, inbox.norms[octet][place][lane], {s.best.x, s.best.y, s.mass.x, s.mass.y});
    }
  }
  if (threadIdx.x == 0) mailbox.expect(sizeof(Inbox));
  mailbox.await_cluster();
  for (int job = warp; job < OCTETS * share; job += 4) {
    const int octet = job % OCTETS, unit = job / OCTETS;
    float2 best = {-INF, -INF}, mass = {};
    float4 total = {};
    UNROLL_4 for (int from = 0; from < splits; ++from) {
      const float4 norm = inbox.norms[octet][unit * splits + from][lane % 4];
      best = {fmaxf(best.x, norm.x), fmaxf(best.y, norm.y)};
    }
    UNROLL_4 for (int from = 0; from < splits; ++from) {
      const float4 norm = inbox.norms[octet][unit * splits + from][lane % 4];
      const float4 d = inbox.totals[octet][unit * splits + from][lane];
      const float a = fast_exp2(norm.x - best.x), b = fast_exp2(norm.y - best.y);
      mass = {mass.x + a * norm.z, mass.y + b * norm.w};
      total = {total.x + a * d.x, total.y + b * d.y, total.z + a * d.z, total.w + b * d.w};
    }
    write(out + 8 * octet * LATENT + 16 * (rank * share + unit), heads - 8 * octet, total, mass);
    if (LOG_SUMS && rank == 0 && unit == 0) write_log_sums(log_sums + 8 * octet, heads - 8 * octet, best, mass);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, OCTETS == 1 ? 2 : 1)
    attend_kernel(const u16* queries, i64 row_stride, i64 head_stride, const u16* rotated_queries,
                  i64 rotated_row_stride, i64 rotated_head_stride, const u8* cache, const int* selection, u16* out,
                  i64 heads, i64 k, float scale, float* log_sums, const int* union_lengths, i64 group_rows,
                  i64 whole_rows) {
  const int warp = __shfl_sync(WARP, threadIdx.x / 32, 0), lane = threadIdx.x % 32, g = lane / 4;
  const bool is_split = SPLIT && blockIdx.x >= u32(whole_rows);
  const int splits = is_split ? cluster_size() : 1, rank = is_split ? cluster_rank() : 0;
  const int job = is_split ? int(whole_rows) + (blockIdx.x - int(whole_rows)) / splits : blockIdx.x;
  const int head_blocks = cdiv(heads, 8 * OCTETS), first_head = job % head_blocks * 8 * OCTETS;
  const i64 row = job / head_blocks;
  Shared& shared = shared_memory<Shared>();
  int* slots = reinterpret_cast<int*>(&shared + 1);
  if (SPLIT && !is_split) slots -= sizeof(Inbox) / sizeof(int);  // it has more of them, and needs no inbox
  // Tiles are dealt out in turn, since a short context fills only the first ones.
  const int span = cdiv(cdiv(k, KEYS), splits) * KEYS;
  if (threadIdx.x <= STAGES) (threadIdx.x < STAGES ? shared.tiles[threadIdx.x] : shared.results).open();
  if (is_split) cluster_arrive();
  begin();
  if (union_lengths && union_lengths[int(row) / int(group_rows)] != -1) {  // another kernel takes this row group
    if (is_split) cluster_wait();
    return;
  }

  // Step 1: load the queries into the registers of the four warps that compute.
  Query query[OCTETS];
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    const int head = first_head + 8 * octet + g;
    query[octet].load(queries + row * row_stride + head * head_stride,
                      rotated_queries + row * rotated_row_stride + head * rotated_head_stride,
                      warp < 4 && head < heads);
  }
  // Step 2: copy this block's slots to shared memory, and find where the last real one is.
  int2 end = {};
  for (int start = threadIdx.x; start < span; start += 4 * THREADS) {
    int found[4];
    UNROLL for (int n = 0; n < 4; ++n) {
      const int i = start + n * THREADS, place = (i / KEYS * splits + rank) * KEYS + i % KEYS;
      found[n] = place < k ? selection[row * k + place] : -1;
    }
    UNROLL for (int n = 0; n < 4; ++n) {
      const int i = start + n * THREADS;
      if (i < span) slots[i] = found[n];
      if (found[n] >= 0) end = {i + 1, found[n]};
    }
  }
  end = {__reduce_max_sync(WARP, end.x), __reduce_max_sync(WARP, end.y)};
  if (lane == 0) shared.ends[warp] = end;
  __syncthreads();
  UNROLL for (int2 other : shared.ends) end = {max(end.x, other.x), max(end.y, other.y)};
  const int tiles = cdiv(end.x, KEYS);

  // Step 3: the other four warps only request keys, each tile as soon as a stage is free.
  if (warp >= 4) {
    for (int tile = 0; tile < tiles + STAGES; ++tile) {
      if (tile >= STAGES) await_free_stage();
      if (tile < tiles && is_elected()) request(shared, tile % STAGES, warp - 4, cache, slots + tile * KEYS, end.y);
    }
    if (is_split) cluster_wait();
    return;
  }
  UNROLL for (Query& q : query) if (FP8) q.to_f16();

  // Step 4: the online softmax, one tile of keys at a time.
  Softmax softmax[OCTETS];
  for (int tile = 0; tile < tiles; ++tile) {
    const auto& keys = shared.keys[tile % STAGES];
    auto matrix_row = [&](int slab) { return &keys[16 * slab + lane % 16][lane / 16 * 16]; };
    shared.tiles[tile % STAGES].await(tile / STAGES);

    // Each warp scores the keys on its own 128 latent columns, and on its part of the rotated ones.
    float2 scales[SLABS];  // of keys g and g + 8
    float4 shares[SLABS][OCTETS];
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      const int key = 16 * slab + g;
      auto scale_of = [&](int key) { return FP8 ? reinterpret_cast<const float*>(&keys[key][512])[warp] : 1; };
      auto floor_of = [&](int key) { return slots[tile * KEYS + key] < 0 ? -INF : 0; };
      const float2 s = scales[slab] = {scale_of(key), scale_of(key + 8)}, floor = {floor_of(key), floor_of(key + 8)};
      float4 dots[OCTETS] = {};
      read_values<false>(matrix_row(slab), [&](int step, uint4 a) {
        UNROLL for (int octet = 0; octet < OCTETS; ++octet) multiply(dots[octet], a, query[octet].latent[step]);
      });
      const uint4 rotated = ROPE ? load_matrices<false>(matrix_row(slab) + ROPE_AT + 32 * warp) : uint4{};
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        const float2 unit = query[octet].unit;
        const float4 d = dots[octet];
        float4 r = {};
        if (ROPE) mma_bf16(r, rotated, query[octet].rope);
        shares[slab][octet] = {
            (d.x * unit.x * s.x + r.x) * scale + floor.x, (d.y * unit.y * s.x + r.y) * scale + floor.x,
            (d.z * unit.x * s.y + r.z) * scale + floor.y, (d.w * unit.y * s.y + r.w) * scale + floor.y};
      }
    }
    // The four warps exchange their partial scores through shared memory.
    UNROLL for (int i = 0; i < SLABS * OCTETS; ++i) {
      shared.scores[warp][i / OCTETS][i % OCTETS][lane] = shares[i / OCTETS][i % OCTETS];
    }
    await_scores();

    // Each warp sums them, and turns the whole scores into weights.
    uint2 weights[OCTETS][SLABS];
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      float4 scores[SLABS];
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        float4& s = scores[slab] = shares[slab][octet];
        UNROLL for (int other = 1; other < 4; ++other) {
          const float4 d = shared.scores[warp ^ other][slab][octet][lane];
          s = {s.x + d.x, s.y + d.y, s.z + d.z, s.w + d.w};
        }
      }
      softmax[octet].weigh(scores, scales, weights[octet]);
    }
    // It adds the weighted keys to its own columns of the result, and then frees the stage.
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      read_values<true>(matrix_row(slab), [&](int step, uint4 a) {
        UNROLL for (int octet = 0; octet < OCTETS; ++octet)
            multiply(softmax[octet].total[step], a, weights[octet][slab]);
      });
    }
    fence_async();
    await_free_stage();
  }

  // Step 5: sum the weights over the lanes, merge the cluster's splits if there are any, and write the result.
  out += (row * heads + first_head) * LATENT;
  if (LOG_SUMS) log_sums += row * heads + first_head;
  UNROLL for (Softmax& s : softmax) {
    UNROLL for (int lanes : {4, 8, 16}) {
      s.mass = {s.mass.x + __shfl_xor_sync(WARP, s.mass.x, lanes), s.mass.y + __shfl_xor_sync(WARP, s.mass.y, lanes)};
    }
  }
#if SPLIT
  if (is_split) return merge(softmax, shared.results, shared.inbox, out, log_sums, heads - first_head);
#endif
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    UNROLL for (int step = 0; step < STEPS; ++step) {
      u16* at = out + 8 * octet * LATENT + 16 * (warp * STEPS + step);
      write(at, heads - first_head - 8 * octet, softmax[octet].total[step], softmax[octet].mass);
    }
    if (LOG_SUMS && warp == 0) {
      write_log_sums(log_sums + 8 * octet, heads - first_head - 8 * octet, softmax[octet].best, softmax[octet].mass);
    }
  }
}
