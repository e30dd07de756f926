// The two warpgroups of attend_wide.cu that turn a tile's scores into weights, and add up the weighted keys.
//
// They are the block's first eight warps. Each weighs one octet, and then adds 64 of the latent's columns for all
// vectors.
#pragma once
#include "attend_block.cuh"

using Totals = float4[4][OCTETS];  // by part of 16 columns

// Adds one tile, in steps of 16 keys and 16 columns, and frees each slab of keys as soon as it has been read.
INLINE void add_tile(Totals& totals, Shared& shared, u32 tile) {
  constexpr int STEPS = 4 * SLABS;
  const int stage = tile % STAGES, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u8* lane_row = &shared.keys[stage][lane % 16][64 * VALUE_BYTES * warp + lane / 16 * 16];
  const Descriptor weights(shared.weights);
  uint4 stored[STEPS];
  uint2 factors[SLABS] = {};  // of keys 2 t and 2 t + 1, and of the two that are 8 later
  auto load = [&](int step) {
    const int slab = step / 4, part = step % 4;
    if (!FP8 || part % 2 == 0) stored[step] = load_matrices<true>(lane_row + 16 * (slab * PITCH + part * VALUE_BYTES));
#if FP8
    const u32* pairs = reinterpret_cast<const u32*>(&shared.notes[stage].factors[warp / 2][16 * slab]);
    if (part == 0) factors[slab] = {pairs[lane % 4], pairs[lane % 4 + 4]};
#endif
  };
  auto operand = [&](int step) -> uint4 {  // with a row for each column
    if (!FP8) return {stored[step].x, stored[step].z, stored[step].y, stored[step].w};
    // Bytes were transposed in pairs, so a word holds columns 2 g and 2 g + 1 of two keys.
    const uint2 a = widen(__byte_perm(bytes_of_step(stored, step).x, 0, 0x3120));
    const uint2 b = widen(__byte_perm(bytes_of_step(stored, step).y, 0, 0x3120));
    const u32 of_a = factors[step / 4].x, of_b = factors[step / 4].y;
    return {multiply_f16(a.x, of_a), multiply_f16(a.y, of_a), multiply_f16(b.x, of_b), multiply_f16(b.y, of_b)};
  };
  auto multiply_step = [&](int step, uint4 a) { multiply(totals[step % 4], a, weights.after(step / 4 * 32), true); };
  auto issued = [&](int step) {
    if (step % 4 == 3 && step + 1 < STEPS) shared.added[stage][step / 4].arrive();
  };
  UNROLL for (auto& part : totals) pin(part);
  run_wgmmas<STEPS, 2, 1>(load, operand, multiply_step, issued);
  UNROLL for (auto& part : totals) pin(part);
  shared.added[stage][SLABS - 1].arrive();
}

// Multiplies the totals of a lane's two vectors of an octet.
INLINE void rescale(Totals& totals, int octet, float2 by) {
  UNROLL for (auto& part : totals) {
    float4& d = part[octet];
    d = {d.x * by.x, d.y * by.y, d.z * by.x, d.w * by.y};
  }
}

// The running softmax of one warp's octet. Lane 4 g + t has vectors 2 t and 2 t + 1, and keys g and g + 8 of each slab.
struct Softmax {
  float2 best = {FLOOR, FLOOR};
  float2 mass = {};

