"""The pooled indexer: one index key for every few tokens.

A page of its cache has the usual layout, with the 64 / size keys of that page's tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import pooled as kernels
from dsa_runtime.kernels import select as select_kernels
from dsa_runtime.kernels.arguments import Bounds, IndexFormat, PoolRows, PoolWeights, QueryProjection, VisiblePrefixes
from dsa_runtime.memory.layout import index_parts
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.ops.exact_topk import best_positions
from dsa_runtime.ops.indexer import KEY_NORM_EPS, encode_index, queries_like
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.registry import op, returns_nothing
from dsa_runtime.ops.selection import request_runs, score_keys, slots_at


@op("prologue", tuned=kernels.store_pooled, fake=returns_nothing, mutates=("rings", "cache"))
def store_pooled(
    raw: Tensor,
    weights: PoolWeights,
    rings: Tensor,
    rows: PoolRows,
    cache: Tensor,
    reserved: int,
    encoding: IndexFormat,
) -> None:
    """Write the key of every pool that a row completes.

    raw: float32 [rows, 2 * dim], a key before its LayerNorm and then its logits. For each channel, a pool is its keys
    under the softmax of their logits plus `places`.

    `rings` [entries, length, 2 * dim] keeps each request's latest rows, by position. It is longer than a pool and a
    window together, so drafts never overwrite the open pool, and rejected ones need no undoing. Rows with a negative
    or the `reserved` slot touch nothing.
    """
    pool_size, dim = weights.places.shape
    ring_length = rings.shape[1]
    live = (rows.slots >= 0) & (rows.slots != reserved)
    normed = F.layer_norm(raw[:, :dim], weights.gain.shape, weights.gain, weights.bias, KEY_NORM_EPS)
    tokens = torch.cat([normed, raw[:, dim:]], dim=1)
    cached_keys, cached_scales = index_parts(cache, PAGE // pool_size)
    for first, end in request_runs(rows.requests):
        live_rows = live[first:end].nonzero()[:, 0] + first
        if not len(live_rows):
            continue
        ring = rings[rows.requests[live_rows[0]]]
        positions = rows.positions[live_rows].long()

        # The first pool begins with the tokens that earlier passes left in the ring.
        start = int(positions[0])
        earlier = torch.arange(start // pool_size * pool_size, start, device=raw.device)
        closing_slots = rows.slots[live_rows][positions % pool_size == pool_size - 1].long()
        members = torch.cat([ring[earlier % ring_length], tokens[live_rows]])
        pools = members[: len(closing_slots) * pool_size].view(-1, pool_size, 2 * dim)
        pooled = ((pools[..., dim:] + weights.places).softmax(1) * pools[..., :dim]).sum(1)

        values, scales = encode_index(pooled, cache, encoding)
        where = closing_slots // PAGE, closing_slots % PAGE // pool_size
        cached_keys[where] = values
        if cached_scales is not None and scales is not None:
            cached_scales[where] = scales[:, 0]
        ring[positions[-ring_length:] % ring_length] = tokens[live_rows[-ring_length:]]


def _fake_queries(raw: Tensor, gates: Tensor, cache: Tensor, encoding: IndexFormat) -> tuple[Tensor, Tensor]:
    heads = gates.shape[1]
    return queries_like(raw, heads, raw.shape[1] // heads, cache)


@op("prologue", tuned=kernels.pooled_queries, fake=_fake_queries)
def pooled_queries(raw: Tensor, gates: Tensor, cache: Tensor, encoding: IndexFormat) -> tuple[Tensor, Tensor]:
    """What `prologue` returns, from its two projections [rows, heads * dim] and [rows, heads], without RoPE."""
    queries, scales = encode_index(raw.to(torch.float32, copy=True).view(gates.numel(), -1), cache, encoding)
    gates = gates * raw.shape[1] ** -0.5
    if scales is not None:
        gates = gates * scales.view_as(gates)
    return queries.view(*gates.shape, -1), gates


@op("prologue", tuned=kernels.pooled_keys, fake=returns_nothing, mutates=("rings", "cache"))
def pooled_keys(
    x: Tensor,
    projection: Tensor,
    weights: PoolWeights,
    rings: Tensor,
    rows: PoolRows,
    cache: Tensor,
    reserved: int,
    encoding: IndexFormat,
) -> None:
    """The key side of `pooled_prologue` alone, for passes that score nothing."""
    raw = x.float() @ projection[: 2 * len(weights.gain)].float().T
    store_pooled.reference(raw, weights, rings, rows, cache, reserved, encoding)


def _fake_prologue(
    x: Tensor, projection: Tensor, weights: PoolWeights, rings: Tensor, rows: PoolRows, cache: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    dim = weights.gain.shape[0]
    return queries_like(x, projection.shape[0] - 2 * dim, dim, cache)


@op("prologue", tuned=kernels.pooled_prologue, fake=_fake_prologue, mutates=("rings", "cache"))
def pooled_prologue(
    x: Tensor,
    projection: Tensor,
    weights: PoolWeights,
    rings: Tensor,
    rows: PoolRows,
    cache: Tensor,
    reserved: int,
    encoding: IndexFormat,
    query: QueryProjection,
    two_streams: bool,
) -> tuple[Tensor, Tensor]:
    """`store_pooled` and `pooled_queries` with their projections.

    `projection` [2 * dim + heads, hidden] gives the keys, their logits and the gates.
    """
    pooled_keys.reference(x, projection, weights, rings, rows, cache, reserved, encoding)
    raw = linear.reference(*query, x.dtype)
    gates = x.float() @ projection[2 * len(weights.gain) :].float().T
    return pooled_queries.reference(raw, gates, cache, encoding)


def _fake_select(
    queries: Tensor,
    gates: Tensor,
    cache: Tensor,
    visible: VisiblePrefixes,
    scratch: Tensor,
    bounds: Bounds,
    k: int,
    pool_size: int,
) -> Tensor:
    return queries.new_empty(queries.shape[0], k + pool_size - 1, dtype=torch.int32)


@op("select", tuned=select_kernels.select_pooled, fake=_fake_select, mutates=("scratch",))
def select_pooled(
    queries: Tensor,
    gates: Tensor,
    cache: Tensor,
    visible: VisiblePrefixes,
    scratch: Tensor,
    bounds: Bounds,
    k: int,
    pool_size: int,
) -> Tensor:
    """The slots of the tokens in each row's k / pool_size best whole pools, then of those in its open pool.

    The result is int32 [rows, k + pool_size - 1]. Scores, ties and order are as in `select`. So for a row that sees no
    more tokens than that, this is `select_all`.
    """
    page_table, requests, prefix_lens = visible
    cached_keys, cached_scales = index_parts(cache, PAGE // pool_size)
    out = prefix_lens.new_empty(len(prefix_lens), k + pool_size - 1)
    member = torch.arange(pool_size, device=cache.device)
    for first, end in request_runs(requests):
        width = max(int(prefix_lens[first:end].max()) // pool_size, 1)
        pages = page_table[requests[first], : cdiv(width * pool_size, PAGE)]
        keys = cached_keys[pages].flatten(0, 1)[:width].float()
        scales = None if cached_scales is None else cached_scales[pages].flatten()[:width]
        step = max(2**22 // (width * queries.shape[1]), 1)
        for start in range(first, end, step):
            part = slice(start, min(start + step, end))
            lengths = prefix_lens[part, None]
            scores = score_keys(queries[part], gates[part], keys, scales)
            is_whole = torch.arange(width, device=cache.device) < lengths // pool_size
            pools = best_positions(scores, is_whole, k // pool_size)[..., None]
            # An empty place takes the row's length, which sorts last and is dropped below.
            chosen = torch.where(pools < 0, lengths[..., None], pools * pool_size + member).flatten(1)
            open_pool = lengths // pool_size * pool_size + member[:-1]
            positions = torch.cat([chosen, open_pool], dim=1).sort().values
            out[part] = slots_at(torch.where(positions < lengths, positions, -1), page_table, requests[part])
    return out
