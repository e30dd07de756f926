// The warpgroup of attend_wide.cu that scores each tile of keys.
//
// Lane 4 g + t of warp w has keys 16 w + g and 16 w + g + 8, and vectors 2 t and 2 t + 1 of every octet.
#pragma once
#include "attend_block.cuh"

INLINE float power_of_two(int exponent) { return __int_as_float(exponent + 127 << 23); }

// An FP8 key's four scales, split into a common 2^level and factors that keep its values within float16.
struct KeyScales {
  int level = 0;
  uint4 factors;  // each is a float16, twice

  INLINE explicit KeyScales(const u8* key) {
    if (!FP8) return;
    const float4 scales = *reinterpret_cast<const float4*>(key + SCALES_AT);
    const float largest = fmaxf(fmaxf(fabsf(scales.x), fabsf(scales.y)), fmaxf(fabsf(scales.z), fabsf(scales.w)));
    const int exponent = (__float_as_int(largest) >> 23) - 127;
    level = min(max(exponent, -50), 60) - 6;  // a factor is below 128, and a value at most 448
    auto factor = [&](float scale) { return pack_f16(scale * inverse(), scale * inverse()); };
    factors = {factor(scales.x), factor(scales.y), factor(scales.z), factor(scales.w)};
  }

  INLINE float unit() const { return power_of_two(level); }
  INLINE float inverse() const { return power_of_two(-level); }
};

// One step of FP8 keys as an operand, in units of 2^level. A lane gets four adjacent latent columns of each key.
INLINE uint4 key_operand(const uint4* stored, int step, const KeyScales& upper, const KeyScales& lower) {
  if (step < LATENT / 16) {
    const uint2 a = widen(bytes_of_step(stored, step).x), b = widen(bytes_of_step(stored, step).y);
    const u32 of_a = word(upper.factors, step / 8), of_b = word(lower.factors, step / 8);
    return {multiply_f16(a.x, of_a), multiply_f16(b.x, of_b), multiply_f16(a.y, of_a), multiply_f16(b.y, of_b)};
  }
  const uint4 m = stored[step];
  const u32 of_a = pack_bf16(upper.inverse(), upper.inverse()), of_b = pack_bf16(lower.inverse(), lower.inverse());
  return {multiply_bf16(m.x, of_a), multiply_bf16(m.y, of_b), multiply_bf16(m.z, of_a), multiply_bf16(m.w, of_b)};
}

// The products of a tile's keys with all vectors, in steps of 16 columns.
INLINE void score(float4 (&scores)[OCTETS], Shared& shared, const Tile& keys, const KeyScales& upper,
                  const KeyScales& lower) {
  constexpr int LATENT_STEPS = LATENT / 16, STEPS = LATENT_STEPS + ROPE / 16;
  const int lane = threadIdx.x % 32;
  const u8* lane_row = &keys[threadIdx.x / 32 % 4 * 16 + lane % 16][lane / 16 * 16];
  const Descriptor queries(shared.queries);
  uint4 stored[STEPS];
  auto load = [&](int step) {
    if (step >= LATENT_STEPS)
      stored[step] = load_matrices<false>(lane_row + ROPE_AT + 32 * (step - LATENT_STEPS));
    else if (!FP8 || step % 2 == 0)
      stored[step] = load_matrices<false>(lane_row + 16 * VALUE_BYTES * step);
  };
  auto operand = [&](int step) { return FP8 ? key_operand(stored, step, upper, lower) : stored[step]; };
  auto multiply_step = [&](int step, uint4 a) {
    const u64 columns = queries.after(step / 4 * PANEL_BYTES + step % 4 * 32);
    if (step < LATENT_STEPS)
      multiply(scores, a, columns, step > 0);
    else
      wgmma_bf16_by_rows(scores, a, columns, true);
  };
  constexpr int BATCH = FP8 && ROPE ? 4 : 2, DEPTH = 8 / BATCH - 1;  // eight operands are in flight
  run_wgmmas<STEPS, BATCH, DEPTH>(load, operand, multiply_step, [](int) {});
  pin(scores);
}

