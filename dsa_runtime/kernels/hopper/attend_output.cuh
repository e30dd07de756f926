// The results of attention, and how those for several ranges of the same vector's keys become one.
#pragma once
#include "attend_schedule.cuh"

constexpr float FLOOR = -1e30f;  // finite, so that a range without keys never computes inf - inf

// A softmax's sum, which is mass * 2^best.
struct alignas(8) Sum {
  float best;
  float mass;

  INLINE float share() const { return mass == 0 ? 0 : __fdividef(1, mass); }
};

// One vector's result in a whole warp, in BF16. A lane has the 16-byte chunks `lane` and `lane + 32`.
struct Result {
  uint4 chunks[2];
  Sum sum;

  static INLINE Result load(const u16* values, const Sum& sum) {
    const uint4* chunks = reinterpret_cast<const uint4*>(values) + threadIdx.x % 32;
    return {{chunks[0], chunks[32]}, sum};
  }
};

struct Output {
  u16* results;
  float* log_sums;  // or null

  INLINE void write(const Vectors& vectors, int vector, const Result& result) const {
    if (!vectors.exists(vector)) return;
    const int lane = threadIdx.x % 32;
    uint4* chunks = reinterpret_cast<uint4*>(results + vectors.index(vector) * LATENT);
    UNROLL for (int i = 0; i < 2; ++i) chunks[32 * i + lane] = result.chunks[i];
    if (log_sums && lane == 0) log_sums[vectors.index(vector)] = log_sum(result.sum.best, result.sum.mass);
  }
};

// The results of the stretches that are not whole jobs, for attend_merge.cu.
struct Partials {
  u16* results;  // [partials, VECTORS, LATENT]
  Sum* sums;     // [partials, VECTORS]
};

// The mean of result_of(0) to result_of(count - 1), in that order, each weighted by its sum.
template <class ResultOf>
INLINE Result merge(int count, ResultOf result_of) {
  constexpr int AT_ONCE = 4;  // all their loads start before the first is used
  Sum sum = {FLOOR, 0};
  float2 totals[2][4] = {};
  for (int first = 0; first < count; first += AT_ONCE) {
    Result results[AT_ONCE];
    UNROLL for (int n = 0; n < AT_ONCE; ++n) {
      results[n] = {{}, {FLOOR, 0}};
      if (first + n < count) results[n] = result_of(first + n);
    }
    float best = sum.best;
    UNROLL for (const Result& result : results) best = fmaxf(best, result.sum.best);
    const float decay = fast_exp2(sum.best - best);
    sum = {best, sum.mass * decay};
    UNROLL for (int j = 0; j < 8; ++j) {
      float2& total = totals[j / 4][j % 4];
      total = {total.x * decay, total.y * decay};
    }
    UNROLL for (const Result& result : results) {
      const float weight = fast_exp2(result.sum.best - best) * result.sum.mass;
      sum.mass += weight;
      UNROLL for (int j = 0; j < 8; ++j) {
        const float2 pair = unpack_bf16(word(result.chunks[j / 4], j % 4));
        float2& total = totals[j / 4][j % 4];
        total = {total.x + weight * pair.x, total.y + weight * pair.y};
      }
    }
  }
  auto pack = [share = sum.share()](float2 total) { return pack_bf16(total.x * share, total.y * share); };
  auto chunk = [&](const float2(&four)[4]) {
    return uint4{pack(four[0]), pack(four[1]), pack(four[2]), pack(four[3])};
  };
  return {{chunk(totals[0]), chunk(totals[1])}, sum};
}
