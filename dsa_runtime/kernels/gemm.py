"""One GEMM for dense layers, experts and thin split-K products, with 128 x 128 block scales or none.

It computes the transposed product, weights by rows. The weights then fill the 64-wide side of the tensor core, and
a decode step's few rows take the narrow side.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import bf16_linear, cluster_linear, paired_linear, thin
from dsa_runtime.kernels.launch import begin, launch, multiprocessors, power_of_two
from dsa_runtime.kernels.rowwise import sum_parts
from dsa_runtime.kernels.tiles import GROUP
from dsa_runtime.memory import layout
from dsa_runtime.memory.paging import cdiv

MAX_SPLITS = 16
LONG_INPUTS = 4096  # with fewer inputs, summing the splits takes longer than they save
LONG_SPLITS = 4
CUBLAS_SPLIT_ROWS = 256  # with more rows, cuBLAS is faster than our kernel on a split product


class Tiling(NamedTuple):
    """One program's rows, outputs and warps, and the depth of its pipeline."""

    rows: int
    outputs: int
    warps: int
    stages: int
    unroll: int = 1  # groups of inputs in a stage


def tiling(rows: int, outputs: int, itemsize: int) -> Tiling:
    """The tiles of a dense product. Few rows are bound by the weights' latency, so they take small, deep ones."""
    if itemsize == 1 and rows <= (64 if outputs <= 4096 else 32):
        return Tiling(16, 64, 4, 8)
    if rows <= 32:
        return Tiling(max(power_of_two(rows), 16), 64, 4, 4)
    if rows <= (128 if outputs <= 4096 else 64):
        return Tiling(32, 64, 4, 8 // itemsize)
    if rows <= 512 or outputs <= 512:
        return Tiling(64, 64, 4, 4 if itemsize == 1 else 3)
    return Tiling(64, 128, 4, 3) if itemsize == 1 else Tiling(128, 128, 8, 3)


def expert_tiling(rows: int, inputs: int, itemsize: int) -> Tiling:
    """The tiles for experts that take `rows` on average."""
    if rows <= 8:
        return Tiling(16, 64, 4, 4, 2 // itemsize) if inputs > 512 else Tiling(16, 128, 4, 3)
    return Tiling(32 if rows <= 32 else 64, 128, 4, 3)


@triton.jit
def _expert_tile(
    tile: tl.tensor, counts: tl.tensor, EXPERTS: tl.constexpr, SPAN: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert that a tile belongs to, the tile's number within it, and its row count: 0 past the last tile."""
    index = tl.arange(0, SPAN)
    count = tl.load(counts + index, index < EXPERTS, 0)
    tiles = tl.cdiv(count, BLOCK_ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    return expert, tile - tl.sum(tl.where(earlier, tiles, 0)), tl.sum(tl.where(index == expert, count, 0))


@triton.jit
def rows_of_tile(
    tile: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    EXPERTS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its rows, which of those exist, and whether the whole tile has nothing to do.

    The product is dense without `members`. Otherwise they and `counts` are those of `grouped_linear`.
    """
    place = tl.arange(0, BLOCK_ROWS)
    if members is None:
        expert = tl.zeros((), tl.int32)
        row = tile * BLOCK_ROWS + place
        live = row < rows
        is_idle = False
    elif counts is None:
        expert = tl.load(members + tile)
        row = tile + place
        live = place == 0
        is_idle = (expert < 0) | (expert >= EXPERTS)
    else:
        expert, tile, count = _expert_tile(tile, counts, EXPERTS, SPAN, BLOCK_ROWS)
        member = tile * BLOCK_ROWS + place
        live = member < count
        row = tl.load(members + expert.to(tl.int64) * rows + member, live, 0)
        is_idle = count == 0
    return expert.to(tl.int64), row, live, is_idle


@triton.jit(do_not_specialize=["rows", "row_tiles"])
def _gemm_kernel(
    x: tl.tensor, x_scale: tl.tensor, weight: tl.tensor, weight_scale: tl.tensor, out: tl.tensor,
    counts: tl.tensor, members: tl.tensor, rows: tl.tensor, row_tiles: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, STEPS: tl.constexpr, EXPERTS: tl.constexpr, SPAN: tl.constexpr,
    FANOUT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
    ADDS: tl.constexpr, COLUMN_SCALES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one split of a product: a dense one, or with `members` one of `grouped_linear`'s."""
    begin(PDL)
    N_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    N_GROUPS: tl.constexpr = (N + GROUP - 1) // GROUP
    K_GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    # Programs that run together share both operands in L2.
    row_tile, n_tile = tl.swizzle2d(tl.program_id(0) // N_TILES, tl.program_id(0) % N_TILES, row_tiles, N_TILES, 8)
    expert, row, live, is_idle = rows_of_tile(row_tile, rows, counts, members, EXPERTS, SPAN, BLOCK_ROWS)
    if is_idle:
        return
    source = (row // FANOUT).to(tl.int64)
    split = tl.program_id(1)
    n = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    k = split * STEPS * GROUP + tl.arange(0, GROUP)
    x += source[:, None] * K + k[None, :]
    weight += (expert * N + n[:, None]) * K + k[None, :]
    if weight_scale is not None:
        weight_scale += (expert * N_GROUPS + n_tile * BLOCK_N // GROUP) * K_GROUPS + split * STEPS

    total = tl.zeros((BLOCK_N, BLOCK_ROWS), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES, loop_unroll_factor=UNROLL):
        x_live = live[:, None]
        w_live = n[:, None] < N
        if K != K_GROUPS * GROUP:
            inside = k[None, :] + step * GROUP < K
            x_live = x_live & inside
            w_live = w_live & inside
        a = tl.load(x + step * GROUP, x_live, 0.0)
        w = tl.load(weight + step * GROUP, w_live, 0.0)
        if x_scale is not None:
            if COLUMN_SCALES:
                scale = tl.load(x_scale + source + (split * STEPS + step) * tl.cdiv(rows, 4) * 4, live, 0.0)
            else:
                scale = tl.load(x_scale + source * K_GROUPS + split * STEPS + step, live, 0.0)
            total += tl.dot(w, tl.trans(a)) * (scale * tl.load(weight_scale + step))[None, :]
        else:
            if weight_scale is not None:
                w = (w.to(tl.float32) * tl.load(weight_scale + step)).to(a.dtype)
            total = tl.dot(w, tl.trans(a), total)
    out += (split * rows + row[None, :].to(tl.int64)) * N + n[:, None]
    if ADDS:  # before rounding, or a small addend would be lost
        total += tl.load(out, live[None, :] & (n[:, None] < N), 0.0)
    tl.store(out, total, live[None, :] & (n[:, None] < N))


def _gemm(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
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
    experts = 1 if members is None else len(weight)
    steps = cdiv(k, layout.GROUP) // splits
    unroll = 1 if steps % tile.unroll else tile.unroll
    launch(
        _gemm_kernel, (row_tiles * cdiv(n, tile.outputs), splits), x, x_scale, weight, weight_scale, out, counts,
        members, rows, row_tiles, N=n, K=k, STEPS=steps, EXPERTS=experts,
        SPAN=power_of_two(experts), FANOUT=rows // len(x), BLOCK_ROWS=tile.rows, BLOCK_N=tile.outputs,
        STAGES=min(tile.stages, steps // unroll), UNROLL=unroll, ADDS=adds,
        COLUMN_SCALES=layout.lie_by_column(x_scale), num_warps=tile.warps,
    )  # fmt: skip


def _suits_cublas(x: Tensor, weight: Tensor) -> bool:
    """Whether Hopper should use cuBLAS's block-scaled GEMM, which is over twice as fast on many rows.

    It needs CUDA 13 and aligned scales.
    """
    rows, inputs = x.shape
    whole_blocks = len(weight) >= layout.GROUP and len(weight) % (layout.GROUP // 2) == 0  # the last may be a half
    aligned = rows % 4 == 0 and inputs % (4 * layout.GROUP) == 0 and whole_blocks
    return rows > 128 and aligned and int((torch.version.cuda or "0").split(".")[0]) >= 13


def linear(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    dtype: torch.dtype,
    *,
    backend: Backend,
    constant_weight: bool = True,
) -> Tensor:
    """Unless `constant_weight`, it avoids the kernels on wgmma, which read the weight early.

    See docs/kernels.md.
    """
    if weight_scale is None:
        if backend is Backend.HOPPER and constant_weight and bf16_linear.fits(x, weight, dtype):
            return bf16_linear.linear(x, weight)
        if x.dtype == dtype:
            return x @ weight.T
        if x.is_cuda:
            return torch.mm(x, weight.T, out_dtype=dtype)
    elif x_scale is not None and backend is Backend.HOPPER:
        if constant_weight and paired_linear.fits(x, x_scale, weight, dtype):
            return paired_linear.linear(x, x_scale, weight, weight_scale)
        if constant_weight and cluster_linear.fits(x, x_scale, weight, dtype):
            return cluster_linear.linear(x, x_scale, weight, weight_scale)
        if thin.fits_linear(x, weight, dtype) and not layout.lie_by_column(x_scale):
            return thin.linear(x, x_scale, weight, weight_scale)
        if _suits_cublas(x, weight):
            return torch._scaled_mm(x, weight.T, x_scale.T.contiguous().T, weight_scale.T, out_dtype=dtype)
    return _parts(x, x_scale, weight, weight_scale, dtype, 1)[0]


def _parts(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None, dtype: torch.dtype, most: int
) -> Tensor:
    """The product as [splits, rows, outputs], in at most `most` equal splits of the inputs.

    Each split is summed in order, whatever the tiling.
    """
    rows, k = x.shape
    n = len(weight)
    splits = max(count for count in range(1, max(most, 1) + 1) if cdiv(k, layout.GROUP) % count == 0)
    out = x.new_empty(splits, rows, n, dtype=dtype if splits == 1 else torch.float32)
    tile = tiling(rows, n, x.itemsize)
    _gemm(x, x_scale, weight, weight_scale, out, tile, cdiv(rows, tile.rows))
    return out


def invariant_linear(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`linear`, in splits that do not depend on the rows.

    They are those that suit one row, for which a narrow matrix would otherwise leave most multiprocessors idle.
    """
    tiles = cdiv(len(weight), tiling(1, len(weight), x.itemsize).outputs)
    worth_splitting = x.shape[1] >= LONG_INPUTS and 2 * tiles <= multiprocessors(x.device)
    parts = _parts(x, x_scale, weight, weight_scale, dtype, LONG_SPLITS if worth_splitting else 1)
    return parts[0] if len(parts) == 1 else sum_parts(parts.flatten(1), dtype).view(len(x), -1)


def split_linear(x: Tensor, weight: Tensor, invariant: bool = False) -> Tensor:
    """x @ weight.T for a weight with few rows, as float32 [splits, rows, outputs] that the consumer sums.

    Unsplit, a 160 x 6144 matrix would keep three multiprocessors busy. `invariant` splits any rows as it would few.
    """
    rows, k = x.shape
    n = len(weight)
    if rows > CUBLAS_SPLIT_ROWS and x.is_cuda and k % 32 == 0 and not invariant:
        # As one product, cuBLAS would add a kernel to sum its own splits.
        splits = 4 if rows <= 2048 else 2
        x_parts = x.view(rows, splits, -1).transpose(0, 1)
        weight_parts = weight.view(n, splits, -1).permute(1, 2, 0)
        return torch.bmm(x_parts, weight_parts, out_dtype=torch.float32)
    tile = tiling(rows, n, x.itemsize)
    filling = multiprocessors(x.device) // (cdiv(rows, tile.rows) * cdiv(n, tile.outputs))
    return _parts(x, None, weight, None, torch.float32, MAX_SPLITS if invariant else min(filling, MAX_SPLITS))


def grouped_linear(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    counts: Tensor | None,
    members: Tensor,
    onto: Tensor | None = None,
) -> Tensor:
    """For each expert e and each i in members[e, :counts[e]]: out[i] = x[i // fanout] @ weight[e].T.

    Without `counts`, members[i] is i's expert, and each i takes a tile. Given `onto`, it adds to that in place.
    The grid covers the most tiles that any routing can need, so the host never reads the counts.
    """
    experts, n = weight.shape[:2]
    rows = members.shape[-1]
    tile = expert_tiling(cdiv(rows, experts), x.shape[1], x.itemsize)
    out = x.new_empty(rows, n, dtype=torch.bfloat16) if onto is None else onto
    row_tiles = rows if counts is None else min(rows, experts + rows // tile.rows)
    _gemm(x, x_scale, weight, weight_scale, out[None], tile, row_tiles, counts, members, onto is not None)
    return out
