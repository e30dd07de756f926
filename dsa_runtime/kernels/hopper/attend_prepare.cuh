// How attend_wide.cu puts a job's queries into shared memory.
//
// For FP8 keys, a BF16 query becomes the sum of two FP8 vectors, which the tensor cores multiply with the keys as they
// are. The high one is e4m3 and takes four of the eight significant bits. What it leaves needs three bits and a sign,
// and so fits e5m2. That is exact for every column within 2^-13 of the vector's largest.
#pragma once
#include "attend_block.cuh"

struct Strided {
  const u16* values;
  i64 row_stride;
  i64 head_stride;

  INLINE const u16* of(const Vectors& vectors, int vector) const {
    return values + vectors.row(vector) * row_stride + vectors.head(vector) * head_stride;
  }
};

struct Queries {
  Strided latent;
  Strided rotated;
  float scale;  // gives scores in base 2

  // A warpgroup starts a job's queries on their way to L2.
  INLINE void prefetch_job(const Vectors& vectors) const {
    const u32 thread = here(threadIdx.x) % 128;
    const int vector = thread / 2 % VECTORS;
    const int half = thread % 2;
    if (vectors.exists(vector)) {
      UNROLL for (int line = 0; line < 4; ++line) prefetch_line(latent.of(vectors, vector) + 256 * half + 64 * line);
      if (ROPE && half) prefetch_line(rotated.of(vectors, vector));
    }
    __syncwarp();
  }
};

// Two pairs of float16 as four e4m3 values, and the four e5m2 values that those leave. An e5m2 value is the upper byte
// of a float16.
INLINE uint2 split_in_two(u32 first, u32 second) {
  const u32 high = narrow(first, second);
  const uint2 taken = widen(high);
  return {high, __byte_perm(subtract_f16(first, taken.x), subtract_f16(second, taken.y), 0x7531)};
}

// An eighth of one vector: eight of every 64 columns. A warp holds four vectors.
struct QueryPart {
  static constexpr int LATENT_CHUNKS = LATENT / 64;
  u32 eighth;
  uint4 chunks[PANELS];

  // A vector that does not exist gets the job's first one. Its results are not written.
  INLINE void load(const Queries& queries, const Vectors& vectors, int vector) {
    if (!vectors.exists(vector)) vector = 0;
    const uint4* latent = reinterpret_cast<const uint4*>(queries.latent.of(vectors, vector)) + eighth;
    const uint4* rotated = reinterpret_cast<const uint4*>(queries.rotated.of(vectors, vector)) + eighth;
    UNROLL for (int i = 0; i < PANELS; ++i) chunks[i] = i < LATENT_CHUNKS ? latent[8 * i] : *rotated;
  }

  template <class Type>
  static INLINE Type& in_panel(Shared& shared, int panel, u32 vector, u32 byte) {
    return reinterpret_cast<Type&>(shared.queries[panel][vector * 128 + (byte ^ vector % 8 * 16)]);
  }

#if FP8
  // Of BF16, with its bias. It is 255 for an infinity or a NaN.
  INLINE int largest_exponent(int first, int end) const {
    uint4 largest = first < end ? chunks[first] : uint4{};
    UNROLL for (int i = first + 1; i < end; ++i) {
      const uint4 c = chunks[i];
      largest = {larger_bf16(largest.x, c.x), larger_bf16(largest.y, c.y), larger_bf16(largest.z, c.z),
                 larger_bf16(largest.w, c.w)};
    }
    const u32 pair = larger_bf16(larger_bf16(largest.x, largest.y), larger_bf16(largest.z, largest.w));
    return max(pair >> 23 & 255, pair >> 7 & 255);
  }

  // Panels 0 to 3 take the high parts of the four groups, and 4 to 7 the low parts.
  INLINE void store(Shared& shared, int vector, u32 stretch, float scale) const {
    // A power of two brings the largest latent column to between 128 and 256. The rotated columns stay BF16 and take
    // the same power, so they limit it only if they are far larger.
    int exponent = max(largest_exponent(0, LATENT_CHUNKS), largest_exponent(LATENT_CHUNKS, PANELS) - 60);
    exponent = max(exponent, 20);
    UNROLL for (int lanes : {1, 2, 4}) exponent = max(exponent, __shfl_xor_sync(WARP, exponent, lanes));
    const int excess = exponent - 127 - 7;
    // The unit must be positive, so that a masked score stays -inf. e4m3 has no infinity, so NaN stands for it.
    const float unit = fmaxf(fabsf(scale) * power_of_two(excess), power_of_two(-126));
    const float factor = exponent == 255 ? INF - INF : copysignf(power_of_two(-excess), scale);
    if (eighth == 0) shared.units[stretch % (STAGES + 1)][vector] = unit;

    auto scaled = [factors = pack_bf16(factor, factor)](u32 pair) { return multiply_bf16(pair, factors); };
    auto half = [&](u32 pair) {
      const float2 values = unpack_bf16(scaled(pair));
      return pack_f16(values.x, values.y);
    };
    UNROLL for (int i = 0; i < LATENT_CHUNKS; ++i) {
      const uint4 c = chunks[i];
      const uint2 first = split_in_two(half(c.x), half(c.y));
      const uint2 second = split_in_two(half(c.z), half(c.w));
      const u32 byte = i % 2 * 64 + 8 * eighth;
      in_panel<uint2>(shared, i / 2, vector, byte) = {first.x, second.x};
      in_panel<uint2>(shared, GROUPS + i / 2, vector, byte) = {first.y, second.y};
    }
#if ROPE
    const uint4 c = chunks[LATENT_CHUNKS];
    in_panel<uint4>(shared, LATENT_CHUNKS, vector, 16 * eighth) = {scaled(c.x), scaled(c.y), scaled(c.z), scaled(c.w)};
#endif
  }
#else
  INLINE void store(Shared& shared, int vector, u32, float) const {
    UNROLL for (int i = 0; i < PANELS; ++i) in_panel<uint4>(shared, i, vector, 16 * eighth) = chunks[i];
  }
#endif
};

// WARPS warps prepare the queries for the block's stretch of that number. They call `await_room` before their first
// store. A barrier must follow.
template <int WARPS, class AwaitRoom>
INLINE void prepare(Shared& shared, const Queries& queries, const Vectors& vectors, u32 stretch, AwaitRoom await_room) {
  constexpr int AT_ONCE = 4 * WARPS;  // vectors
  const u32 thread = here(threadIdx.x) % (32 * WARPS);
  QueryPart next = {thread % 8};
  next.load(queries, vectors, thread / 8);
  await_room();
  ROLLED for (int first = 0; first < VECTORS; first += AT_ONCE) {
    const QueryPart part = next;
    const int vector = first + thread / 8;
    if (first + AT_ONCE < VECTORS) next.load(queries, vectors, vector + AT_ONCE);
    part.store(shared, vector, stretch, queries.scale);
  }
  fence_async();
}
