// Exact, canonical top-k. A cluster takes one row, and each of its blocks a slice.
//
// Histograms narrow an interval of keys that holds the cut, until it has few enough scores to rank them one against
// another, or only equal ones. The first histogram is laid around a guess from a sample, so it is usually the only one.
// A bad guess costs further passes and nothing else. Winners are marked in a bitmap, which keeps them in order.
//
// Constants: CLUSTER; THREADS; BATCH, the vectors of four scores that a thread loads at once; POOL, the
// tokens that a score stands for. A winner gives the slots of them all, and the tokens of an unfinished pool follow.
// REQUEST_BYTES and LENGTH_BYTES are the sizes of those indices.
#include "cluster.cuh"
#include "keys.cuh"

constexpr int BIN_BITS = 10, BINS = 1 << BIN_BITS, PASSES = 5, FEW = 256;
constexpr u32 SURE = 0x0F0F0F0F;  // a vector's byte of marks has a bit for each sure winner, then one for each tie
static_assert(4 * THREADS >= BINS && 16 * POOL <= PAGE);

// 1 or 0.
INLINE float at_least(float x, float bound) {
  asm("set.ge.f32.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}

INLINE int own_rank() { return CLUSTER == 1 ? 0 : cluster_rank(); }

// A number of scores, and how many of them lie in the slices before this block's.
struct Count {
  int all, earlier;
};

// The bin that holds the cut.
struct Verdict {
  int bin;
  Count above, inside;

  // Goes into one of 32 parts of the bin. count(rank, part) is that block's number of scores in a part.
  template <class Counter>
  INLINE void descend(int wanted, Counter count) {
    const int lane = threadIdx.x % 32, part = 32 * bin + 31 - lane;
    int counts[CLUSTER];
    UNROLL for (int rank = 0; rank < CLUSTER; ++rank) counts[rank] = count(rank, part);
    Count lane_count = {};
    UNROLL for (int rank = 0; rank < CLUSTER; ++rank) {
      lane_count.all += counts[rank], lane_count.earlier += rank < own_rank() ? counts[rank] : 0;
    }
    const int chosen = __popc(__ballot_sync(WARP, above.all + running_sum(lane_count.all) < wanted));
    bin = 32 * bin + 31 - chosen;
    above.all += __reduce_add_sync(WARP, lane < chosen ? lane_count.all : 0);
    above.earlier += CLUSTER == 1 ? 0 : __reduce_add_sync(WARP, lane < chosen ? lane_count.earlier : 0);
    inside = {__shfl_sync(WARP, lane_count.all, chosen), __shfl_sync(WARP, lane_count.earlier, chosen)};
  }
};

struct alignas(16) Histogram {
  int bins[BINS + 4];       // one more catches what lies above the rest
  int coarse[CLUSTER][32];  // every block's sums of 32 bins
  Mailbox mailbox;

  INLINE void count(u32 bin) { asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(shared_address(bins) + 4 * bin)); }

  // Finds the `wanted`-th best of the scores that the cluster has counted.
  INLINE Verdict search(int wanted, Verdict& result) {
    __syncthreads();
    if (threadIdx.x == 0) bins[BINS - 1] += bins[BINS];
    __syncthreads();  // other blocks read the bins once the sums reach them
    if (threadIdx.x < BINS / 4) {
      const int4 four = reinterpret_cast<const int4*>(bins)[threadIdx.x];
      int sum = four.x + four.y + four.z + four.w;
      UNROLL for (int lanes : {1, 2, 4}) sum += __shfl_xor_sync(WARP, sum, lanes);
      int& place = coarse[own_rank()][threadIdx.x / 8];
      if (CLUSTER == 1 && threadIdx.x % 8 == 0) place = sum;
      if (CLUSTER > 1) UNROLL for (int to = threadIdx.x % 8; to < CLUSTER; to += 8) mailbox.send(to, place, sum);
    }
    if (CLUSTER == 1) __syncthreads();
    if (threadIdx.x < 32) {
      if (CLUSTER > 1 && threadIdx.x == 0) mailbox.expect(sizeof(coarse));
      if (CLUSTER > 1) mailbox.await_cluster();
      Verdict verdict = {};
      verdict.descend(wanted, [&](int rank, int part) { return coarse[rank][part]; });
      verdict.descend(wanted, [&](int rank, int bin) { return CLUSTER == 1 ? bins[bin] : read_from(rank, bins[bin]); });
      if (threadIdx.x == 0) result = verdict;
    }
    __syncthreads();
    return result;
  }
};

struct Shared {
  Histogram histograms[PASSES];
  i64 rivals[FEW];  // a key, then the complement of its position, so that the larger wins
  Mailbox mailbox;
  int2 warp_sums[32];
  Verdict verdict;
  int own_rivals, earlier_winners;
};  // and then the marks

// One block's part of a row. Its first batch stays in registers, and the rest is read again for every pass.
struct Slice {
  const float* row;
  int prefix, end, start, words;  // a word of marks stands for 16 scores
  u64 ancestors;
  float4 held[BATCH];

  INLINE Slice(const float* row, int prefix, u64 ancestors)
      : row(row), prefix(prefix), end(extent(prefix, ancestors)), ancestors(ancestors) {
    const int all_words = cdiv(end, 16), share = cdiv(all_words, CLUSTER);
    start = 16 * share * own_rank(), words = max(min(share, all_words - start / 16), 0);
    end = min(end, start + 16 * words);
  }

  INLINE int visible_before(int column) const {
    const int beyond = max(column - prefix, 0);
    return min(column, prefix) + __popcll(beyond < 64 ? ancestors & (1ull << beyond) - 1 : ancestors);
  }

  INLINE void load(float4 (&batch)[BATCH], int first) const {
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const int column = start + 4 * (first + i * THREADS + threadIdx.x);
      batch[i] = column < end ? *reinterpret_cast<const float4*>(row + column) : float4{};
    }
  }

  // Calls visit(vector, its scores, a bit for each that is visible). The others read as NaN.
  template <class Visit>
  INLINE void sweep(Visit visit) const {
    float4 batch[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) batch[i] = held[i];
    ROLLED for (int first = 0; first < 4 * words; first += BATCH * THREADS) {
      float4 next[BATCH];
      load(next, first + BATCH * THREADS);
      UNROLL for (int i = 0; i < BATCH; ++i) {
        const int vector = first + i * THREADS + threadIdx.x, beyond = start + 4 * vector - prefix;
        if (vector >= 4 * words) break;
        float x[4] = {batch[i].x, batch[i].y, batch[i].z, batch[i].w};
        u32 visible = 15;
        if (beyond > -4) {
          asm volatile("");  // stays a branch, which few vectors take
          visible &= beyond < 0 ? ancestors << -beyond | (1 << -beyond) - 1 : beyond < 64 ? ancestors >> beyond : 0;
          UNROLL for (int j = 0; j < 4; ++j) x[j] = visible >> j & 1 ? x[j] : __int_as_float(0x7FFFFFFF);
        }
        visit(vector, x, visible);
      }
      UNROLL for (int i = 0; i < BATCH; ++i) batch[i] = next[i];
    }
  }
};

