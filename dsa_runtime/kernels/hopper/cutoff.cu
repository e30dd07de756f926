// Where top-k and top-p cut a row of logits, by radix select. A cluster takes one row, and each of its blocks keeps a
// share of the row in shared memory.
//
// Both filters keep the best tokens up to some total weight. A token weighs 1 for top-k, and its probability for top-p.
// Histograms of the weights narrow an interval of keys that holds the cut. The weights are integers, so no sum depends
// on the order of the atomics or on the size of the cluster.
//
// Constants: CLUSTER, from 2 to 16; THREADS; REQUEST_BYTES, the size of a request's index.
#include "cluster.cuh"
#include "keys.cuh"

constexpr int BIN_BITS = 10;
constexpr int BINS = 1 << BIN_BITS;
constexpr int FINITE_KEY = 1 - INF_KEY;  // of the lowest finite logit
static_assert(BINS == 2 * THREADS && CLUSTER > 1 && CLUSTER <= 16);

// Over the lanes up to and including this one.
INLINE i64 running_sum(i64 x) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const i64 other = __shfl_up_sync(WARP, x, distance);
    if (threadIdx.x % 32 >= distance) x += other;
  }
  return x;
}

// The bin that holds the cut. A warp finds it in two steps: first its group of 32 bins, and then the bin.
struct Verdict {
  int bin;
  i64 wanted;  // the weight that is still missing after the higher bins
  i64 inside;  // the bin's own weight

  // Goes into one of 32 parts. Lane 0 has the weight of the highest part, and lane 31 that of the lowest.
  // If all together weigh too little, it takes the lowest.
  INLINE void descend(i64 weight, i64 running_weight) {
    const int chosen = min(__popc(__ballot_sync(WARP, running_weight < wanted)), 31);
    bin = 32 * bin + 31 - chosen;
    wanted -= __shfl_sync(WARP, running_weight - weight, chosen);
    inside = __shfl_sync(WARP, weight, chosen);
  }
};

// Where every block of the cluster sends its weights of 32 parts.
//
// The blocks send, and never read each other's memory. A barrier of the cluster that orders memory is slow, and behind
// one that does not, a read can overtake the other block's write.
struct Inbox {
  i64 weights[CLUSTER][32];
  Mailbox mailbox;

  INLINE void send(int rank, int part, i64 weight) { mailbox.send(rank, weights[cluster_rank()][part], weight); }

  // One warp waits for the n-th delivery, and each lane gets the cluster's weight of a part.
  INLINE i64 receive(int n, int part) {
    if (threadIdx.x == 0) mailbox.expect(sizeof(weights));
    mailbox.await_cluster(n);
    i64 sum = 0;
    UNROLL for (int rank = 0; rank < CLUSTER; ++rank) sum += weights[rank][part];
    return sum;
  }
};

struct alignas(16) Shared {
  // This block's histogram. Shared memory has no fast atomics of 64 bits.
  u32 low_words[BINS];
  u32 high_words[BINS];
  // No block can write to one of these too early, since it first needs this block's message to the other.
  Inbox groups;
  Inbox bins;
  Verdict verdict;
  Mailbox logits_mailbox;
};  // and then the block's share of the logits

// One block's part of a row.
struct Share {
  const float4* vectors;
  int count;
};

// The histogram of a whole row. All threads of the cluster must call `search` together.
struct Histogram {
  Shared& shared;
  int searches = 0;

