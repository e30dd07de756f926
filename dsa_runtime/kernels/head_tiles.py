"""Each head's BF16 product for many rows, with the RoPE or the quantization that goes with it.

Both launchers take the extent of a dense chunk, or None. They leave out the products of the tiles within it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import Rope
from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.kernels.rowwise import operand_like
from dsa_runtime.kernels.tiles import FP8_MAX, GROUP, MIN_AMAX
from dsa_runtime.memory import layout
from dsa_runtime.memory.paging import cdiv

ROPE = tl.constexpr(64)
STEP = tl.constexpr(64)  # inputs in a stage of the pipeline


class Tiling(NamedTuple):
    """One program's rows and warps, and the depth of its pipeline. It has 128 outputs."""

    rows: int
    warps: int
    stages: int


FEW_ROWS = 512  # up to here, larger tiles would leave multiprocessors idle
SMALL_TILES = Tiling(64, 4, 4)
LARGE_TILES = Tiling(128, 8, 3)


@triton.jit
def _is_skipped(extent: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """Whether all of this program's rows are the dense chunk's."""
    if extent is None:
        return False
    else:
        first = tl.program_id(2) * BLOCK_ROWS
        return (tl.load(extent) <= first) & (first + BLOCK_ROWS <= tl.load(extent + 1))


@triton.jit
def _product(
    x: tl.tensor, weight: tl.tensor, live: tl.tensor, weight_a: tl.tensor, weight_b: tl.tensor, A: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """This program's tile, given pointers to its rows of one head [rows, 1] and to that head's matrix."""
    a = tl.arange(0, STEP)
    b = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    x += a[None, :]
    weight += a[:, None] * weight_a + b[None, :] * weight_b
    total = tl.zeros((x.shape[0], GROUP), tl.float32)
    for start in tl.range(0, A, STEP, num_stages=STAGES):
        total = tl.dot(tl.load(x + start, live, 0.0), tl.load(weight + start * weight_a), total)
    return total.to(tl.bfloat16)


@triton.jit(do_not_specialize=["rows"])
def _absorb_tile_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, table: tl.tensor, positions: tl.tensor, rotated: tl.tensor,
    extent: tl.tensor, rows: tl.tensor, x_row: tl.tensor, x_head: tl.tensor, weight_head: tl.tensor,
    weight_a: tl.tensor, weight_b: tl.tensor, A: tl.constexpr, B: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    STAGES: tl.constexpr, INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one head's product. One more program rotates the columns that follow the first A."""
    begin(PDL)
    head = tl.program_id(1)
    row = tl.program_id(2).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    live = row < rows
    x += row * x_row + head * x_head
    vector = row * tl.num_programs(1) + head
    if tl.program_id(0) * GROUP == B:
        pair = tl.arange(0, ROPE // 2)[None, :]
        column = tl.arange(0, ROPE)[None, :]
        angle = table + tl.load(positions + row, live, 0).to(tl.int64) * ROPE + pair
        cos = tl.load(angle)
        sin = tl.load(angle + ROPE // 2)
        if INTERLEAVED:
            pairs = tl.load(x + A + column, live, 0.0).to(tl.float32)
            left, right = tl.split(tl.reshape(pairs, (BLOCK_ROWS, ROPE // 2, 2)))
            pairs = tl.interleave(left * cos - right * sin, right * cos + left * sin)
            tl.store(rotated + vector * ROPE + column, pairs, live)
        else:
            left = tl.load(x + A + pair, live, 0.0).to(tl.float32)
            right = tl.load(x + A + ROPE // 2 + pair, live, 0.0).to(tl.float32)
            tl.store(rotated + vector * ROPE + pair, left * cos - right * sin, live)
            tl.store(rotated + vector * ROPE + ROPE // 2 + pair, right * cos + left * sin, live)
    elif not _is_skipped(extent, BLOCK_ROWS):
        total = _product(x, weight + head * weight_head, live, weight_a, weight_b, A, STAGES)
        tl.store(out + vector * B + tl.program_id(0) * GROUP + tl.arange(0, GROUP)[None, :], total, live)


@triton.jit
def _to_fp8(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`to_fp8` for a large tile, on which its exact divisions would take longer than the product.

    A quotient is corrected by its remainder instead, as `divide` does in the CUDA kernels.
    """
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1), MIN_AMAX), FP8_MAX)
    inverse = (1 / scale)[:, None]
    quotient = x * inverse
    remainder = tl.fma(-quotient, scale[:, None], x)
    return tl.fma(remainder, inverse, quotient).to(tl.float8e4nv), scale


@triton.jit(do_not_specialize=["rows"])
def _quantized_tile_kernel(
    x: tl.tensor, weight: tl.tensor, values: tl.tensor, scales: tl.tensor, extent: tl.tensor, rows: tl.tensor,
    x_row: tl.tensor, x_head: tl.tensor, weight_head: tl.tensor, weight_a: tl.tensor, weight_b: tl.tensor,
    A: tl.constexpr, BLOCK_ROWS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one head's product, in FP8."""
    begin(PDL)
    if _is_skipped(extent, BLOCK_ROWS):
        return
    head = tl.program_id(1)
    row = tl.program_id(2).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = row < rows
    x += row[:, None] * x_row + head * x_head
    total = _product(x, weight + head * weight_head, live[:, None], weight_a, weight_b, A, STAGES)
    tile, scale = _to_fp8(total.to(tl.float32))
    group = (row * tl.num_programs(1) + head) * tl.num_programs(0) + tl.program_id(0)
    tl.store(values + group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], tile, live[:, None])
    tl.store(scales + group, scale, live)


def fits(x: Tensor, weight: Tensor) -> bool:
    _, inputs, outputs = weight.shape
    return x.dtype == torch.bfloat16 and inputs % STEP.value == 0 and outputs % layout.GROUP == 0


def absorb(
    queries: Tensor, weight: Tensor, angles: Rope, interleaved: bool, extent: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The queries' parts in the latent space and under RoPE. It rotates those of the dense chunk too."""
    rows = len(queries)
    heads, nope, latent = weight.shape
    out = queries.new_empty(rows, heads, latent)
    rotated = queries.new_empty(rows, heads, ROPE.value)
    tile = SMALL_TILES if rows <= FEW_ROWS else LARGE_TILES
    launch(
        _absorb_tile_kernel, (latent // layout.GROUP + 1, heads, cdiv(rows, tile.rows)), queries, weight, out, *angles,
        rotated, extent, rows, *queries.stride()[:2], *weight.stride(), A=nope, B=latent, BLOCK_ROWS=tile.rows,
        STAGES=tile.stages, INTERLEAVED=interleaved, num_warps=tile.warps,
    )  # fmt: skip
    return out, rotated


def per_head_fp8(x: Tensor, weight: Tensor, extent: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The heads' products side by side, as FP8 values and their scales."""
    rows = len(x)
    heads, inputs, outputs = weight.shape
    values, scales = operand_like(x.new_empty(1, heads * outputs).expand(rows, -1))
    tile = SMALL_TILES if rows <= FEW_ROWS else LARGE_TILES
    launch(
        _quantized_tile_kernel, (outputs // layout.GROUP, heads, cdiv(rows, tile.rows)), x, weight, values, scales,
        extent, rows, *x.stride()[:2], *weight.stride(), A=inputs, BLOCK_ROWS=tile.rows, STAGES=tile.stages,
        num_warps=tile.warps,
    )  # fmt: skip
    return values, scales
