// The two warpgroups of attend_wide.cu that turn a tile's scores into weights, and add up the weighted keys.
//
// They are the block's first eight warps. Each octet is weighed by the warp of its number. Then each warp adds 64 of
// the latent's columns for all vectors.
#pragma once
#include "attend_results.cuh"
#include "attend_softmax.cuh"

// Multiplies the totals of a lane's two vectors of an octet.
INLINE void rescale(Totals& totals, int octet, float2 by) {
  UNROLL for (auto& part : totals) {
    float4& d = part[octet];
    d = {d.x * by.x, d.y * by.y, d.z * by.x, d.w * by.y};
  }
}

INLINE void decay(Totals& totals, Rescaling& rescaling) {
  constexpr u64 OCTET_BYTES = ~0ull >> 8 * (8 - OCTETS);
  const u64 has_decay = reinterpret_cast<const u64&>(rescaling.has_decay) & OCTET_BYTES;
  if (!__any_sync(WARP, has_decay != 0)) return;
  const u32 lane = lane_here();
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    const bool is_written = has_decay >> 8 * octet & 1;
    rescale(totals, octet, is_written ? pair_of(rescaling.factors, octet, lane) : float2{1, 1});
  }
}

// Adds a tile once it has been weighed, in steps of 16 keys and 16 columns. FP8 keys are widened to float16 on their
// way through registers. With `frees`, each slab but the last is freed as soon as it has been read.
INLINE void add_tile(Totals& totals, const Turn& turn, int warp, u32 lane, bool frees) {
  constexpr int STEPS = 4 * SLABS;
  Stage& stage = turn.stage();
  // The lanes' rows give BF16 matrices in the order of an operand.
  const u32 bf16_row = (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 16;
  const u32 lane_row = FP8 ? matrix_row_of(lane) : bf16_row;
  const u8* matrix_row = &stage.keys[0][64 * VALUE_BYTES * warp + lane_row];
  const Descriptor weights(turn.weights());
  uint4 stored[STEPS];
  uint2 factors[SLABS] = {};
  auto load = [&](int step) {  // one ldmatrix brings two steps of FP8
    const int slab = step / 4;
    const int part = step % 4;
    const u8* row = matrix_row + 16 * (slab * PITCH + part * VALUE_BYTES);
    if (!FP8 || part % 2 == 0) stored[step] = load_matrices<true>(row);
#if FP8
    if (part == 0) factors[slab] = stage.notes.factors[warp >> 1][slab][lane % 4];
#endif
  };
  auto operand = [&](int step) -> uint4 {  // with a row for each column
    if (!FP8) return stored[step];
    // Bytes were transposed in pairs, so a word holds columns 2 g and 2 g + 1 of two keys.
    const uint4 two_steps = stored[step / 2 * 2];
    const uint2 a = widen(__byte_perm(step % 2 ? two_steps.z : two_steps.x, 0, 0x3120));
    const uint2 b = widen(__byte_perm(step % 2 ? two_steps.w : two_steps.y, 0, 0x3120));
    const uint2 of = factors[step / 4];
    return {multiply_f16(a.x, of.x), multiply_f16(a.y, of.x), multiply_f16(b.x, of.y), multiply_f16(b.y, of.y)};
  };
  auto multiply = [&](int step, uint4 a) {
    const u64 b = weights.after(step / 4 * 32);
    FP8 ? wgmma_f16_by_rows(totals[step % 4], a, b, true) : wgmma_bf16_by_rows(totals[step % 4], a, b, true);
  };
  auto issued = [&](int step) {
    if (step % 4 == 3 && step + 1 < STEPS) stage.added[step / 4].arrive_if(frees);
  };
  auto start = [&] {
    turn.await_weighed();
    decay(totals, stage.rescaling);
    UNROLL for (auto& part : totals) pin(part);
  };
  constexpr int BATCH = FP8 ? 2 : 1;
  constexpr int DEPTH = 4 / BATCH - 1;  // four operands are in flight
  run_wgmmas<STEPS, BATCH, DEPTH>(load, operand, start, multiply, issued);
  UNROLL for (auto& part : totals) pin(part);
}

INLINE float2 unit_of(Shared& shared, u32 stretch, int octet, u32 lane) {
#if FP8
  return pair_of(shared.units[stretch % (STAGES + 1)], octet, lane);
#else
  return {1, 1};
#endif
}

// Weighs and adds the stretch whose first tile has been scored. It leaves `turn` at the last tile, which is not freed.
INLINE void add_stretch(Totals& totals, Softmax& softmax, Turn& turn, u32 stretch, int warp) {
  const u32 lane = lane_here();
  const float2 unit = has_octet(warp) ? unit_of(*turn.shared, stretch, warp, lane) : float2{};
  const u32 weight_row = here(1024 * warp + swizzle(lane % 8, lane / 8));
  for (bool is_first = true;; is_first = false) {
    const Position position = turn.position();
    if (has_octet(warp)) softmax.weigh({turn, unit, warp, lane, weight_row}, is_first);
    const bool is_last = __any_sync(WARP, position != Position::INNER);
    add_tile(totals, turn, warp, lane, !is_last);
    if (is_last) return;
    turn.stage().added[SLABS - 1].arrive();
    turn = turn.next();
    turn.await_scored();
  }
}

// Divides each vector's totals by its mass.
INLINE void normalize(Totals& totals, const WarpResults& own, Rescaling& rescaling) {
  AdderBarrier::sync();  // no warp reads the decays any more
  if (own.writes_sum()) rescaling.factors[own.sum_vector()] = own.sum.share();
  AdderBarrier::sync();
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    rescale(totals, octet, pair_of(rescaling.factors, octet, own.lane));
  }
}

// Adds all of the block's stretches, and writes their results.
INLINE void run_adders(Shared& shared, const Jobs& jobs, const Output& output, const Partials& partials) {
  const int warp = uniform(threadIdx.x / 32);
  Turn turn = {&shared};
  for (u32 stretch = 0;; ++stretch) {
    Totals totals = {};
    Softmax softmax;
    turn.await_scored();
    if (__any_sync(WARP, turn.position() == Position::EMPTY))
      turn.stage().weighed.arrive_if(has_octet(warp));
    else
      add_stretch(totals, softmax, turn, stretch, warp);

    Stage& stage = turn.stage();
    const u32 lane = lane_here();
    const WarpResults own = {totals, softmax.sum(lane), warp, lane};
    normalize(totals, own, stage.rescaling);
    const Progress progress = stage.notes.progress;
    if (UNION) begin();
    if (cluster_size() > 1) {
      write_merged(own, shared.partial, jobs.vectors(progress.job), output);
      return;
    }
    write_stretch(own, stage.keys, progress.partial, jobs.vectors(progress.job), output, partials);
    if (uniform(progress.next_job) == NONE) return;
    fence_async();
    UNROLL for (Signal& slab : stage.added) slab.arrive();
    turn = turn.next();
  }
}