  // All low words go first, so that the waits for their carries overlap.
  INLINE void add(const int (&bins)[4], const u64 (&weights)[4]) {
    u32 before[4] = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      if (u32(weights[i]) > 0) before[i] = atomicAdd(&shared.low_words[bins[i]], u32(weights[i]));
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 high = (weights[i] + before[i]) >> 32;
      if (high > 0) atomicAdd(&shared.high_words[bins[i]], high);
    }
  }

  // Adds the logits whose keys lie from `low` to `high`. Those never include a NaN.
  template <class Bin, class Weigh>
  INLINE void fill(const Share& share, int low, int high, Bin bin_of, Weigh weigh) {
    const auto is_inside = [&](float logit) { return (logit >= from_key(low)) & (logit <= from_key(high)); };
    ROLLED for (int index = threadIdx.x; index < share.count; index += THREADS) {
      const float4 vector = share.vectors[index];
      if (!(is_inside(vector.x) | is_inside(vector.y) | is_inside(vector.z) | is_inside(vector.w))) continue;
      int bins[4];
      u64 weights[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const float logit = word(vector, i);
        const float weight = weigh(logit);
        bins[i] = bin_of(logit);
        weights[i] = is_inside(logit) ? weight : 0;
      }
      add(bins, weights);
    }
  }

  INLINE void clear() {
    reinterpret_cast<uint2*>(shared.low_words)[threadIdx.x] = {};
    reinterpret_cast<uint2*>(shared.high_words)[threadIdx.x] = {};
  }

  INLINE i64 own_weight(int bin) const { return i64(shared.high_words[bin]) << 32 | shared.low_words[bin]; }

  // Sixteen lanes sum a group of bins, and each sends that to another block.
  INLINE void send_groups() {
    const int group = threadIdx.x / 16;
    const int rank = threadIdx.x % 16;
    i64 sum = own_weight(2 * threadIdx.x) + own_weight(2 * threadIdx.x + 1);
    UNROLL for (int lanes = 1; lanes < 16; lanes *= 2) sum += __shfl_xor_sync(WARP, sum, lanes);
    if (rank < CLUSTER) shared.groups.send(rank, group, sum);
  }

  // The first warp's part of a search.
  template <class Wanted>
  INLINE Verdict decide(Wanted wanted_of) {
    const int part = 31 - threadIdx.x;
    const i64 group_weight = shared.groups.receive(searches, part);
    const i64 running_weight = running_sum(group_weight);
    Verdict verdict = {.wanted = wanted_of(__shfl_sync(WARP, running_weight, 31))};
    verdict.descend(group_weight, running_weight);

    const i64 own = own_weight(32 * verdict.bin + part);
    UNROLL for (int rank = 0; rank < CLUSTER; ++rank) shared.bins.send(rank, part, own);
    const i64 bin_weight = shared.bins.receive(searches, part);
    verdict.descend(bin_weight, running_sum(bin_weight));
    return verdict;
  }

  // Finds the bin in which the weight, summed from the top, reaches wanted_of(all the weight). Empties the histogram.
  template <class Wanted>
  INLINE Verdict search(Wanted wanted_of) {
    __syncthreads();
    send_groups();
    if (threadIdx.x < 32) {
      const Verdict verdict = decide(wanted_of);
      if (threadIdx.x == 0) shared.verdict = verdict;
    }
    ++searches;
    __syncthreads();
    clear();
    __syncthreads();
    return shared.verdict;
  }
};

// The first histogram's bins. They have equal widths and end at the top logit, and the outer two take all beyond them.
// Bins of keys would crowd most logits into a few, whose atomics would then wait for each other.
struct Ruler {
  static constexpr float STEPS = 16;       // in one unit of a logit. It is a power of two, so that the edges are exact
  static constexpr float REACH = 0x1p17f;  // up to which a float can hold every edge
  int first_step;

  INLINE Ruler(float top) : first_step(__float2int_rd(fminf(fmaxf(top, -REACH), REACH) * STEPS) - (BINS - 1)) {}

  INLINE int bin(float logit) const {
    return min(max(__float2int_rd(logit * STEPS), first_step), first_step + BINS - 1) - first_step;
  }

  // The lowest key of a bin other than the first.
  INLINE int edge(int bin) const { return to_key((first_step + bin) / STEPS); }
};

