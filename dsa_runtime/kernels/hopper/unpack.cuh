// Expands 4-bit codes to BF16 in the registers from which the tensor cores read them. kernels/unpack.py has the same
// arithmetic in Triton, and explains the layout.
//
// The kernels take the inputs in *spans* of 256 columns, which are two strips. Of a row's span, lane t of every four
// has eight words, each with its four pairs of 32 columns.
//
// Constants: ENCODING; SCALE_GROUP, the columns of a scale; ZERO_POINTS, whether INT4 has them.
#pragma once
#include "mma.cuh"

enum Encoding { NVFP4, MXFP4, INT4 };

constexpr int SPAN = 256;
constexpr int SPAN_BYTES = SPAN / 2;  // of a row's codes
constexpr int SCALE_BYTES = SPAN / SCALE_GROUP * (ENCODING == INT4 ? 2 : 1);
constexpr int ZERO_POINT_BYTES = 8;
constexpr int ROW_SCALE_ROWS = 8;

constexpr u32 BOTH_HALVES = 0x00010001;
constexpr u32 SIGNS = 0x8000 * BOTH_HALVES;
constexpr u32 E2M1_BITS = 0x81C0 * BOTH_HALVES;

// The pair whose halves are both 2^EXPONENT.
template <int EXPONENT>
constexpr u32 TWO_TO = ((127 + EXPONENT) << 7) * BOTH_HALVES;

template <int BYTES>
struct alignas(BYTES) Words {
  u32 words[BYTES / 4];

  // Byte i in the low half of a pair, and byte j of the same word in the high half.
  INLINE u32 bytes(int i, int j) const { return __byte_perm(words[i / 4], 0, 0x4040 | i % 4 | j % 4 << 8); }

  // From global memory. The rest of its line is for later spans, so it may as well come to L2.
  INLINE void copy_from(const u8* source) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(shared_address(this)), "l"(source),
                 "n"(BYTES));
  }
};

using SpanScales = Words<SCALE_BYTES>;
using SpanZeroPoints = Words<ZERO_POINT_BYTES>;

// One lane's part of a row's span.
struct PackedSpan {
  uint4 strips[2];
  SpanScales scales;
  SpanZeroPoints zero_points;
};

// The scales and zero points of one span of ROWS rows, in shared memory.
template <int ROWS>
struct alignas(16) ScaleTile {
  SpanScales scales[ROWS];
  SpanZeroPoints zero_points[ZERO_POINTS ? ROWS : 1];

  // `span` counts from the start of the whole stack.
  INLINE void request(int row, const u8* all_scales, const u8* all_zero_points, i64 span) {
    scales[row].copy_from(all_scales + span * SCALE_BYTES);
    if constexpr (ZERO_POINTS) zero_points[row].copy_from(all_zero_points + span * ZERO_POINT_BYTES);
  }

  INLINE PackedSpan with_codes(int row, uint4 first_strip, uint4 second_strip) const {
    return {{first_strip, second_strip}, scales[row], ZERO_POINTS ? zero_points[row] : SpanZeroPoints{}};
  }
};

INLINE u32 multiply_add_bf16(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// One half of a pair in both halves. As a factor, that takes no instruction.
INLINE u32 repeat_half(u32 pair, bool is_high) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(is_high ? high : low));
  return pair;
}

INLINE uint4 multiply_each(uint4 pairs, u32 early, u32 late) {
  return {multiply_bf16(pairs.x, early), multiply_bf16(pairs.y, early), multiply_bf16(pairs.z, late),
          multiply_bf16(pairs.w, late)};
}

// The four pairs of a word, as their values times 2^-126. One product gathers the last pair's scattered bits.
INLINE uint4 e2m1_pairs(u32 codes) {
  const u32 rotated = __funnelshift_l(codes, codes, 6);
  const u32 last = (rotated & 0x001B * BOTH_HALVES) * 0x4108;
  return {codes & E2M1_BITS, codes << 3 & E2M1_BITS, rotated & E2M1_BITS, last & E2M1_BITS};
}

// The four pairs of word i, without the row's scale.
INLINE uint4 unpack(const PackedSpan& span, int i) {
  const u32 codes = word(span.strips[i / 4], i % 4);
  if constexpr (ENCODING == NVFP4) {
    const u32 scales = span.scales.bytes(2 * i, 2 * i + 1) * 16 + 0x7000 * BOTH_HALVES;
    return multiply_each(e2m1_pairs(codes), repeat_half(scales, false), repeat_half(scales, true));
  } else if constexpr (ENCODING == MXFP4) {
    const u32 scale = max(span.scales.bytes(i, i) << 7, 0x0040 * BOTH_HALVES);  // 2^-127 is subnormal
    return multiply_each(multiply_each(e2m1_pairs(codes), TWO_TO<126>, TWO_TO<126>), scale, scale);
  } else {
    const int group = i * 32 / SCALE_GROUP;
    const int place = group * ZERO_POINT_BYTES * SCALE_GROUP / SPAN;
    const u32 zero_point = ZERO_POINTS ? span.zero_points.bytes(place, place) : 8 * BOTH_HALVES;
    const u32 offset = multiply_bf16(zero_point | SIGNS, TWO_TO<127>);
    const u32 scale = repeat_half(multiply_bf16(span.scales.words[group / 2], TWO_TO<6>), group % 2);
    auto low = [&](u32 bits) { return multiply_add_bf16(bits & 0x000F * BOTH_HALVES, TWO_TO<127>, offset); };
    auto high = [&](u32 bits) { return multiply_add_bf16(bits & 0x00F0 * BOTH_HALVES, TWO_TO<123>, offset); };
    return multiply_each({low(codes), high(codes), low(codes >> 8), high(codes >> 8)}, scale, scale);
  }
}

// The operands of two matrix instructions, for 16 columns each.
struct Fragments {
  uint4 early;
  uint4 late;
};

// Word i of the rows that a lane has as the fragment's rows g and g + 8.
INLINE Fragments unpack_fragments(const PackedSpan& upper, const PackedSpan& lower, int i) {
  const uint4 a = unpack(upper, i);
  const uint4 b = unpack(lower, i);
  return {{a.x, b.x, a.y, b.y}, {a.z, b.z, a.w, b.w}};
}

// From the `row_scales` of a fragment's two rows, the factors for their sums. Only NVFP4 has those, and its products
// are also 2^8 too small.
INLINE float2 row_factors(float2 row_scales) {
  if constexpr (ENCODING != NVFP4) return {1, 1};
  return {256 * row_scales.x, 256 * row_scales.y};
}

INLINE float4 scale_rows(float4 total, float2 factors) {
  return {total.x * factors.x, total.y * factors.x, total.z * factors.y, total.w * factors.y};
}
