// The warps of `packed_experts.cu` that empty the stages.
//
// Each expands 16 rows of weights in its registers, and multiplies them from there. For few rows it does so alone,
// which takes fewer instructions than wgmma and gives the same bits.
#pragma once
#include "bf16_mma.cuh"
#include "packed_stages.cuh"
#include "swiglu.cuh"

constexpr int WARP_OCTETS = 2;  // with more rows, a warpgroup multiplies together

// The shuffle keeps the compiler from computing a lane's value again for every stage.
INLINE u32 remembered(u32 value) { return __shfl_sync(WARP, value, threadIdx.x); }

// The row of a stage's weights that is row g or g + 8 of the warp's fragments. The two are a gate and its value, or
// adjacent outputs. Eight lanes read two values of g at once, whose rows must differ in bit 2 to lie in different
// banks.
template <Kind KIND>
INLINE u32 weight_row(u32 g, bool is_lower) {
  const u32 warp = threadIdx.x % TEAM / 32;
  if constexpr (KIND == GATE_UP) return 8 * warp + g % 2 * 4 + g / 2 + (is_lower ? HALF : 0);
  return 16 * warp + g / 4 * 8 + g % 2 * 4 + g / 2 % 2 * 2 + is_lower;
}

// One of a lane's two rows of codes.
struct OwnRow {
  u32 number;
  u32 offset;  // of its part of the first strip

  INLINE explicit OwnRow(u32 row) : number(remembered(row)), offset(remembered(swizzle(row, threadIdx.x % 4))) {}

  INLINE PackedSpan read(const Stage& stage, const StageScales& scales) const {
    auto strip = [&](int i) { return *reinterpret_cast<const uint4*>(stage.weights + (offset ^ 64 * i)); };
    return scales.groups.with_codes(number, strip(0), strip(1));
  }
};

// Multiplies the tiles of at most 8 * OCTETS rows.
template <int OCTETS>
struct Multiplier {
  using Totals = float4[OCTETS];

  Shared& shared;
  u32& turn;  // of the team's next stage
  const u32 lane = threadIdx.x % 32;
  const u32 row_offset = remembered(swizzle(lane % 8, lane / 8));

  // Eight of the stage's rows, for the 32 columns of word i.
  INLINE uint4 read_rows(const Stage& stage, int octet, int i) {
    return load_matrices<false>(stage.rows[i / 2] + octet * 8 * LINE + (row_offset ^ i % 2 * 64));
  }