// Keys from `high` up win. So do the best `wanted` of the rivals, which lie from `low` up to there.
struct Cut {
  int low, high, wanted;
  int earlier_sure;
  Count rivals;

  INLINE u32 width() const { return u32(high) - u32(low); }
  INLINE bool is_tie() const { return width() == 1 || rivals.all == wanted; }

  INLINE int narrow(Shared& shared, int pass) {
    const Verdict verdict = shared.histograms[pass].search(wanted, shared.verdict);
    wanted -= verdict.above.all, earlier_sure += verdict.above.earlier, rivals = verdict.inside;
    return verdict.bin;
  }
};

// Bins of equal width around where the cut would lie if the scores were bell-shaped. The width is a power of two, so
// that the edges are exact.
struct Ruler {
  float step, origin, slope;

  INLINE Ruler(float sample, int visible, int k) {
    sample = fabsf(sample) < 1e18f ? sample : 0;
    const float anchor = __shfl_sync(WARP, sample, 0);
    float sum = sample - anchor, squares = __fmul_rn(sum, sum);  // never fused, or the lanes could disagree
    UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) {
      sum += __shfl_xor_sync(WARP, sum, lanes), squares += __shfl_xor_sync(WARP, squares, lanes);
    }
    const float mean = sum / 32, variance = fmaxf(squares / 32 - mean * mean, 1e-36f),
                spread = variance * rsqrtf(variance);
    const float odds = __log2f(visible - k) - __log2f(k), bottom = anchor + mean + spread * (0.2f * odds - 1.25f);
    const int exponent = min(__float_as_int(fmaxf(spread / 96, fabsf(bottom) * 0x1p-22f)) >> 23, 217);
    const float per_step = __int_as_float(254 - exponent << 23);
    step = __int_as_float(exponent << 23), slope = per_step / BINS;
    origin = floorf(fminf(fmaxf(bottom * per_step, -0x1p23f), 0x1p23f)) - 1;
  }

  // From 0, which NaN gives too, to BINS. Both products round down, so neither moves a score across an edge.
  INLINE u32 bin(float x) const {
    asm("fma.rm.sat.f32 %0, %0, %1, %2;" : "+f"(x) : "f"(slope), "f"(-origin / BINS));
    return __float_as_uint(__fmaf_rd(x, BINS, 0x1p23f)) - __float_as_uint(0x1p23f);
  }

  INLINE int edge(int bin) const {
    return bin == 0 ? NAN_KEY : bin == BINS ? INF_KEY + 1 : to_key((origin + bin) * step);
  }
};