  // Writes the octet's weights, with a row for each vector. Each is multiplied by 2^level of its key, since the key's
  // values are divided by that. Returns whether any octet's totals must decay.
  INLINE bool weigh(Shared& shared, u32 tile) {
    const int octet = threadIdx.x / 32, lane = threadIdx.x % 32;
#if FP8
    const KeyNotes& notes = shared.notes[tile % STAGES];
    const float2 unit = pair_of(shared.units, octet);
#endif
    shared.scored.await(tile);
    float4 scores[SLABS];
    float2 top = best;
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      float4& s = scores[slab] = scores_at(shared, tile, octet, slab);
#if FP8
      const float2 level = notes.levels[slab][lane / 4];
      s = {s.x * unit.x + level.x, s.y * unit.y + level.x, s.z * unit.x + level.y, s.w * unit.y + level.y};
#endif
      top = {fmaxf(top.x, fmaxf(s.x, s.z)), fmaxf(top.y, fmaxf(s.y, s.w))};
    }
    const bool overflows = __any_sync(WARP, fmaxf(top.x - best.x, top.y - best.y) > HEADROOM);
    if (!SCORES_BORROW) shared.taken.arrive();
    float2 decay = {1, 1};
    if (overflows) {
      top = max_over_keys(top);
      decay = {fast_exp2(best.x - top.x), fast_exp2(best.y - top.y)};
      best = top;
      mass = {mass.x * decay.x, mass.y * decay.y};
    }
    uint2 weights[SLABS];
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      const float4 s = scores[slab];
      const float4 w = {fast_exp2(s.x - best.x), fast_exp2(s.y - best.y), fast_exp2(s.z - best.x),
                        fast_exp2(s.w - best.y)};
#if FP8
      const float2 inverse = notes.inverses[slab][lane / 4];
      mass = {mass.x + w.x * inverse.x + w.z * inverse.y, mass.y + w.y * inverse.x + w.w * inverse.y};
      weights[slab] = {pack_f16(w.x, w.y), pack_f16(w.z, w.w)};
#else
      mass = {mass.x + w.x + w.z, mass.y + w.y + w.w};
      weights[slab] = {pack_bf16(w.x, w.y), pack_bf16(w.z, w.w)};
#endif
    }
    if (tile > 0) await_added(shared, tile - 1);
    UNROLL for (int slab = 0; slab < SLABS; slab += 2) {
      const uint2 first = weights[slab], second = weights[slab + 1];
      const int at = swizzle(8 * octet + lane % 8, 2 * slab + lane / 8);
      store_transposed(&shared.weights[at], {first.x, first.y, second.x, second.y});
    }
    if (lane < 4) pair_of(shared.decays, octet) = decay;
    fence_async();
    return AdderBarrier::any(overflows);
  }
};

// Adds all tiles, and leaves the block's results in `shared.partial`.
INLINE void run_adders(Shared& shared) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int tiles = await_tiles(shared);
  Totals totals = {};
  Softmax softmax;
  for (u32 tile = 0; tile < tiles; ++tile) {
    if (softmax.weigh(shared, tile)) {
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) rescale(totals, octet, pair_of(shared.decays, octet));
    }
    add_tile(totals, shared, tile);
  }

  // The sums take the place of the queries, with which the scorer is done.
  const float2 own_mass = sum_over_keys(softmax.mass);
  if (lane < 4) pair_of(shared.partial.masses, warp) = own_mass;
  if (lane < 4) pair_of(shared.best, warp) = softmax.best;
  AdderBarrier::sync();
  auto share = [](float mass) { return mass == 0 ? 0 : __fdividef(1, mass); };
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    const float2 mass = pair_of(shared.partial.masses, octet);
    rescale(totals, octet, {share(mass.x), share(mass.y)});
    UNROLL for (int part = 0; part < 4; ++part) {
      auto store = [&](int vector, float upper, float lower) {
        u16* columns = &shared.partial.results[vector][64 * warp + 16 * part];
        const u32 pair = pack_bf16(upper, lower);
        if (FP8) {
          reinterpret_cast<u32*>(columns)[lane / 4] = pair;
        } else {
          columns[lane / 4] = pair;
          columns[lane / 4 + 8] = pair >> 16;
        }
      };
      const float4 d = totals[part][octet];
      store(8 * octet + lane % 4 * 2, d.x, d.z);
      store(8 * octet + lane % 4 * 2 + 1, d.y, d.w);
    }
  }
  AdderBarrier::sync();
}