  // Adds a stage's products, and releases it. fragments(i) gives the weights for each 32 columns, from what the
  // caller has already read.
  template <int WORDS, class Source>
  INLINE void multiply_stage(Totals& totals, const Stage& stage, Source fragments) {
    // TMA could otherwise refill the stage before the weights are read. wgmma also needs it, to see the gathered rows.
    fence_async();
    if constexpr (OCTETS <= WARP_OCTETS) {
      UNROLL for (int i = 0; i < WORDS; ++i) {
        const Fragments weights = fragments(i);
        UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
          const uint4 rows = read_rows(stage, octet, i);
          mma_bf16(totals[octet], weights.early, {rows.x, rows.y});
          mma_bf16(totals[octet], weights.late, {rows.z, rows.w});
        }
      }
    } else {
      const Operand<> rows = {start_of(stage.rows)};
      UNROLL for (int i = 0; i < WORDS; ++i) {
        const Fragments weights = fragments(i);  // while the tensor cores multiply the word before
        const Operand<> columns = rows.after(i / 2 * sizeof(stage.rows[0]) + i % 2 * 64);
        begin_wgmma();
        wgmma_bf16(totals, weights.early, columns);
        wgmma_bf16(totals, weights.late, columns.after(32));
        commit_wgmma();
        await_wgmma<1>();
      }
      await_wgmma<0>();
      pin(totals);
    }
    shared.ring.release_as_warp(turn);
    turn += TEAMS;
  }

  // Returns the factors for the sums of the lane's two rows, if the last step is the product's last.
  INLINE float2 multiply_codes(Totals& totals, u32 steps, OwnRow upper, OwnRow lower) {
    float2 row_scales;
    ROLLED for (u32 step = 0; step < steps; ++step) {
      const Stage& stage = shared.stages[turn % STAGES];
      const StageScales& scales = shared.scales[turn % STAGES];
      shared.ring.await_full(turn);
      const PackedSpan spans[2] = {upper.read(stage, scales), lower.read(stage, scales)};
      if (step == steps - 1) {
        row_scales = {scales.rows[upper.number / ROW_SCALE_ROWS], scales.rows[lower.number / ROW_SCALE_ROWS]};
      }
      multiply_stage<SPAN / 32>(totals, stage, [&](int i) { return unpack_fragments(spans[0], spans[1], i); });
    }
    return row_factors(row_scales);
  }

  // The same for the unquantized shared expert.
  template <Kind KIND>
  INLINE float2 multiply_plain(Totals& totals, u32 steps) {
    const u32 offset = swizzle(weight_row<KIND>(lane % 8, lane / 8 % 2), lane / 16);
    ROLLED for (u32 step = 0; step < steps; ++step) {
      const Stage& stage = shared.stages[turn % STAGES];
      auto fragment = [&](int i) { return load_matrices<false>(stage.weights + (offset ^ 32 * i)); };
      shared.ring.await_full(turn);
      const Fragments weights[2] = {{fragment(0), fragment(1)}, {fragment(2), fragment(3)}};
      multiply_stage<QUARTER / 32>(totals, stage, [&](int i) { return weights[i]; });
    }
    return {1, 1};
  }

  // Leaves the sums of both teams with the second. A barrier lies between the two uses of each buffer.
  INLINE void sum_over_teams(Totals& totals, u32 team) {
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      float4& part = shared.partial_sums[octet % 2 * TEAM + threadIdx.x % TEAM];
      float4& total = totals[octet];
      if (team == 0) part = total;
      sync_first<MULTIPLIERS>();
      if (team == 1) total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }

  INLINE void gate_up(const Task& task, u16* activations, int* finished, float limit) {
    const u32 team = turn % TEAMS;
    const OwnRow gate(weight_row<GATE_UP>(lane / 4, false));
    const OwnRow value(weight_row<GATE_UP>(lane / 4, true));
    Totals totals = {};
    const float2 factors = is_plain(task) ? multiply_plain<GATE_UP>(totals, STEPS<GATE_UP, true> / TEAMS)
                                          : multiply_codes(totals, STEPS<GATE_UP, false> / TEAMS, gate, value);
    if constexpr (TEAMS > 1) sum_over_teams(totals, team);

    u16* column = activations + task.first * HALF + gate.number;
    const int rows = team == TEAMS - 1 ? task.rows : 0;
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      const int row = 8 * octet + lane % 4 * 2;
      const int2 pairs = *reinterpret_cast<const int2*>(task.pairs + row);
      const float4 total = scale_rows(totals[octet], factors);
      const u32 both = swiglu({total.x, total.y}, {total.z, total.w}, limit);
      if (row < rows) column[i64(pairs.x) * WIDTH] = both;
      if (row + 1 < rows) column[i64(pairs.y) * WIDTH] = both >> 16;
    }
    sync_first<MULTIPLIERS>();
    if (threadIdx.x == 0) count_finished(finished);
  }

  INLINE void down(const Task& task, u16* outputs) {
    const OwnRow even(weight_row<DOWN>(lane / 4, false));
    const OwnRow odd(weight_row<DOWN>(lane / 4, true));
    const bool plain = is_plain(task);
    const int rows = task.rows;
    const int end = uniform(task.first + task.panels);
    ROLLED for (int panel = uniform(task.first) + turn % TEAMS; panel < end; panel += TEAMS) {
      Totals totals = {};
      const float2 factors = plain ? multiply_plain<DOWN>(totals, STEPS<DOWN, true>)
                                   : multiply_codes(totals, STEPS<DOWN, false>, even, odd);
      u32* columns = reinterpret_cast<u32*>(outputs + panel * PANEL + even.number);
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        const int row = 8 * octet + lane % 4 * 2;
        const int2 pairs = *reinterpret_cast<const int2*>(task.pairs + row);
        const float4 total = scale_rows(totals[octet], factors);
        if (row < rows) columns[i64(pairs.x) * (HIDDEN / 2)] = pack_bf16(total.x, total.z);
        if (row + 1 < rows) columns[i64(pairs.y) * (HIDDEN / 2)] = pack_bf16(total.y, total.w);
      }
    }
  }
};