INLINE Cut find_cut(Shared& shared, const Slice& slice, float sample, int visible, int k) {
  const Ruler ruler(sample, visible, k);
  slice.sweep([&](int, const float (&x)[4], u32) {
    UNROLL for (float score : x) shared.histograms[0].count(ruler.bin(score));
  });
  Cut cut = {.wanted = k};
  const int bin = cut.narrow(shared, 0);
  cut.low = ruler.edge(bin), cut.high = ruler.edge(bin + 1);
  // The first bin 0 also counted what is not visible.
  for (int pass = 1; (pass == 1 && bin == 0) || !(cut.is_tie() || cut.rivals.all <= FEW); ++pass) {
    const u32 width = cut.width(), shift = max(32 - __clz(width - 1) - BIN_BITS, 0);
    slice.sweep([&](int, const float (&x)[4], u32 visible) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const u32 offset = u32(to_key(x[j])) - u32(cut.low);
        shared.histograms[pass].count(offset < width && visible >> j & 1 ? offset >> shift : BINS + 1);
      }
    });
    const u32 offset = u32(cut.narrow(shared, pass)) << shift;
    cut.low += offset;
    cut.high = cut.low + min(width - offset, 1u << shift);
  }
  return cut;
}

// Marks sure winners and ties. Other rivals go to every block, and each marks those of its own that win.
INLINE void mark(Shared& shared, const Slice& slice, const Cut& cut, u32* marks) {
  const float low = from_key(cut.low), high = from_key(cut.high);
  const u32 all_sure = cut.high == NAN_KEY ? 15 : 0, all_rivals = cut.low == NAN_KEY ? 15 : 0;
  const bool is_tie = cut.is_tie();
  slice.sweep([&](int vector, const float (&x)[4], u32 visible) {
    float bits = 0x1p23f;  // summed in its mantissa, since the integer unit is the slower one
    UNROLL for (int j = 0; j < 4; ++j) bits += at_least(x[j], high) * (1 << j), bits += at_least(x[j], low) * (16 << j);
    const u32 sure = (__float_as_uint(bits) | all_sure) & visible;
    u32 rivals = (__float_as_uint(bits) >> 4 | all_rivals) & visible & ~sure;
    reinterpret_cast<u8*>(marks)[vector] = is_tie ? sure | rivals << 4 : sure;
    for (rivals = is_tie ? 0 : rivals; rivals; rivals &= rivals - 1) {
      const int j = __ffs(rivals) - 1, key = to_key(j == 0 ? x[0] : j == 1 ? x[1] : j == 2 ? x[2] : x[3]);
      const int place = cut.rivals.earlier + atomicAdd(&shared.own_rivals, 1);
      shared.rivals[place] = i64(key) << 32 | u32(~(slice.start + 4 * vector + j));
    }
  });
  __syncthreads();
  if (is_tie) return;
  const int count = cut.rivals.all, local_rivals = shared.own_rivals;
  if (CLUSTER > 1) {
    for (int i = threadIdx.x; i < local_rivals * CLUSTER; i += THREADS) {
      const i64& rival = shared.rivals[cut.rivals.earlier + i / CLUSTER];
      if (i % CLUSTER != own_rank()) shared.mailbox.send(i % CLUSTER, rival, rival);
    }
    if (threadIdx.x == 0) shared.mailbox.expect((count - local_rivals) * sizeof(i64));
    shared.mailbox.await_cluster();
  }
  // Four lanes rank a rival. Those of later slices do not matter here.
  const int relevant = cut.rivals.earlier + local_rivals;
  for (int first = threadIdx.x / 32 * 8; first < relevant; first += THREADS / 4) {
    const int place = first + threadIdx.x % 32 / 4;
    const i64 rival = shared.rivals[min(place, count - 1)];
    int better = 0;
    UNROLL_4 for (int other = threadIdx.x % 4; other < count; other += 4) better += shared.rivals[other] > rival;
    UNROLL for (int lanes : {1, 2}) better += __shfl_xor_sync(WARP, better, lanes);
    if (threadIdx.x % 4 > 0 || place >= relevant || better >= cut.wanted) continue;
    if (const int column = ~int(rival) - slice.start; column < 0)
      atomicAdd(&shared.earlier_winners, 1);
    else
      atomicOr(marks + column / 16, 1u << column % 16 / 4 * 8 + column % 4);
  }
  __syncthreads();
}

