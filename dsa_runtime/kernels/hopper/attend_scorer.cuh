// The warpgroup of attend_wide.cu that scores each tile of keys.
//
// Lane 4 g + t of warp w has keys 16 w + g and 16 w + g + 8, and vectors 2 t and 2 t + 1 of every octet.
#pragma once
#include "attend_prepare.cuh"

using Scores = float4[OCTETS];

// 128 bytes of each of a warp's keys, as the first operands of four wgmmas.
struct KeyPanel {
  uint4 steps[4];

  INLINE explicit KeyPanel(const u8* matrix_row) {
    UNROLL for (int i = 0; i < 4; ++i) steps[i] = load_matrices<false>(matrix_row + 32 * i);
  }
};

// A warp's keys in a tile.
struct Slab {
  u8* keys;
  KeyNotes& notes;
  int number;
  u32 matrix_row;  // the lane's
  u32 lane;

  INLINE KeyPanel panel(int byte) const { return KeyPanel(keys + matrix_row + byte); }
  INLINE u32 masks() const { return reinterpret_cast<const u16&>(notes.masks[number][lane / 4]); }

  // A group's scales, of the lane's two keys.
  INLINE float2 scales(int group) const {
    const u8* scale = keys + lane / 4 * PITCH + SCALES_AT + 4 * group;
    return {*reinterpret_cast<const float*>(scale), *reinterpret_cast<const float*>(scale + 8 * PITCH)};
  }

  // Splits each key's scales into a common 2^level, and factors that keep its values within float16. Lane 4 g + t takes
  // key g + 8 (t % 2), and the groups t / 2 and t / 2 + 2.
  INLINE void note_scales() const {
#if FP8
    const u32 g = lane / 4;
    const u32 is_lower = lane % 2;
    const u32 group = lane / 2 % 2;
    const float4 four = *reinterpret_cast<const float4*>(keys + (g + 8 * is_lower) * PITCH + SCALES_AT);
    const float largest = fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w)));
    const int exponent = (__float_as_int(largest) >> 23) - 127;
    const int level = max(exponent, -50) - 6;  // a factor is below 128, and a value at most 448
    const float inverse = power_of_two(-level);
    const u32 factors = pack_f16((group ? four.y : four.x) * inverse, (group ? four.w : four.z) * inverse);
    const int place = 2 * is_lower + g % 2;
    reinterpret_cast<u16*>(&notes.factors[group][number][g / 2])[place] = factors;
    reinterpret_cast<u16*>(&notes.factors[group + 2][number][g / 2])[place] = factors >> 16;
    if (group == 0) reinterpret_cast<float2*>(&notes.levels[number][g])[is_lower] = {float(level), inverse};
#endif
  }
};

// Starts the products of 64 BF16 columns with a panel of the queries.
INLINE void start_bf16(Scores& scores, const KeyPanel& keys, const Descriptor& queries, int panel, bool add) {
  begin_wgmma();
  UNROLL for (int i = 0; i < 4; ++i) {
    wgmma_bf16_by_rows(scores, keys.steps[i], queries.after(panel * PANEL_BYTES + 32 * i), add || i > 0);
  }
  commit_wgmma();
}

#if FP8
// Starts the products of a group's FP8 columns with both parts of the queries. The low parts go first, since the
// tensor cores cut each FP8 product at a fixed distance below the sum so far.
INLINE void start_group(Scores& products, const KeyPanel& keys, const Descriptor& queries, int group) {
  begin_wgmma();
  UNROLL for (int i = 0; i < 4; ++i) {
    wgmma_e4m3_e5m2(products, keys.steps[i], queries.after((GROUPS + group) * PANEL_BYTES + 32 * i), i > 0);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    wgmma_e4m3(products, keys.steps[i], queries.after(group * PANEL_BYTES + 32 * i), true);
  }
  commit_wgmma();
}

INLINE void add_scaled(Scores& scores, Scores& products, float2 scales) {
  pin(scores);
  pin(products);
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    float4& s = scores[octet];
    const float4 p = products[octet];
    s = {s.x + p.x * scales.x, s.y + p.y * scales.x, s.z + p.z * scales.y, s.w + p.w * scales.y};
  }
  pin(scores);
}