// Zeroes the keys that hold a NaN or an infinity, which a weight of zero would pass on to vectors that mask them.
// Such a key has no finite score. So the vectors that do attend to it still get their NaN, through its weight.
INLINE void clear_broken_key(const float4 (&scores)[OCTETS], bool is_lower, u8* key, KeyScales& scales) {
  bool has_finite = false;
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    const float4 s = scores[octet];
    has_finite |= fabsf(is_lower ? s.z : s.x) < INF;
    has_finite |= fabsf(is_lower ? s.w : s.y) < INF;
  }
  const int lane = threadIdx.x % 32;
  if (__ballot_sync(WARP, has_finite) >> lane / 4 * 4 & 15) return;
  ROLLED for (int chunk = lane % 4; chunk < LATENT * VALUE_BYTES / 16; chunk += 4) {
    reinterpret_cast<uint4*>(key)[chunk] = {};
  }
  scales.factors = {};
}

INLINE void apply_masks(float4 (&scores)[OCTETS], int2 masks) {
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    float4& s = scores[octet];
    if (!(masks.x >> octet & 1)) s.x = s.y = -INF;
    if (!(masks.y >> octet & 1)) s.z = s.w = -INF;
  }
}

// Waits for a tile and scores it. The scores are in base 2, but in each vector's unit, and -inf where they are masked.
// Returns the levels of the lane's two keys.
INLINE int2 score_tile(float4 (&scores)[OCTETS], Shared& shared, u32 tile, float scale) {
  const int lane = threadIdx.x % 32, key = threadIdx.x / 32 % 4 * 16 + lane / 4;
  Tile& keys = shared.keys[tile % STAGES];
  KeyNotes& notes = shared.notes[tile % STAGES];
  shared.fetched[tile % STAGES].await(tile / STAGES);
  KeyScales upper(keys[key]), lower(keys[key + 8]);
  const int2 masks = {notes.masks[key], notes.masks[key + 8]};
  score(scores, shared, keys, upper, lower);
  if (__any_sync(WARP, !(fabsf(scores[0].x + scores[0].z) < INF))) {
    clear_broken_key(scores, false, keys[key], upper);
    clear_broken_key(scores, true, keys[key + 8], lower);
    fence_async();
  }
#if FP8
  UNROLL for (int group = 0; group < 4; ++group) {
    if (lane % 4 == 0) notes.factors[group][key] = word(upper.factors, group);
    if (lane % 4 == 0) notes.factors[group][key + 8] = word(lower.factors, group);
  }
#endif
  const float2 units = {upper.unit() * scale, lower.unit() * scale};
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    float4& s = scores[octet];
    s = {s.x * units.x, s.y * units.x, s.z * units.y, s.w * units.y};
  }
  if (__any_sync(WARP, (masks.x & masks.y) != 255)) apply_masks(scores, masks);
  return {upper.level, lower.level};
}

// Scores all tiles, and hands each octet's scores to one warp of the adders.
INLINE void run_scorer(Shared& shared, float scale) {
  const int slab = threadIdx.x / 32 % 4;
  const int tiles = await_tiles(shared);
  for (u32 tile = 0; tile < tiles; ++tile) {
    float4 scores[OCTETS] = {};
    [[maybe_unused]] const int2 levels = score_tile(scores, shared, tile, scale);
#if FP8
    KeyNotes& notes = shared.notes[tile % STAGES];
    if (const int lane = threadIdx.x % 32; lane % 4 == 0) {
      notes.levels[slab][lane / 4] = {float(levels.x), float(levels.y)};
      notes.inverses[slab][lane / 4] = {power_of_two(-levels.x), power_of_two(-levels.y)};
    }
#endif
    if (SCORES_BORROW) {
      ScorerBarrier::sync();  // every warp has read its rotated values
      if (tile > 0) await_added(shared, tile - 1);
    } else if (tile > 0) {
      shared.taken.await(tile - 1);
    }
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) scores_at(shared, tile, octet, slab) = scores[octet];
    shared.scored.arrive();
  }
}
