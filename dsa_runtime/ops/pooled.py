"""The pooled indexer: one index key for every few tokens.

A page of its cache has the usual layout, with the 64 / size keys of that page's tokens.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import pooled as kernels
from dsa_runtime.kernels import select as select_kernels
from dsa_runtime.memory.layout import FP8, index_parts
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.ops.exact_topk import best_positions
from dsa_runtime.ops.indexer import KEY_NORM_EPS, encode_index
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.selection import score_keys, slots_at


def _runs(requests: Tensor) -> list[tuple[int, int]]:
    """The first row and the end of each run of one request's."""
    return list(pairwise([0, *requests.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()]))


@op("prologue", tuned=kernels.store_pooled, fake=lambda *_: None, mutates=("rings", "cache"))
def store_pooled(
    raw: Tensor, gain: Tensor, bias: Tensor, places: Tensor, rings: Tensor, requests: Tensor, positions: Tensor,
    slots: Tensor, window: int, cache: Tensor, reserved: int, hadamard: bool, ue8m0: bool,
) -> None:  # fmt: skip
    """Write the key of every pool that a row completes.

    raw: float32 [rows, 2 * dim], a key before its LayerNorm and then its logits. For each channel, a pool is its keys
    under the softmax of their logits plus `places` [size, dim].

    `rings` [entries, length, 2 * dim] keeps each request's latest rows, by position. It is longer than a pool and a
    window together, so drafts never overwrite the open pool, and rejected ones need no undoing. `requests` to `window`
    are a `Batch`'s, with each request's rows in a chain. Rows with a negative or the `reserved` slot touch nothing.
    """
    (size, dim), length, live = places.shape, rings.shape[1], (slots >= 0) & (slots != reserved)
    rows = torch.cat([F.layer_norm(raw[:, :dim], gain.shape, gain, bias, KEY_NORM_EPS), raw[:, dim:]], dim=1)
    keys, scales = index_parts(cache, PAGE // size)
    for first, end in _runs(requests):
        if not len(own := live[first:end].nonzero()[:, 0] + first):
            continue
        ring, at = rings[requests[own[0]]], positions[own].long()
        opened = torch.arange(int(at[0]) // size * size, int(at[0]), device=at.device)
        closing = slots[own][at % size == size - 1].long()
        pools = torch.cat([ring[opened % length], rows[own]])[: len(closing) * size].view(-1, size, 2 * dim)
        pooled = ((pools[..., dim:] + places).softmax(1) * pools[..., :dim]).sum(1)
        values, value_scales = encode_index(pooled, cache, hadamard, ue8m0)
        where = closing // PAGE, closing % PAGE // size
        keys[where] = values
        if scales is not None and value_scales is not None:
            scales[where] = value_scales[:, 0]
        ring[at[-length:] % length] = rows[own[-length:]]


def _queries_like(raw: Tensor, gates: Tensor, cache: Tensor, *_: bool) -> tuple[Tensor, Tensor]:
    dtype = FP8 if cache.dtype == torch.uint8 else cache.dtype
    return raw.new_empty(*gates.shape, raw.shape[1] // gates.shape[1], dtype=dtype), gates.new_empty(gates.shape)


@op("prologue", tuned=kernels.pooled_queries, fake=_queries_like)
def pooled_queries(raw: Tensor, gates: Tensor, cache: Tensor, hadamard: bool, ue8m0: bool) -> tuple[Tensor, Tensor]:
    """What `prologue` returns, from its two projections [rows, heads * dim] and [rows, heads], without RoPE."""
    queries, scales = encode_index(raw.to(torch.float32, copy=True).view(gates.numel(), -1), cache, hadamard, ue8m0)
    gates = gates * raw.shape[1] ** -0.5
    return queries.view(*gates.shape, -1), gates if scales is None else gates * scales.view_as(gates)


@op("prologue", tuned=kernels.pooled_keys, fake=lambda *_: None, mutates=("rings", "cache"))
def pooled_keys(
    x: Tensor, weight: Tensor, gain: Tensor, bias: Tensor, places: Tensor, rings: Tensor, requests: Tensor,
    positions: Tensor, slots: Tensor, window: int, cache: Tensor, reserved: int, hadamard: bool, ue8m0: bool,
) -> None:  # fmt: skip
    """The key side of `pooled_prologue` alone, for passes that score nothing."""
    raw, rows = x.float() @ weight[: 2 * len(gain)].float().T, (requests, positions, slots, window)
    store_pooled.reference(raw, gain, bias, places, rings, *rows, cache, reserved, hadamard, ue8m0)


def _prologue_like(x: Tensor, weight: Tensor, gain: Tensor, *args: Tensor) -> tuple[Tensor, Tensor]:
    heads = weight.shape[0] - 2 * gain.shape[0]
    gates = x.new_empty(x.shape[0], heads, dtype=torch.float32)
    return _queries_like(x.new_empty(x.shape[0], heads * gain.shape[0]), gates, args[7])


@op("prologue", tuned=kernels.pooled_prologue, fake=_prologue_like, mutates=("rings", "cache"))
def pooled_prologue(
    x: Tensor, weight: Tensor, gain: Tensor, bias: Tensor, places: Tensor, rings: Tensor, requests: Tensor,
    positions: Tensor, slots: Tensor, window: int, cache: Tensor, reserved: int, hadamard: bool, ue8m0: bool,
    latent: Tensor, latent_scale: Tensor | None, query_weight: Tensor, query_scale: Tensor | None, two_streams: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`store_pooled` and `pooled_queries` with their projections.

    `weight` [2 * dim + heads, hidden] gives the keys, their logits and the gates. `latent` and `query_weight` are
    operands of `linear`.
    """
    rows = requests, positions, slots, window
    pooled_keys.reference(x, weight, gain, bias, places, rings, *rows, cache, reserved, hadamard, ue8m0)
    raw = linear.reference(latent, latent_scale, query_weight, query_scale, x.dtype)
    return pooled_queries.reference(raw, x.float() @ weight[2 * len(gain) :].float().T, cache, hadamard, ue8m0)


def _selection_like(queries: Tensor, *args: int) -> Tensor:
    return queries.new_empty(queries.shape[0], args[-1] + args[-2] - 1, dtype=torch.int32)


@op("select", tuned=select_kernels.select_pooled, fake=_selection_like, mutates=("scratch",))
def select_pooled(
    queries: Tensor, gates: Tensor, cache: Tensor, page_table: Tensor, requests: Tensor, prefix: Tensor,
    scratch: Tensor, context: int, window: int, k: int, size: int,
) -> Tensor:  # fmt: skip
    """The slots of the tokens in each row's k / size best whole pools, then of its open pool: [rows, k + size - 1].

    Arguments, scores, ties and order are as in `select`. So up to k + size - 1 visible tokens, this is `select_all`.
    """
    cached_keys, cached_scales = index_parts(cache, PAGE // size)
    out, within = prefix.new_empty(len(prefix), k + size - 1), torch.arange(size, device=prefix.device)
    for first, end in _runs(requests):
        width = max(int(prefix[first:end].max()) // size, 1)
        pages = page_table[requests[first], : cdiv(width * size, PAGE)]
        keys = cached_keys[pages].flatten(0, 1)[:width].float()
        scales = None if cached_scales is None else cached_scales[pages].flatten()[:width]
        for start in range(first, end, step := max(2**22 // (width * queries.shape[1]), 1)):
            part = slice(start, min(start + step, end))
            scores, seen = score_keys(queries[part], gates[part], keys, scales), prefix[part, None]
            pools = best_positions(scores, torch.arange(width, device=seen.device) < seen // size, k // size)
            whole = torch.where(pools[..., None] < 0, seen[..., None], pools[..., None] * size + within).flatten(1)
            tokens = torch.cat([whole, seen // size * size + within[:-1]], dim=1).sort().values
            out[part] = slots_at(torch.where(tokens < seen, tokens, -1), page_table, requests[part])
    return out
