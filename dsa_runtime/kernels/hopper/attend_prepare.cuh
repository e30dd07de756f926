// The start of attend_wide.cu: its first eight warps put the queries into shared memory, and count the tiles.
#pragma once
#include "attend_block.cuh"

struct Queries {
  const u16* values;
  i64 row_stride;
  i64 head_stride;

  INLINE const u16* of(const Vectors& vectors, int vector) const {
    return values + vectors.row(vector) * row_stride + vectors.head(vector) * head_stride;
  }
};

// A quarter of one vector: 16 columns of each panel.
struct QueryPart {
  uint4 chunks[PANELS][2];

  INLINE void load(const Queries& latent, const Queries& rotated, const Vectors& vectors) {
    const int vector = threadIdx.x / 4;
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      const u16* columns = panel < LATENT / 64 ? latent.of(vectors, vector) + 64 * panel : rotated.of(vectors, vector);
      const uint4* source = reinterpret_cast<const uint4*>(columns) + threadIdx.x % 4 * 2;
      UNROLL for (int i = 0; i < 2; ++i) chunks[panel][i] = vectors.exists(vector) ? source[i] : uint4{};
    }
  }

  // Of BF16, with its bias.
  INLINE int largest_exponent(int first_panel, int end_panel) const {
    u32 largest = 0;
    UNROLL for (int i = 2 * first_panel; i < 2 * end_panel; ++i) {
      const uint4 c = chunks[i / 2][i % 2];
      largest = __vimax3_u16x2(largest, c.x & 0x7FFF7FFF, c.y & 0x7FFF7FFF);
      largest = __vimax3_u16x2(largest, c.z & 0x7FFF7FFF, c.w & 0x7FFF7FFF);
    }
    return max(largest >> 23, largest >> 7 & 255);
  }

  // e4m3 widens to float16 in one instruction, to bfloat16 in three. A power of two makes any query fit float16, and
  // this returns it. The latent columns also take the order in which the scorer's lanes get those of an FP8 key.
  INLINE float to_f16() {
    // The rotated columns stay BF16 and take the same power of two, so they limit it only if they are far larger.
    int exponent = max(largest_exponent(0, LATENT / 64), largest_exponent(LATENT / 64, PANELS) - 40);
    exponent = max(exponent, 20);
    UNROLL for (int lanes : {1, 2}) exponent = max(exponent, __shfl_xor_sync(WARP, exponent, lanes));
    const float up = __int_as_float(267 - exponent << 23);
    auto half = [&](u32 pair) { return pack_f16(unpack_bf16(pair).x * up, unpack_bf16(pair).y * up); };
    auto scaled = [&](u32 pair) { return multiply_bf16(pair, pack_bf16(up, up)); };
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      const uint4 a = chunks[panel][0], b = chunks[panel][1];
      if (panel < LATENT / 64) {
        chunks[panel][0] = {half(a.x), half(a.z), half(b.x), half(b.z)};
        chunks[panel][1] = {half(a.y), half(a.w), half(b.y), half(b.w)};
      } else {
        chunks[panel][0] = {scaled(a.x), scaled(a.y), scaled(a.z), scaled(a.w)};
        chunks[panel][1] = {scaled(b.x), scaled(b.y), scaled(b.z), scaled(b.w)};
      }
    }
    return __int_as_float(exponent - 13 << 23);
  }

  INLINE void store(Shared& shared) const {
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const int at = swizzle(threadIdx.x / 4, threadIdx.x % 4 * 2 + i);
        reinterpret_cast<uint4&>(shared.queries[panel][at]) = chunks[panel][i];
      }
    }
  }
};

// The block's tiles up to the last in which this warp finds a key. A short context leaves most of a selection empty.
INLINE int count_tiles(const KeyList& list) {
  if (UNION) return list.own_places() / KEYS;  // it has no gaps
  int tiles = 0;
  for (int start = threadIdx.x; start < list.own_places(); start += 8 * 256) {
    UNROLL for (int i = 0; i < 8; ++i) {
      if (list.at(start + 256 * i).mask) tiles = (start + 256 * i) / KEYS + 1;
    }
  }
  return __reduce_max_sync(WARP, tiles);
}

INLINE void prepare(Shared& shared, const Queries& latent, const Queries& rotated, const Vectors& vectors,
                    const KeyList& list) {
  QueryPart part;
  part.load(latent, rotated, vectors);
  const int tiles = count_tiles(list);
  if (threadIdx.x % 32 == 0) shared.tiles[threadIdx.x / 32] = tiles;
  if (threadIdx.x < VECTORS) shared.best[threadIdx.x] = FLOOR;
#if FP8
  const float unit = part.to_f16();
  if (threadIdx.x % 4 == 0) shared.units[threadIdx.x / 4] = unit;
#endif
  part.store(shared);
  fence_async();
  shared.prepared.arrive();
}