// A key, from `low` up, that keeps the fewest best logits that weigh wanted_of(the weight of all from `low` up).
// It keeps all logits that tie with the last of them. Weights are rounded down, and must not fall as logits rise.
template <class Weigh, class Wanted>
INLINE int find_cutoff(Histogram& histogram, const Share& share, int low, float top, Weigh weigh, Wanted wanted_of) {
  int high = to_key(top);
  const Ruler ruler(top);
  histogram.fill(share, low, high, [&](float logit) { return ruler.bin(logit); }, weigh);
  Verdict verdict = histogram.search(wanted_of);
  if (verdict.bin > 0) low = max(low, ruler.edge(verdict.bin));
  if (verdict.bin < BINS - 1) high = ruler.edge(verdict.bin + 1) - 1;

  // It is done when the interval has only ties, or could not spare even its lightest possible logit.
  while (low < high && verdict.inside - verdict.wanted >= i64(weigh(from_key(low)))) {
    const u32 span = u32(high) - u32(low);
    const int shift = max(32 - __clz(span) - BIN_BITS, 0);
    const auto bin_of = [&](float logit) { return (u32(to_key(logit)) - u32(low)) >> shift; };
    histogram.fill(share, low, high, bin_of, weigh);
    verdict = histogram.search([&](i64) { return verdict.wanted; });
    const u32 offset = u32(verdict.bin) << shift;
    low = u32(low) + offset;
    high = u32(low) + min(span - offset, (1u << shift) - 1);
  }
  return low;
}

// A row's highest logit. The high word of each slice's best rank is a key.
INLINE float top_logit(const i64* bests, int slices) {
  int key = NAN_KEY;
  UNROLL_4 for (int slice = threadIdx.x % 32; slice < slices; slice += 32) key = max(key, int(bests[slice] >> 32));
  return from_key(__reduce_max_sync(WARP, key));
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    cutoff_kernel(const float* logits, i64 vocab, i64 share_size, const i64* bests, i64 slices,
                  const Index<REQUEST_BYTES>* requests, const float* temperatures, const i64* top_ks,
                  const float* top_ps, float* cutoffs) {
  Shared& shared = shared_memory<Shared>();
  const i64 row = blockIdx.x / CLUSTER;
  const bool writes_result = cluster_rank() == 0 && threadIdx.x == 0;

  // The previous kernel writes only the survey, and has itself waited for all else.
  const int request = requests[row];
  const float temperature = temperatures[request];
  const i64 top_k = top_ks[request];
  const float top_p = top_ps[request];
  if (!(temperature > 0 && (top_k > 0 || top_p < 1))) {
    begin();
    if (writes_result) cutoffs[row] = from_key(FINITE_KEY);
    return;
  }

  const i64 start = cluster_rank() * share_size;
  float4* vectors = reinterpret_cast<float4*>(&shared + 1);
  const Share share = {vectors, int(min(share_size, vocab - start) / 4)};
  if (threadIdx.x == 0) {
    shared.groups.mailbox.open();
    shared.bins.mailbox.open();
    shared.logits_mailbox.open();
  }
  Histogram histogram = {shared};
  histogram.clear();
  __syncthreads();
  cluster_arrive();
  cluster_wait();  // from here on, the other blocks take messages
  if (threadIdx.x == 0) {
    shared.logits_mailbox.expect(share.count * sizeof(float4));
    shared.logits_mailbox.fetch(vectors, logits + row * vocab + start, share.count * sizeof(float4));
  }
  begin();
  const float top = top_logit(bests + row * slices, slices);
  shared.logits_mailbox.await(0);

  int cutoff = FINITE_KEY;
  if (top_k > 0) {
    const auto one = [](float) { return 1.0f; };
    cutoff = find_cutoff(histogram, share, cutoff, top, one, [&](i64) { return top_k; });
  }
  if (top_p < 1) {
    const float sharpness = 1 / temperature;
    // In units of 2^-40 of the top token's. The maximum removes the NaN that an infinite logit gives.
    const auto mass = [&](float logit) { return fmaxf(fast_exp((logit - top) * sharpness), 0) * 0x1p40f; };
    const auto nucleus = [&](i64 total) { return max(__double2ll_ru(double(top_p) * total), 1ll); };
    cutoff = find_cutoff(histogram, share, cutoff, top, mass, nucleus);
  }
  cluster_arrive();
  if (writes_result) cutoffs[row] = from_key(cutoff);
  cluster_wait();  // until then this block's messages may be on their way
}
