"""Expands a tile of packed codes to BF16, in the registers from which the tensor cores read it.

The arithmetic is on *pairs*: two BF16 values in one int32, for two neighbouring columns. A code's bits are moved into a
BF16 that is a tiny multiple of its value, often a subnormal one, and a product then restores its size.

A tile is one strip, as [rows, 4 lanes, 4 words]. Word w of lane t holds four pairs, and its pair p is the strip's
column 32 * w + 8 * p + 2 * t and the one after. Lane t of every four threads feeds just those columns to Hopper's
matrix instruction, so no value moves between threads. In FP8, two words take the place of each one.
"""

import triton
import triton.language as tl

from dsa_runtime.kernels import packed_weights

BOTH_HALVES = tl.constexpr(0x00010001)


def _pair_of_powers(exponent: int) -> tl.constexpr:
    """The pair whose halves are both 2^exponent."""
    return tl.constexpr(((127 + exponent) << 7) * BOTH_HALVES.value)


STRIP = tl.constexpr(packed_weights.STRIP)
SIGNS = tl.constexpr(0x80008000 - 2**32)
E2M1_BITS = tl.constexpr(0x81C081C0 - 2**32)
NVFP4_SCALE_HIGH_BITS = tl.constexpr(packed_weights.NVFP4_SCALE_HIGH_BITS * BOTH_HALVES.value)
SMALLEST_MXFP4_SCALE = tl.constexpr(0x00400040)  # 2^-127, which is subnormal
TWO_TO_6 = _pair_of_powers(6)
TWO_TO_120 = _pair_of_powers(120)
TWO_TO_123 = _pair_of_powers(123)
TWO_TO_126 = _pair_of_powers(126)
TWO_TO_127 = _pair_of_powers(127)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _by_word(by_group: tl.tensor) -> tl.tensor:
    """From [rows, groups], where a group has at least 32 columns, the value of each word's group."""
    ROWS: tl.constexpr = by_group.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    groups = tl.reshape(by_group, (ROWS, 1, GROUPS, 1))
    return tl.reshape(tl.broadcast_to(groups, (ROWS, 4, GROUPS, 4 // GROUPS)), (ROWS, 4, 4))


@triton.jit
def _in_column_order(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """BF16 [rows, columns], from each word's four pairs."""
    pairs = tl.join(tl.join(first, third), tl.join(second, fourth))
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    lanes_late = tl.permute(halves, (0, 2, 3, 4, 1, 5))
    return tl.reshape(lanes_late, (first.shape[0], STRIP))


@triton.jit
def _e2m1_pair(words: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """One pair of codes, as their values times 2^-126.

    The last pair has the bits that the others leave. A rotation brings them to the low end of each half, and a product
    then shifts them by 3, 8 and 14 places at once.
    """
    if PAIR < 3:
        return (words << (3 * PAIR)) & E2M1_BITS
    else:
        rotated = (words << 6) | ((words >> 26) & 63)
        return ((rotated & 0x001B001B) * 0x4108) & E2M1_BITS


@triton.jit
def unpack_nvfp4(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Exactly code * scale * 2^-8. A word spans two groups."""
    scale_pairs = scales.to(tl.int32) * (BOTH_HALVES << 4) + NVFP4_SCALE_HIGH_BITS
    early, late = tl.split(tl.reshape(scale_pairs, (scales.shape[0], scales.shape[1] // 2, 2)))
    early = _by_word(early)
    late = _by_word(late)
    return _in_column_order(
        _multiply(_e2m1_pair(words, 0), early),
        _multiply(_e2m1_pair(words, 1), early),
        _multiply(_e2m1_pair(words, 2), late),
        _multiply(_e2m1_pair(words, 3), late),
    )


@triton.jit
def unpack_mxfp4(words: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """Exactly code * 2^(exponent - 127)."""
    scale = _by_word(tl.maximum(exponents.to(tl.int32) * (BOTH_HALVES << 7), SMALLEST_MXFP4_SCALE))
    return _in_column_order(
        _multiply(_multiply(_e2m1_pair(words, 0), TWO_TO_126), scale),
        _multiply(_multiply(_e2m1_pair(words, 1), TWO_TO_126), scale),
        _multiply(_multiply(_e2m1_pair(words, 2), TWO_TO_126), scale),
        _multiply(_multiply(_e2m1_pair(words, 3), TWO_TO_126), scale),
    )


@triton.jit
def unpack_int4(words: tl.tensor, scales: tl.tensor, zero_points: tl.tensor) -> tl.tensor:
    """(code - zero point) * scale, rounded once.

    A BF16's low byte counts units of 2^-133. So each multiply-add gives (code - zero point) / 64, without rounding.
    """
    scale_pairs = scales.to(tl.uint16, bitcast=True).to(tl.int32) * BOTH_HALVES
    scale = _by_word(_multiply(scale_pairs, TWO_TO_6))
    offset = _by_word(_multiply(zero_points.to(tl.int32) * BOTH_HALVES + SIGNS, TWO_TO_127))
    high_bytes = words >> 8
    return _in_column_order(
        _multiply(_multiply_add(words & 0x000F000F, TWO_TO_127, offset), scale),
        _multiply(_multiply_add(words & 0x00F000F0, TWO_TO_123, offset), scale),
        _multiply(_multiply_add(high_bytes & 0x000F000F, TWO_TO_127, offset), scale),
        _multiply(_multiply_add(high_bytes & 0x00F000F0, TWO_TO_123, offset), scale),
    )


@triton.jit
def _e4m3_pair(words: tl.tensor) -> tl.tensor:
    """The values of the high bytes of a word's halves."""
    return _multiply((words & SIGNS) | ((words >> 4) & 0x07F007F0), TWO_TO_120)


@triton.jit
def unpack_fp8(words: tl.tensor) -> tl.tensor:
    """Exactly the codes. `words` has a last axis for the two words that hold four pairs."""
    early, late = tl.split(words)
    return _in_column_order(_e4m3_pair(early << 8), _e4m3_pair(early), _e4m3_pair(late << 8), _e4m3_pair(late))