// The products of a slab's keys with all vectors, in each vector's unit. Each group's are summed apart, and then
// scaled.
INLINE void score(Scores& scores, Slab& slab, const Descriptor& queries, float) {
  Scores products = {};
  if (ROPE) {
    start_bf16(scores, slab.panel(ROPE_AT), queries, PANELS - 1, false);
    await_wgmma<0>();
  }
  start_group(products, slab.panel(0), queries, 0);
  slab.lane = here(slab.lane) % 32;
  UNROLL for (int group = 0; group + 1 < GROUPS; ++group) {
    if (group == 1) slab.note_scales();
    const float2 scales = slab.scales(group);
    await_wgmma<0>();
    const KeyPanel next = slab.panel(128 * (group + 1));
    add_scaled(scores, products, scales);
    start_group(products, next, queries, group + 1);
  }
  const float2 scales = slab.scales(GROUPS - 1);
  await_wgmma<0>();
  add_scaled(scores, products, scales);
}
#else
// The products of a slab's keys with all vectors, in base 2.
INLINE void score(Scores& scores, Slab& slab, const Descriptor& queries, float scale) {
  UNROLL for (int panel = 0; panel < PANELS; ++panel) {
    start_bf16(scores, slab.panel(128 * panel), queries, panel, panel > 0);
    await_wgmma<1>();
  }
  await_wgmma<0>();
  pin(scores);
  UNROLL for (float4& s : scores) s = {s.x * scale, s.y * scale, s.z * scale, s.w * scale};
}
#endif

// Zeroes the keys that hold a NaN or an infinity, which a weight of zero would pass on to vectors that mask them.
// Such a key has no finite score. So the vectors that do attend to it still get their NaN, through its weight.
INLINE void clear_broken_keys(const Scores& scores, const Slab& slab) {
  bool upper_has_finite = false;
  bool lower_has_finite = false;
  UNROLL for (const float4 s : scores) {
    upper_has_finite |= fminf(fabsf(s.x), fabsf(s.y)) < INF;
    lower_has_finite |= fminf(fabsf(s.z), fabsf(s.w)) < INF;
  }
  const u32 lane = here(slab.lane);
  auto clear_unless = [&](bool has_finite, int key) {
    if (__ballot_sync(WARP, has_finite) >> lane / 4 * 4 & 15) return;
    uint4* chunks = reinterpret_cast<uint4*>(slab.keys + key * PITCH);
    ROLLED for (int chunk = lane % 4; chunk < ROPE_AT / 16; chunk += 4) chunks[chunk] = {};
  };
  clear_unless(upper_has_finite, lane / 4);
  clear_unless(lower_has_finite, lane / 4 + 8);
  __syncwarp();
  slab.note_scales();
}

// Sets the scores to -inf where a vector does not attend to a key.
INLINE void mask(Scores& scores, const Slab& slab) {
  constexpr u32 ALL_OCTETS = (1 << OCTETS) - 1;
  const u32 masks = slab.masks();
  const bool is_suspect = !(fabsf(scores[0].x + scores[0].z) < INF);
  if (!__any_sync(WARP, is_suspect || masks != (ALL_OCTETS << 8 | ALL_OCTETS))) return;
  if (__any_sync(WARP, is_suspect)) clear_broken_keys(scores, slab);
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    float4& s = scores[octet];
    if (!(masks >> octet & 1)) s.x = s.y = -INF;
    if (!(masks >> 8 + octet & 1)) s.z = s.w = -INF;
  }
}

// Hands a slab's scores to the adders.
INLINE void hand_over(const Scores& scores, const Turn& turn, int warp, u32 lane) {
  if (!FP8) turn.next().a_lap_earlier().await_added(SLABS - 1);  // the other stage's weights are in the same place
  const ScorePlaces places(turn, lane);
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) places.at(octet, warp) = scores[octet];
  turn.stage().scored.arrive();
}

// Scores the stretch whose first tile has been fetched, and leaves `turn` at its last tile.
INLINE void score_stretch(Turn& turn, int warp, const Descriptor& queries, float scale) {
  u32 lane = lane_here();
  const u32 matrix_row = here(matrix_row_of(lane));
  while (true) {
    Slab slab = {turn.stage().keys[16 * warp], turn.stage().notes, warp, matrix_row, lane};
    Scores scores = {};
    score(scores, slab, queries, scale);
    lane = slab.lane;
    const bool is_last = __any_sync(WARP, turn.position() != Position::INNER);
    mask(scores, slab);
    hand_over(scores, turn, warp, lane);
    if (is_last) return;
    turn = turn.next();
    turn.await_fetched();
  }
}

// Scores all of the block's stretches. Between two, it prepares the next queries while the adders finish.
INLINE void run_scorer(Shared& shared, const Queries& queries, const Jobs& jobs) {
  const int warp = uniform(threadIdx.x / 32 % 4);
  const Descriptor descriptor(shared.queries);
  StartBarrier::sync();
  Turn turn = {&shared};
  for (u32 stretch = 0;; ++stretch) {
    turn.await_fetched();
    const int next_job = uniform(turn.stage().notes.progress.next_job);
    if (__any_sync(WARP, turn.position() == Position::EMPTY))
      turn.stage().scored.arrive();
    else
      score_stretch(turn, warp, descriptor, queries.scale);
    if (next_job == NONE) return;
    prepare<4>(shared, queries, jobs.vectors(next_job), stretch + 1, [] { ScorerBarrier::sync(); });
    ScorerBarrier::sync();
    turn = turn.next();
  }
}
