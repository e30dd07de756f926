"""Sparse MLA over a paged latent cache, and that cache's writer.

Few heads take the narrow side of the tensor core and keys the wide one, so that 8 heads cost an eighth of 64.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import CacheTarget, Norm, Rope
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import attend as hopper
from dsa_runtime.kernels.launch import begin, launch, multiprocessors, power_of_two
from dsa_runtime.kernels.tiles import GROUP, rotate, to_fp8
from dsa_runtime.memory.layout import latent_parts
from dsa_runtime.memory.paging import cdiv

LATENT = tl.constexpr(512)
ROPE = tl.constexpr(64)
GROUPS = tl.constexpr(4)
HALF_BOOST = tl.constexpr(64.0)  # centres float16 on the latents: a group's largest may lie between 1e-4 and 1,000
LOG2_E = 1.4426950408889634
LN_2 = tl.constexpr(1 / LOG2_E)
INVARIANT_HEADS = 256  # the invariant form splits a row's keys as suits a batch with this many, whatever its own
SLICE_ROWS = 64  # so many rows at a time bound its partial results, which a whole prefill would need GBs for


class Tiling(NamedTuple):
    """One program's heads, keys and warps, and how many programs split a row's keys."""

    heads: int
    keys: int
    splits: int
    warps: int


def tiling(rows: int, heads: int, k: int, sms: int) -> Tiling:
    """Choose the tiles, and split each row's keys until the launch fills the device."""
    # No blocks of 16 or 32 heads: ptxas 12.8 miscompiles them, as tests/kernels/test_compile.py explains.
    few_heads = heads <= 16
    block = 8 if few_heads else 64
    warps = 4 if few_heads else 8
    wanted_programs = 4 * sms if few_heads else sms // 2
    programs = rows * cdiv(heads, block)
    keys = 32 if block == 64 or programs * cdiv(k, 32) <= sms else 64  # 64 heads by 64 keys would spill
    splits = min(power_of_two(cdiv(wanted_programs, programs)), power_of_two(cdiv(k, keys)), 64)
    return Tiling(block, keys, splits, warps)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, for an `a` with a row for each head."""
    if a.shape[0] < 64:
        return tl.trans(tl.dot(tl.trans(b), tl.trans(a), tl.trans(total)))
    else:
        return tl.dot(a, b, total)


@triton.jit
def _natural_log_sum(best: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """The natural logarithm of mass * 2 ** best, or -inf where no key has raised `best` from its floor."""
    return tl.where(best > -1e29, (best + tl.log2(mass)) * LN_2, float("-inf"))


@triton.jit
def _attend_kernel(
    queries: tl.tensor, rotated_queries: tl.tensor, latents: tl.tensor, scales: tl.tensor, rotated: tl.tensor,
    selection: tl.tensor, out: tl.tensor, log_sums: tl.tensor, scale: tl.tensor, cache_scale: tl.tensor,
    out_log_sums: tl.tensor, LATENT_STRIDE: tl.constexpr,
    ROPE_STRIDE: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to one split of a row's keys, for a block of heads. With several splits, `out` is float32 partials."""
    begin(PDL)
    HEAD_BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64)
    split = tl.program_id(1)
    head = tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    column = tl.arange(0, LATENT)
    rope_column = tl.arange(0, ROPE)
    live = head < HEADS
    vector = row * HEADS + head
    query = tl.load(queries + vector[:, None] * LATENT + column[None, :], live[:, None], 0.0)
    if rotated is not None:
        rotated_query = tl.load(rotated_queries + vector[:, None] * ROPE + rope_column[None, :], live[:, None], 0.0)
    # e4m3 widens to float16 in one instruction, to bfloat16 in three. But a converted query stays in registers, where
    # 64 heads do not fit.
    HALF: tl.constexpr = scales is not None and BLOCK_HEADS < 64
    if HALF:
        query = (query.to(tl.float32) / HALF_BOOST).to(tl.float16)
    selection += row * K + split * SPAN
    limit = K - split * SPAN
    if SPAN > 4 * BLOCK_KEYS:  # a short context leaves most of its selection empty
        place = tl.arange(0, SPAN)
        end = tl.max(tl.where(tl.load(selection + place, place < limit, -1) >= 0, place + 1, 0))
    else:
        end = SPAN

    # The online softmax, a tile of keys at a time. A finite floor keeps an empty tile from computing inf - inf.
    best = tl.full((BLOCK_HEADS,), -1e30, tl.float32)
    mass = tl.zeros((BLOCK_HEADS, BLOCK_KEYS), tl.float32)
    total = tl.zeros((BLOCK_HEADS, LATENT), tl.float32)
    for start in tl.range(0, end, BLOCK_KEYS, num_stages=1):  # more stages cost more occupancy than they gain
        index = start + tl.arange(0, BLOCK_KEYS)
        slot = tl.load(selection + index, index < limit, -1).to(tl.int64)[:, None]
        if rotated is not None:
            rotated_key = tl.load(rotated + slot * ROPE_STRIDE + rope_column[None, :], slot >= 0, 0.0)
            rotated_key = rotated_key.to(rotated_query.dtype)
        if scales is None:
            key = tl.load(latents + slot * LATENT_STRIDE + column[None, :], slot >= 0, 0.0).to(query.dtype)
        else:
            group = tl.arange(0, GROUPS)[None, :, None]
            wide = slot[:, :, None]
            at = wide * LATENT_STRIDE + group * GROUP + tl.arange(0, GROUP)[None, None, :]
            values = tl.load(latents + at, wide >= 0, 0.0).to(tl.float16)
            factor = tl.load(scales + wide * (LATENT_STRIDE // 4) + group, wide >= 0, 0.0)
            if HALF:
                factor = (factor * HALF_BOOST).to(tl.float16)
            key = tl.reshape((values * factor).to(query.dtype), (BLOCK_KEYS, LATENT))
        logits = tl.zeros_like(mass)
        if rotated is not None:
            logits = _product(rotated_query, tl.trans(rotated_key), logits)
        logits = _product(query, tl.trans(key), logits)
        logits = tl.where(tl.trans(slot) >= 0, logits * scale, float("-inf"))
        new_best = tl.maximum(best, tl.max(logits, 1))
        decay = tl.exp2(best - new_best)[:, None]
        weights = tl.exp2(logits - new_best[:, None])
        best = new_best
        mass = mass * decay + weights
        total = _product(weights.to(key.dtype), key, total * decay)

    norm = tl.maximum(tl.sum(mass, 1), 1e-30)
    part = vector * SPLITS + split
    divisor = norm * HALF_BOOST if HALF else norm
    if cache_scale is not None:
        divisor /= cache_scale
    tl.store(out + part[:, None] * LATENT + column[None, :], total * (1 / divisor)[:, None], live[:, None])
    if SPLITS > 1:
        tl.store(log_sums + part, best + tl.log2(norm), live)
    elif out_log_sums is not None:
        tl.store(out_log_sums + vector, _natural_log_sum(best, norm), live)


@triton.jit
def _merge_kernel(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, out_log_sums: tl.tensor, SPLITS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the splits' results for some columns of one row's head, weighted by their softmax sums."""
    begin(PDL)
    vector = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part = vector * SPLITS + tl.arange(0, SPLITS)[:, None]
    values = tl.load(parts + part * LATENT + column[None, :])
    log_sum = tl.load(log_sums + part)
    weight = tl.exp2(log_sum - tl.max(log_sum))
    tl.store(out + vector * LATENT + column, tl.sum(values * weight, 0) / tl.sum(weight))
    if out_log_sums is not None:
        tl.store(out_log_sums + vector, _natural_log_sum(tl.max(log_sum), tl.sum(weight)), tl.program_id(1) == 0)


def _attend_in_triton(
    queries: Tensor,
    rotated_queries: Tensor,
    cache: Tensor,
    selection: Tensor,
    scale: float,
    tiled_for: int,
    out: Tensor,
    out_log_sums: Tensor | None = None,
    cache_scale: float | None = None,
) -> None:
    """Attend in the splits that suit `tiled_for` rows, and merge them. `scale` gives scores in base 2."""
    rows, heads, width = queries.shape
    k = selection.shape[1]
    rope = rotated_queries.shape[2]
    queries = queries.contiguous()
    rotated_queries = rotated_queries.contiguous()
    latents, scales, rotated = latent_parts(cache, rope)
    tile = tiling(tiled_for, heads, k, multiprocessors(cache.device))
    parts = out
    log_sums = None
    if tile.splits > 1:
        parts = out.new_empty(rows, heads, tile.splits, width, dtype=torch.float32)
        log_sums = parts.new_empty(rows, heads, tile.splits)
    launch(
        _attend_kernel, (rows * cdiv(heads, tile.heads), tile.splits), queries, rotated_queries, latents, scales,
        rotated if rope else None, selection, parts, log_sums, scale, cache_scale, out_log_sums,
        LATENT_STRIDE=latents.stride(0), ROPE_STRIDE=rotated.stride(0), HEADS=heads, K=k, SPLITS=tile.splits,
        SPAN=max(power_of_two(k) // tile.splits, tile.keys), BLOCK_HEADS=tile.heads, BLOCK_KEYS=tile.keys,
        num_warps=tile.warps,
    )  # fmt: skip
    if tile.splits > 1:
        block = min(2048 // tile.splits, width)
        grid = rows * heads, width // block
        launch(_merge_kernel, grid, parts, log_sums, out, out_log_sums, SPLITS=tile.splits, BLOCK=block)


def attend(
    queries: Tensor,
    rotated_queries: Tensor,
    cache: Tensor,
    selection: Tensor,
    scale: float,
    *,
    backend: Backend,
    invariant: bool = False,
) -> Tensor:
    rows, heads, _ = queries.shape
    tiled_for = cdiv(INVARIANT_HEADS, max(heads, 16)) if invariant else rows
    scale *= LOG2_E
    out = queries.new_empty(queries.shape)
    if backend is Backend.HOPPER and hopper.fits(cache, selection.shape[1]):
        call = hopper.Call(queries, rotated_queries, cache, scale, out, None)
        hopper.attend(call, selection, tiled_for, invariant)
    elif not invariant or rows <= SLICE_ROWS:
        _attend_in_triton(queries, rotated_queries, cache, selection, scale, tiled_for, out)
    else:
        for start in range(0, rows, SLICE_ROWS):
            part = slice(start, start + SLICE_ROWS)
            _attend_in_triton(queries[part], rotated_queries[part], cache, selection[part], scale, tiled_for, out[part])
    return out


def attend_into(
    queries: Tensor,
    rotated_queries: Tensor,
    cache: Tensor,
    selection: Tensor,
    scale: float,
    out: Tensor,
    log_sums: Tensor | None,
    cache_scale: float,
    *,
    backend: Backend,
) -> None:
    rows = len(queries)
    scale *= LOG2_E * cache_scale
    if backend is Backend.HOPPER and hopper.fits(cache, selection.shape[1]):
        hopper.attend(hopper.Call(queries, rotated_queries, cache, scale, out, log_sums), selection, rows)
    else:
        factor = None if cache_scale == 1 else cache_scale
        _attend_in_triton(queries, rotated_queries, cache, selection, scale, rows, out, log_sums, factor)


@triton.jit
def _store_latent_kernel(
    raw: tl.tensor, gain: tl.tensor, table: tl.tensor, positions: tl.tensor, slots: tl.tensor, latents: tl.tensor,
    scales: tl.tensor, rotated: tl.tensor, reserved: tl.tensor, raw_stride: tl.tensor, eps: tl.tensor,
    LATENT_STRIDE: tl.constexpr, ROPE_STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Normalize, rotate and store one row."""
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS)
    rope_column = tl.arange(0, ROPE)[None, :]
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    gains = tl.load(gain + column).to(tl.float32)
    begin(PDL)
    slot = tl.load(slots + row).to(tl.int64)
    latent = tl.load(raw + row * raw_stride + column).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps) * gains
    if rotated is not None:
        key = tl.load(raw + row * raw_stride + LATENT + rope_column).to(tl.float32)
        key = rotate(key, table, tl.load(positions + row), INTERLEAVED)
    if (slot >= 0) & (slot != reserved):
        if rotated is not None:
            tl.store(rotated + slot * ROPE_STRIDE + rope_column, key)
        if scales is None:
            tl.store(latents + slot * LATENT_STRIDE + column, latent)
        else:
            values, scale = to_fp8(latent, False)
            tl.store(latents + slot * LATENT_STRIDE + column, values)
            tl.store(scales + slot * (LATENT_STRIDE // 4) + group, scale)


def store_latent(raw: Tensor, norm: Norm, rope: Rope, target: CacheTarget, interleaved: bool) -> None:
    rope_width = rope.table.shape[1]
    latents, scales, rotated = latent_parts(target.cache, rope_width)
    launch(
        _store_latent_kernel, (len(raw),), raw, norm.gain, rope.table, rope.positions, target.slots, latents, scales,
        rotated if rope_width else None, target.reserved, raw.stride(0), norm.eps, LATENT_STRIDE=latents.stride(0),
        ROPE_STRIDE=rotated.stride(0), INTERLEAVED=interleaved, num_warps=2,
    )  # fmt: skip
