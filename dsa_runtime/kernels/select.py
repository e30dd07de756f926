"""Paged index scoring into a bounded scratch buffer, and the selection of everything that the shortcut makes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import Bounds, VisibleKeys, VisiblePrefixes
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import select as hopper
from dsa_runtime.kernels.launch import begin, launch, multiprocessors, power_of_two
from dsa_runtime.kernels.tiles import PAGE
from dsa_runtime.kernels.topk import extent, topk_into, workspace_words
from dsa_runtime.memory import layout
from dsa_runtime.memory.layout import index_parts
from dsa_runtime.memory.paging import cdiv

DIM = tl.constexpr(128)
TILE_COLUMNS = 128  # rows times heads that one read of a page serves
PROGRAMS_PER_SM = 4


@triton.jit(do_not_specialize=["rows", "tile_rows"])
def _score_kernel(
    queries: tl.tensor, gates: tl.tensor, keys: tl.tensor, scales: tl.tensor, page_table: tl.tensor,
    requests: tl.tensor, prefix_lens: tl.tensor, ancestors: tl.tensor, scores: tl.tensor, rows: tl.tensor,
    tile_rows: tl.tensor, width: tl.tensor, table_stride: tl.tensor, PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr, POOL: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Score a tile of adjacent rows against every n-th 64 keys, so that the work stays even at any real length."""
    begin(PDL)
    first = tl.program_id(0) * tile_rows
    end = tl.minimum(first + tile_rows, rows)
    row = first + tl.arange(0, ROWS)
    pair = first * HEADS + tl.arange(0, ROWS * HEADS)
    token = tl.arange(0, PAGE)
    column = tl.arange(0, DIM)[None, :]
    waiting = tl.load(requests + row, row < end, -1).to(tl.int32)
    length = tl.load(prefix_lens + row, row < end, 0).to(tl.int32) // POOL
    if ancestors is not None:
        length = extent(length, tl.load(ancestors + row, row < end, 0))
    query = tl.load(queries + pair[:, None].to(tl.int64) * DIM + column, pair[:, None] < end * HEADS, 0.0)
    gate = tl.load(gates + pair, pair < end * HEADS, 0.0)
    scores += row[None, :].to(tl.int64) * width + token[:, None]

    request = tl.max(waiting)
    while request >= 0:  # more than once only where a tile straddles requests
        in_request = waiting == request
        keys_seen = tl.minimum(tl.max(tl.where(in_request, length, 0)), width)
        table = page_table + request.to(tl.int64) * table_stride
        for index in tl.range(tl.program_id(1), tl.cdiv(keys_seen, PAGE), tl.num_programs(1), num_stages=STAGES):
            number = index if POOL == 1 else tl.minimum(index * PAGE + token, keys_seen - 1) // (PAGE // POOL)
            page = tl.load(table + number).to(tl.int64)
            within = token % (PAGE // POOL)
            key = tl.load(keys + (page * PAGE_SIZE + within * DIM)[:, None] + column)
            dots = tl.maximum(tl.dot(key, tl.trans(query)), 0.0, propagate_nan=tl.PropagateNan.ALL)
            score = tl.sum(tl.reshape(dots * gate[None, :], (PAGE, ROWS, HEADS)), 2)
            if scales is not None:
                score *= tl.load(scales + page * (PAGE_SIZE // 4) + within)[:, None]
            tl.store(scores + index * PAGE, score, in_request[None, :])
        waiting = tl.where(in_request, -1, waiting)
        request = tl.max(waiting)


def _score(
    scores: Tensor, queries: Tensor, gates: Tensor, cache: Tensor, visible: VisibleKeys, max_query_len: int, pool: int
) -> None:
    """Fill whole pages of `scores` [rows, a multiple of 64]. What lies past a row's extent means nothing."""
    rows, heads, _ = queries.shape
    width = scores.shape[1]
    most_rows = max(TILE_COLUMNS // heads, 1)
    tile_rows = cdiv(max_query_len, cdiv(max_query_len, most_rows))  # equal tiles that end where a full window ends
    tiles = cdiv(rows, tile_rows)
    splits = min(max(PROGRAMS_PER_SM * multiprocessors(cache.device) // tiles, 1), width // layout.PAGE)
    launch(
        _score_kernel, (tiles, splits), queries, gates, *index_parts(cache, layout.PAGE // pool), *visible, scores,
        rows, tile_rows, width, visible.page_table.stride(0), PAGE_SIZE=cache.stride(0), HEADS=heads,
        ROWS=power_of_two(tile_rows), STAGES=5, POOL=pool,
    )  # fmt: skip


def _width(max_seq_len: int, pool: int) -> int:
    """The scores of one row, in whole pages. Each stands for `pool` tokens."""
    return cdiv(max_seq_len, pool * layout.PAGE) * layout.PAGE


def scratch_words(max_seq_len: int, k: int, backend: Backend, pool: int = 1) -> int:
    """The 4-byte words of scratch that one row takes: its scores, and the workspace of its top-k."""
    width = _width(max_seq_len, pool)
    return width + workspace_words(width, k // pool, backend)


def select(
    queries: Tensor,
    gates: Tensor,
    cache: Tensor,
    visible: VisibleKeys,
    scratch: Tensor,
    bounds: Bounds,
    k: int,
    *,
    backend: Backend,
    pool: int = 1,
    invariant: bool = False,
    out: Tensor | None = None,
    as_positions: bool = False,
) -> Tensor:
    """Score as many rows at a time as `scratch` holds, and select from each slice before scoring the next.

    `as_positions` gives the winners' positions in their request, in place of their slots.
    """
    on_hopper = backend is Backend.HOPPER and hopper.fits_score(queries)
    score = hopper.score if on_hopper else _score
    max_query_len = bounds.max_query_len
    if invariant and not on_hopper:
        max_query_len = TILE_COLUMNS  # Triton orders the sum over heads by the tile's shape, so all tiles are full
    rows = len(queries)
    width = _width(bounds.max_seq_len, pool)
    if out is None:
        out = visible.page_table.new_empty(rows, k + pool - 1)
    slot_table = None if as_positions else visible.page_table
    step = len(scratch) // scratch_words(bounds.max_seq_len, k, backend, pool)
    if 16 < step < rows:  # equal slices, each aligned, so that one compiled kernel serves them all
        slices = cdiv(rows, step - step % 16)
        step = 16 * cdiv(rows, 16 * slices)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        slots = out[part]
        keys = visible.take(part)
        size = len(slots) * width
        scores = scratch[:size].view(-1, width)
        workspace = scratch[size:].view(torch.int32)
        # Launch nothing between these two: Hopper's top-k reads `keys` before it waits. See docs/kernels.md.
        score(scores, queries[part], gates[part], cache, keys, max_query_len, pool)
        topk_into(slots, scores, keys.prefix_lens, workspace, backend, keys.ancestors, slot_table, keys.requests, pool)
    return out


def select_pooled(
    queries: Tensor,
    gates: Tensor,
    cache: Tensor,
    prefixes: VisiblePrefixes,
    scratch: Tensor,
    bounds: Bounds,
    k: int,
    pool_size: int,
    *,
    backend: Backend,
) -> Tensor:
    visible = VisibleKeys(*prefixes, ancestors=None)
    return select(queries, gates, cache, visible, scratch, bounds, k, backend=backend, pool=pool_size)


@triton.jit
def _select_all_kernel(
    page_table: tl.tensor, requests: tl.tensor, prefix_lens: tl.tensor, ancestors: tl.tensor, out: tl.tensor,
    table_stride: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """List some of the slots that one row sees."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    table = page_table + tl.load(requests + row).to(tl.int64) * table_stride
    length = tl.load(prefix_lens + row).to(tl.int32)
    position = place
    live = place < length
    if ancestors is not None:
        # The n-th ancestor lies behind as many bits as have at most n ancestors up to them.
        seen = tl.cumsum(((tl.load(ancestors + row) >> tl.arange(0, 64).to(tl.int64)) & 1).to(tl.int32), 0)
        bit = tl.sum((seen[None, :] <= (place - length)[:, None]).to(tl.int32), 1)
        position = tl.where(live, place, length + bit)
        live = live | (bit < 64)
    slot = tl.load(table + position // PAGE, live & (place < K), 0) * PAGE + position % PAGE
    tl.store(out + row * K + place, tl.where(live, slot, -1), place < K)


def select_all(visible: VisibleKeys, k: int, *, out: Tensor | None = None) -> Tensor:
    rows = len(visible.prefix_lens)
    if out is None:
        out = visible.page_table.new_empty(rows, k)
    block = 512 if visible.ancestors is None else 128
    launch(_select_all_kernel, (rows, cdiv(k, block)), *visible, out, visible.page_table.stride(0), K=k, BLOCK=block)
    return out
