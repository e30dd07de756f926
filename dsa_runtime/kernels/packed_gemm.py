"""The GEMM of packed weights and BF16 activations, for dense layers and experts.

As in gemm.py, the weights take the 64-wide side of the tensor core. That is also the side that Hopper can read from
registers, so the expanded weights never pass through shared memory.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels import packed_weights
from dsa_runtime.kernels.gemm import Tiling, grouped_linear, rows_of_tile
from dsa_runtime.kernels.launch import begin, launch, multiprocessors, power_of_two, power_of_two_below
from dsa_runtime.kernels.packed_weights import PackedWeight, group_size, rows_per_scale
from dsa_runtime.kernels.rowwise import sum_parts
from dsa_runtime.kernels.unpack import STRIP, unpack_fp8, unpack_int4, unpack_mxfp4, unpack_nvfp4
from dsa_runtime.memory.paging import cdiv

NVFP4 = tl.constexpr(packed_weights.NVFP4)
MXFP4 = tl.constexpr(packed_weights.MXFP4)
FP8 = tl.constexpr(packed_weights.FP8)
SYMMETRIC_ZERO_POINT = tl.constexpr(packed_weights.SYMMETRIC_ZERO_POINT)
NVFP4_CORRECTION = tl.constexpr(2.0 ** -(packed_weights.CODE_EXPONENT + packed_weights.NVFP4_SCALE_EXPONENT))

MAX_SPLITS = 8
SPLIT_ROWS = 128  # with more, a dense product's splits would outweigh its weights
MIN_SPLIT_STRIPS = 4  # fewer would not fill the pipeline
PROGRAMS_PER_SM = 3  # that fit, for few rows. Expanding codes takes so many instructions that one leaves an SM idle
SHORT_INPUTS = 512  # such a product is mostly its first loads and its stores, which only another program can hide
VERY_SHORT_INPUTS = 256
MAX_TILES = 8  # of one program
TILE_STAGES = 3
FEWEST_ROWS = 16  # of a tile; with fewer, Triton would use the older matrix instruction
# Eight warps copy a strip's scales asynchronously only if a row has eight bytes of them, or none.
TALL_ENCODINGS = packed_weights.NVFP4, packed_weights.FP8


def tiling(rows: int, inputs: int, encoding: str) -> Tiling:
    """The tiles of a dense product. Every tile of rows expands the weights again, so tiles are as tall as fits."""
    if rows <= 32:
        return Tiling(rows=max(power_of_two(rows), FEWEST_ROWS), outputs=128, warps=4, stages=4)
    if rows <= 128 or inputs <= SHORT_INPUTS or encoding not in TALL_ENCODINGS:
        return Tiling(rows=64, outputs=128, warps=4, stages=3)
    return Tiling(rows=128, outputs=128, warps=8, stages=3)


def expert_tiling(rows: int, inputs: int, encoding: str) -> Tiling:
    """The tiles for experts that take `rows` on average. Small tiles leave room for the experts that take more."""
    return tiling(2 * rows if rows <= 32 else rows, inputs, encoding)


@triton.jit
def _load_strip(
    values: tl.tensor, scales: tl.tensor, zero_points: tl.tensor, strip: tl.tensor, ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """BF16 [outputs, STRIP] without the row scales. `strip` [outputs, 1] counts from the start of the whole stack."""
    if ENCODING == FP8:
        words = tl.load(values + strip * 32 + tl.arange(0, 32)[None, :])
        return unpack_fp8(tl.reshape(words, (strip.shape[0], 4, 4, 2)))
    else:
        words = tl.load(values + strip * 16 + tl.arange(0, 16)[None, :])
        words = tl.reshape(words, (strip.shape[0], 4, 4))
        group = strip * (STRIP // GROUP) + tl.arange(0, STRIP // GROUP)[None, :]
        scale = tl.load(scales + group)
        if ENCODING == NVFP4:
            return unpack_nvfp4(words, scale)
        elif ENCODING == MXFP4:
            return unpack_mxfp4(words, scale)
        elif zero_points is None:
            return unpack_int4(words, scale, tl.full(scale.shape, SYMMETRIC_ZERO_POINT, tl.int32))
        else:
            return unpack_int4(words, scale, tl.load(zero_points + group))


@triton.jit(do_not_specialize=["rows", "row_tiles"])
def _packed_gemm_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, zero_points: tl.tensor, row_scales: tl.tensor, out: tl.tensor,
    counts: tl.tensor, members: tl.tensor, rows: tl.tensor, row_tiles: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, STEPS: tl.constexpr, ENCODING: tl.constexpr, GROUP: tl.constexpr,
    SCALE_ROWS: tl.constexpr, EXPERTS: tl.constexpr, SPAN: tl.constexpr, FANOUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr, ADDS: tl.constexpr,
    TILES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some neighbouring tiles of one split of a product, which is dense unless there are `members`."""
    begin(PDL)
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N // TILES  # the programs of one tile of rows
    STRIPS: tl.constexpr = (K + STRIP - 1) // STRIP
    # Programs that run together share both operands in L2.
    row_tile, n_program = tl.swizzle2d(tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS, row_tiles, ACROSS, 8)
    expert, row, live, is_idle = rows_of_tile(row_tile, rows, counts, members, EXPERTS, SPAN, BLOCK_ROWS)
    if is_idle:
        return
    x += (row // FANOUT).to(tl.int64)[:, None] * K
    split = tl.program_id(1)
    out += (split * rows + row[None, :].to(tl.int64)) * N

    # One of the two loops is pipelined: that over the strips, or if the program has several tiles, that over those.
    TILE_STAGES: tl.constexpr = STAGES if TILES > 1 else 1
    UNROLL: tl.constexpr = STEPS if TILES > 1 else 1
    for tile in tl.range(TILES, num_stages=TILE_STAGES):
        n = (n_program * TILES + tile) * BLOCK_N + tl.arange(0, BLOCK_N)
        # Past the last output a tile reads the first ones again, so that the weights' loads need no mask.
        first_strip = (expert * N + n[:, None] % N) * STRIPS
        total = tl.zeros((BLOCK_N, BLOCK_ROWS), tl.float32)
        for step in tl.range(STEPS, num_stages=STAGES, loop_unroll_factor=UNROLL):
            strip = split * STEPS + step
            k = strip * STRIP + tl.arange(0, STRIP)[None, :]
            x_live = live[:, None]
            if K != STRIPS * STRIP:
                x_live = x_live & (k < K)
            a = tl.load(x + k, x_live, 0.0)
            w = _load_strip(values, scales, zero_points, first_strip + strip, ENCODING, GROUP)
            total = tl.dot(w, tl.trans(a), total)

        if ENCODING == NVFP4:
            total *= NVFP4_CORRECTION
        if row_scales is not None:
            total *= tl.load(row_scales + expert * tl.cdiv(N, SCALE_ROWS) + n % N // SCALE_ROWS)[:, None]
        stored = live[None, :] & (n[:, None] < N)
        if ADDS:  # before rounding, or a small addend would be lost
            total += tl.load(out + n[:, None], stored, 0.0)
        tl.store(out + n[:, None], total, stored)


def _gemm(
    x: Tensor,
    weight: PackedWeight,
    out: Tensor,
    tile: Tiling,
    row_tiles: int,
    counts: Tensor | None = None,
    members: Tensor | None = None,
    adds: bool = False,
) -> None:
    """Launch the kernel into `out` [splits, rows, outputs]."""
    splits, rows, n = out.shape
    k = x.shape[1]
    experts = 1 if members is None else len(weight.values)
    steps = cdiv(k, packed_weights.STRIP) // splits
    n_tiles = cdiv(n, tile.outputs)
    tiles = _tiles_per_program(x, tile, row_tiles, n_tiles)
    stages = min(tile.stages, steps) if tiles == 1 else TILE_STAGES
    launch(
        _packed_gemm_kernel, (row_tiles * n_tiles // tiles, splits), x, weight.values, weight.scales,
        weight.zero_points, weight.row_scales, out, counts, members, rows, row_tiles, N=n, K=k, STEPS=steps,
        ENCODING=weight.encoding, GROUP=group_size(weight), SCALE_ROWS=rows_per_scale(weight.encoding),
        EXPERTS=experts, SPAN=power_of_two(experts), FANOUT=rows // len(x), BLOCK_ROWS=tile.rows,
        BLOCK_N=tile.outputs, STAGES=stages, ADDS=adds, TILES=tiles, num_warps=tile.warps,
    )  # fmt: skip


def _tiles_per_program(x: Tensor, tile: Tiling, row_tiles: int, n_tiles: int) -> int:
    """With very few inputs, a tile's loads are too few to pipeline. So a program takes several, if there are plenty."""
    if x.shape[1] > VERY_SHORT_INPUTS or tile.rows > FEWEST_ROWS:  # taller tiles' stages would fill shared memory
        return 1
    waves = row_tiles * n_tiles // (PROGRAMS_PER_SM * multiprocessors(x.device))
    return math.gcd(n_tiles, power_of_two_below(min(waves // 2, MAX_TILES)))


def _splits(x: Tensor, programs: int, most: int) -> int:
    """Into how many equal parts to split the inputs, so that a product of so many programs fills the GPU."""
    strips = cdiv(x.shape[1], packed_weights.STRIP)
    filling = PROGRAMS_PER_SM * multiprocessors(x.device) // max(programs, 1)
    return math.gcd(strips, power_of_two_below(min(filling, most, strips // MIN_SPLIT_STRIPS)))


def packed_linear(
    x: Tensor, x_scale: None, weight: PackedWeight, dtype: torch.dtype, *, most_splits: int = MAX_SPLITS
) -> Tensor:
    """With one split, each row is summed in the same order whatever the tiling."""
    rows = len(x)
    n = len(weight.values)
    tile = tiling(rows, x.shape[1], weight.encoding)
    row_tiles = cdiv(rows, tile.rows)
    splits = _splits(x, row_tiles * cdiv(n, tile.outputs), most_splits) if rows <= SPLIT_ROWS else 1
    out = x.new_empty(splits, rows, n, dtype=dtype if splits == 1 else torch.float32)
    _gemm(x, weight, out, tile, row_tiles)
    return out[0] if splits == 1 else sum_parts(out.flatten(1), dtype).view(rows, n)


def grouped_packed_linear(
    x: Tensor,
    weight: PackedWeight,
    counts: Tensor | None,
    members: Tensor,
    most_splits: int = 1,
    onto: Tensor | None = None,
) -> Tensor:
    """`grouped_linear` for packed weights, as [splits, rows, outputs]: one in BF16, or several in float32.

    `onto` needs one split.
    """
    if weight.encoding == packed_weights.PLAIN:
        return grouped_linear(x, None, weight.values, None, counts, members, onto)[None]
    experts, n = weight.values.shape[:2]
    rows = members.shape[-1]
    tile = expert_tiling(cdiv(rows, experts), x.shape[1], weight.encoding)
    row_tiles = rows if counts is None else min(rows, experts + rows // tile.rows)
    splits = _splits(x, row_tiles * cdiv(n, tile.outputs), most_splits)
    if onto is None:
        out = x.new_empty(splits, rows, n, dtype=torch.bfloat16 if splits == 1 else torch.float32)
    else:
        out = onto[None]
    _gemm(x, weight, out, tile, row_tiles, counts, members, adds=onto is not None)
    return out
