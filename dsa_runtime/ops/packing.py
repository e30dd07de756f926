"""Writes and reads the layout of a `PackedWeight`, in plain torch. kernels/unpack.py says why it is as it is.

*Nibbles* are 4-bit codes as checkpoints store them: uint8 [rows, columns / 2], with the even column in the low half.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels.packed_weights import (
    FP8,
    INT4,
    MXFP4,
    NVFP4,
    NVFP4_SCALE_EXPONENT,
    NVFP4_SCALE_HIGH_BITS,
    PLAIN,
    STRIP,
    SYMMETRIC_ZERO_POINT,
    PackedWeight,
    group_size,
    rows_per_scale,
)

E2M1_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6
E8M0_BIAS = 127

# For each of a word's four pairs, where its even column's bits 0 to 3 lie. The odd column has them in the other half.
E2M1_PLACES = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (29, 30, 26, 27)
INTEGER_PLACES = (0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)
PLACES = {NVFP4: E2M1_PLACES, MXFP4: E2M1_PLACES, INT4: INTEGER_PLACES}


def split_nibbles(nibbles: Tensor) -> Tensor:
    """One code for each column."""
    return torch.stack([nibbles & 15, nibbles >> 4], dim=-1).flatten(-2)


def e2m1_values(codes: Tensor) -> Tensor:
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def e8m0_values(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.double() - E8M0_BIAS).float()  # in float32, exp2 need not be exact


def by_column(by_group: Tensor, group: int, columns: int) -> Tensor:
    """From [rows, groups], the value for each column."""
    return by_group.repeat_interleave(group, dim=1)[:, :columns]


def pad_to_strips(tensor: Tensor, covered: int) -> Tensor:
    """Add zeros to [rows, elements], whose elements each cover so many columns."""
    return F.pad(tensor, (0, -tensor.shape[1] % (STRIP // covered)))


@cache
def _word_bits(encoding: str) -> Tensor:
    """int32 [4 pairs, 256]: the bits of a word that a byte of nibbles sets."""
    byte = torch.arange(256, device="cpu")
    bits = torch.zeros(4, 256, dtype=torch.int64, device="cpu")
    for pair, places in enumerate(PLACES[encoding]):
        for bit, place in enumerate(places):
            bits[pair] |= ((byte >> bit) & 1) << place
            bits[pair] |= ((byte >> (4 + bit)) & 1) << (place ^ 16)
    return bits.int()


@cache
def _half_nibbles(encoding: str) -> Tensor:
    """uint8 [2 halves, 65536, 4 pairs]: the bits of a word's four bytes of nibbles that each of its halves sets."""
    half = torch.arange(2**16, device="cpu")
    nibbles = torch.zeros(2, 2**16, 4, dtype=torch.int64, device="cpu")
    for pair, places in enumerate(PLACES[encoding]):
        for bit, place in enumerate(places):
            is_set = (half >> place % 16) & 1
            even_half = place // 16
            nibbles[even_half, :, pair] |= is_set << bit
            nibbles[1 - even_half, :, pair] |= is_set << (4 + bit)
    return nibbles.byte()


def pack_nibbles(nibbles: Tensor, encoding: str) -> Tensor:
    """The words of 4-bit codes."""
    by_pair = pad_to_strips(nibbles, 2).unflatten(1, (-1, 4, 4, 4))  # [rows, strips, words, pairs, lanes]
    bits = _word_bits(encoding).to(nibbles.device)
    words = bits[0][by_pair[:, :, :, 0].int()]
    for pair in (1, 2, 3):
        words |= bits[pair][by_pair[:, :, :, pair].int()]
    return words.transpose(2, 3).flatten(1)


def _unpack_nibbles(words: Tensor, encoding: str) -> Tensor:
    """One code for each column, padding included."""
    low, high = _half_nibbles(encoding).to(words.device)
    nibbles = low[words & 0xFFFF] | high[(words >> 16) & 0xFFFF]
    by_lane = nibbles.view(len(words), -1, 4, 4, 4)  # [rows, strips, lanes, words, pairs]
    return split_nibbles(by_lane.permute(0, 1, 3, 4, 2).flatten(1))


def pack_fp8(codes: Tensor) -> Tensor:
    """The words of e4m3 codes, which come as uint8 [rows, columns]."""
    by_pair = pad_to_strips(codes, 1).unflatten(1, (-1, 8, 2, 4, 2))  # [rows, strips, words, pairs, lanes, halves]
    return by_pair.permute(0, 1, 4, 2, 5, 3).flatten(1).view(torch.int32)


def _unpack_fp8(words: Tensor) -> Tensor:
    by_lane = words.view(torch.uint8).unflatten(1, (-1, 4, 8, 2, 2))  # [rows, strips, lanes, words, halves, pairs]
    return by_lane.permute(0, 1, 3, 5, 2, 4).flatten(1).view(torch.float8_e4m3fn).float()


def pack_nvfp4(nibbles: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The words and the scales' bytes, from e4m3 scales.

    A scale's byte has no sign, and cannot be zero. So a negative or zero scale changes its group's codes instead.
    """
    scales = scales.float()
    nibbles = torch.where(by_column(scales < 0, 8, nibbles.shape[1]), nibbles ^ 0x88, nibbles)
    nibbles = nibbles.masked_fill(by_column(scales == 0, 8, nibbles.shape[1]), 0)
    bits = (scales.abs() * 2.0**NVFP4_SCALE_EXPONENT).bfloat16().view(torch.int16)
    return pack_nibbles(nibbles, NVFP4), pad_to_strips(((bits >> 4) & 0xFF).byte(), 16)


def _nvfp4_scales(scale_bytes: Tensor) -> Tensor:
    bits = (scale_bytes.short() << 4) | NVFP4_SCALE_HIGH_BITS
    return bits.view(torch.bfloat16).float() * 2.0**-NVFP4_SCALE_EXPONENT


def unpack(weight: PackedWeight, columns: int) -> Tensor:
    """One matrix in float32, as the kernels multiply by it: INT4 is rounded to the type of its scales."""
    if weight.encoding == PLAIN:
        return weight.values.float()
    values = _unpack_fp8(weight.values) if weight.encoding == FP8 else _scaled_codes(weight)
    if weight.row_scales is not None:
        values *= weight.row_scales.repeat_interleave(rows_per_scale(weight.encoding), dim=0)[: len(values)]
    return values[:, :columns]


def _scaled_codes(weight: PackedWeight) -> Tensor:
    assert weight.scales is not None
    codes = _unpack_nibbles(weight.values, weight.encoding).unflatten(1, (-1, group_size(weight)))
    scales = weight.scales[:, :, None]
    if weight.encoding == NVFP4:
        return (e2m1_values(codes) * _nvfp4_scales(scales)).flatten(1)
    if weight.encoding == MXFP4:
        return (e2m1_values(codes) * e8m0_values(scales)).flatten(1)
    zero_points = SYMMETRIC_ZERO_POINT if weight.zero_points is None else weight.zero_points[:, :, None]
    return ((codes.float() - zero_points) * scales).to(scales.dtype).float().flatten(1)
