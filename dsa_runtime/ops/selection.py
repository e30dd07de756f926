"""Selection: which cache slots each row attends to."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from dsa_runtime.kernels import select as kernels
from dsa_runtime.kernels.arguments import Bounds, VisibleKeys
from dsa_runtime.memory.layout import index_parts
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.ops.exact_topk import best_positions
from dsa_runtime.ops.registry import op


def request_runs(requests: Tensor) -> list[tuple[int, int]]:
    """The first row and the end of each run of rows that belong to one request."""
    _, counts = requests.unique_consecutive(return_counts=True)
    return list(pairwise([0, *counts.cumsum(0).tolist()]))


def _visibility_mask(visible: VisibleKeys, width: int) -> Tensor:
    """Boolean [rows, width]: which of its request's first cache places each row sees."""
    beyond = torch.arange(width, device=visible.prefix_lens.device) - visible.prefix_lens[:, None]
    if visible.ancestors is None:
        return beyond < 0
    is_ancestor = (visible.ancestors[:, None] >> beyond.clamp(0, 63) & 1).bool()
    return (beyond < 0) | ((beyond < 64) & is_ancestor)


def slots_at(positions: Tensor, page_table: Tensor, requests: Tensor) -> Tensor:
    """The cache slots of positions [rows, k] of each row's request. A position of -1 stays -1."""
    pages = page_table[requests[:, None], positions.clamp_min(0) // PAGE]
    return torch.where(positions < 0, -1, pages * PAGE + positions % PAGE)


def score_keys(queries: Tensor, gates: Tensor, keys: Tensor, scales: Tensor | None) -> Tensor:
    """Index scores [rows, width], for float32 `keys` [width, dim] and any FP8 `scales` [width]."""
    scores = (gates[:, None] @ (queries.float() @ keys.T).relu_())[:, 0]
    return scores if scales is None else scores.mul_(scales)


def _scores(queries: Tensor, gates: Tensor, keys: Tensor, scales: Tensor | None, mask: Tensor) -> Tensor:
    if len(mask) > 1 or mask.all():
        return score_keys(queries, gates, keys, scales)
    # A lone row of a tree gets the very product that it would in a chain, and so the same bits.
    seen = mask[0]
    found = score_keys(queries, gates, keys[seen], None if scales is None else scales[seen])
    return found.new_zeros(mask.shape).masked_scatter_(mask, found)


def _fake_select(
    queries: Tensor, gates: Tensor, cache: Tensor, visible: VisibleKeys, scratch: Tensor, bounds: Bounds, k: int
) -> Tensor:
    return _fake_select_all(visible, k)


def _fake_select_all(visible: VisibleKeys, k: int) -> Tensor:
    return visible.prefix_lens.new_empty(visible.prefix_lens.shape[0], k)


@op(
    "select",
    tuned=kernels.select,
    invariant=partial(kernels.select, invariant=True),
    fake=_fake_select,
    mutates=("scratch",),
)
def select(
    queries: Tensor, gates: Tensor, cache: Tensor, visible: VisibleKeys, scratch: Tensor, bounds: Bounds, k: int
) -> Tensor:
    """The slots of each row's k best visible keys: int32 [rows, k], in the order and with the ties of `topk`.

    A key scores sum_h gate_h * relu(query_h . key). `queries` and `gates` come from `prologue`. `scratch` is float32,
    holds at least `scratch_words`, and bounds how many rows are scored at once.
    """
    positions = select_positions(queries, gates, cache, visible, scratch, bounds, k)
    requests = visible.requests.masked_fill(positions[:, 0] < 0, 0)  # a padding row may name any entry
    return slots_at(positions, visible.page_table, requests)


def select_positions(
    queries: Tensor, gates: Tensor, cache: Tensor, visible: VisibleKeys, scratch: Tensor, bounds: Bounds, k: int
) -> Tensor:
    """The reference of `select`, up to the winners' positions in their request."""
    page_table, requests, prefix_lens, ancestors = visible
    cached_keys, cached_scales = index_parts(cache)
    out = page_table.new_empty(len(prefix_lens), k)
    most_ancestors = 0 if ancestors is None else 64
    for first, end in request_runs(requests):
        width = min(bounds.max_seq_len, int(prefix_lens[first:end].max()) + most_ancestors)
        if width <= 0:  # padding, whose pages may be anything
            out[first:end] = -1
            continue
        pages = page_table[int(requests[first]), : cdiv(width, PAGE)]
        keys = cached_keys[pages].flatten(0, 1)[:width].float()
        scales = None if cached_scales is None else cached_scales[pages].flatten()[:width]
        step = max(min(len(scratch), 2**22) // (width * queries.shape[1]), 1)
        for start in range(first, end, step):
            part = slice(start, min(start + step, end))
            mask = _visibility_mask(visible.take(part), width)
            scores = _scores(queries[part], gates[part], keys, scales, mask)
            out[part] = best_positions(scores, mask, k)
    return out


@op("select", tuned=kernels.select_all, fake=_fake_select_all)
def select_all(visible: VisibleKeys, k: int) -> Tensor:
    """The shortcut: exactly what `select` returns when no row sees more than k keys, whatever their scores."""
    mask = _visibility_mask(visible, k + 64)
    return slots_at(best_positions(mask.float(), mask, k), visible.page_table, visible.requests)