// A thread's adjacent words of marks.
struct Run {
  const int* pages;
  int start, first, end, first_slot;

  INLINE Run(const Slice& slice, const int* pages) : pages(pages), start(slice.start) {
    const int share = cdiv(slice.words, THREADS);
    first = threadIdx.x * share, end = min(first + share, slice.words);
    first_slot = slot_of(first);
  }

  INLINE int slot_of(int word) const {
    const u32 token = (start + 16 * word) * POOL;
    return pages && word < end ? pages[token / PAGE] * PAGE + token % PAGE : token;
  }

  // The slice's sure winners and its first `spare` ties.
  INLINE void write(Shared& shared, const u32* marks, int spare, int* out) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    int2 lane_marks = {};
    ROLLED for (int word = first; word < end; ++word) {
      lane_marks.x += __popc(marks[word] & SURE), lane_marks.y += __popc(marks[word] & ~SURE);
    }
    const int2 sums = {running_sum(lane_marks.x), running_sum(lane_marks.y)};
    if (lane == 31) shared.warp_sums[warp] = sums;
    __syncthreads();
    const int2 other = lane < warp ? shared.warp_sums[lane] : int2{};
    const int ties_before = sums.y - lane_marks.y + __reduce_add_sync(WARP, other.y);
    int place = sums.x - lane_marks.x + __reduce_add_sync(WARP, other.x) + min(ties_before, spare);
    spare -= ties_before;
    ROLLED for (int word = first, slot = first_slot, next; word < end; ++word, slot = next) {
      next = slot_of(word + 1);
      u32 winners = marks[word] & SURE;
      for (u32 ties = marks[word] >> 4 & SURE; ties && spare > 0; ties &= ties - 1, --spare) winners |= ties & -ties;
      winners = __byte_perm(winners | winners >> 4, 0, 0x4420);  // a bit for each column
      ROLLED for (; winners; winners &= winners - 1, ++place) {
        UNROLL for (int i = 0; i < POOL; ++i) out[place * POOL + i] = slot + (__ffs(winners) - 1) * POOL + i;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, THREADS == 1024 ? 1 : 2)
    topk_kernel(const float* scores, i64 stride, i64 width, const Index<LENGTH_BYTES>* lengths,
                const u64* all_ancestors, const int* page_table, i64 table_stride, const Index<REQUEST_BYTES>* requests,
                int* out, i64 k) {
  Shared& shared = shared_memory<Shared>();
  u32* marks = reinterpret_cast<u32*>(&shared + 1);
  const i64 row = blockIdx.x / CLUSTER;
  UNROLL for (Histogram& histogram : shared.histograms) {
    for (int i = threadIdx.x; i <= BINS / 4; i += THREADS) reinterpret_cast<int4*>(histogram.bins)[i] = {};
  }
  if (threadIdx.x == 0) shared.own_rivals = shared.earlier_winners = 0;
  if (CLUSTER > 1 && threadIdx.x <= PASSES) {
    (threadIdx.x < PASSES ? shared.histograms[threadIdx.x].mailbox : shared.mailbox).open();
  }
  if (CLUSTER > 1) cluster_arrive(), cluster_wait();
  __syncthreads();
  // With a page table the previous kernel wrote only the scores, and has itself waited for all else.
  const bool early = page_table;
  if (!early) begin();

  const int tokens = max(int(lengths[row]), 0), prefix = min(tokens / POOL, int(width));
  u64 ancestors = all_ancestors ? all_ancestors[row] : 0;
  if (page_table) page_table += requests[row] * table_stride;
  if (width - prefix < 64) ancestors &= (1ull << width - prefix) - 1;
  Slice slice(scores + row * stride, prefix, ancestors);
  const Run run(slice, page_table);
  if (early) begin();
  // Step 1: load the slice, and find the cut between the winners and the rest.
  const float sample = prefix ? scores[row * stride + (u64(prefix) * (2 * (threadIdx.x % 32) + 1) >> 6)] : 0;
  slice.load(slice.held, 0);
  const int visible = prefix + __popcll(ancestors);
  const Cut cut = visible > k ? find_cut(shared, slice, sample, visible, k)
                              : Cut{NAN_KEY, NAN_KEY, 0, slice.visible_before(slice.start), {}};
  if (CLUSTER > 1) cluster_arrive();
  // Step 2: mark the winners, and write them in order after those of the cluster's earlier blocks.
  mark(shared, slice, cut, marks);
  const int earlier_ties = cut.is_tie() ? min(cut.rivals.earlier, cut.wanted) : 0;
  const int places = k * POOL + POOL - 1, filled = min(visible, int(k)) * POOL;
  out += row * places;
  run.write(shared, marks, cut.wanted - earlier_ties,
            out + (cut.earlier_sure + earlier_ties + shared.earlier_winners) * POOL);
  // Step 3: the open pool's tokens follow, and -1 fills the rest.
  for (int i = own_rank() * THREADS + threadIdx.x; filled + i < places; i += CLUSTER * THREADS) {
    const int token = tokens / POOL * POOL + i;
    out[filled + i] = i < tokens % POOL ? page_table[token / PAGE] * PAGE + token % PAGE : -1;
  }
  if (CLUSTER > 1) cluster_wait();  // until then another block may be reading the histograms
}
