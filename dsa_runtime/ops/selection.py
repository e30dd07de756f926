"""Selection: which cache slots each row attends to."""

from functools import partial

import torch
from torch import Tensor

from dsa_runtime.kernels import select as kernels
from dsa_runtime.memory.layout import index_parts
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.ops.exact_topk import best_positions
from dsa_runtime.ops.registry import op


def _visible(prefix: Tensor, ancestors: Tensor | None, width: int) -> Tensor:
    beyond = torch.arange(width, device=prefix.device) - prefix[:, None]
    if ancestors is None:
        return beyond < 0
    return (beyond < 0) | ((beyond < 64) & (ancestors[:, None] >> beyond.clamp(0, 63) & 1).bool())


def slots_at(positions: Tensor, page_table: Tensor, requests: Tensor) -> Tensor:
    pages = page_table[requests[:, None], positions.clamp_min(0) // PAGE]
    return torch.where(positions < 0, -1, pages * PAGE + positions % PAGE)


def score_keys(queries: Tensor, gates: Tensor, keys: Tensor, scales: Tensor | None) -> Tensor:
    """[rows, width], for float32 `keys` [width, dim] and, if they were quantized, their `scales` [width]."""
    scores = (gates[:, None] @ (queries.float() @ keys.T).relu_())[:, 0]
    return scores if scales is None else scores.mul_(scales)


def _scores(queries: Tensor, gates: Tensor, keys: Tensor, scales: Tensor | None, visible: Tensor) -> Tensor:
    if len(visible) > 1 or (seen := visible[0]).all():
        return score_keys(queries, gates, keys, scales)
    # A lone row of a tree gets the very product that it would in a chain, and so the same bits.
    found = score_keys(queries, gates, keys[seen], None if scales is None else scales[seen])
    return found.new_zeros(visible.shape).masked_scatter_(visible, found)


def _selection_like(queries: Tensor, *args: int) -> Tensor:
    return queries.new_empty(queries.shape[0], args[-1], dtype=torch.int32)


@op(
    "select",
    tuned=kernels.select,
    invariant=partial(kernels.select, invariant=True),
    fake=_selection_like,
    mutates=("scratch",),
)
def select(
    queries: Tensor, gates: Tensor, cache: Tensor, page_table: Tensor, requests: Tensor, prefix: Tensor,
    ancestors: Tensor | None, scratch: Tensor, context: int, window: int, k: int,
) -> Tensor:  # fmt: skip
    """The slots of each row's k best visible keys: int32 [rows, k], in the order and with the ties of `topk`.

    A key scores sum_h gate_h * relu(query_h . key). `queries` and `gates` come from `prologue`; the arguments from
    `page_table` to `window` are a `Batch`'s. `scratch` is float32, holds at least `scratch_words`, and
    bounds how many rows are scored at once.
    """
    cached_keys, cached_scales = index_parts(cache)
    out = prefix.new_empty(len(prefix), k)
    owners, counts = requests.unique_consecutive(return_counts=True)
    end = 0
    for request, count in zip(owners.tolist(), counts.tolist(), strict=True):
        first, end = end, end + count
        width = min(context, int(prefix[first:end].max()) + (0 if ancestors is None else 64))
        if width <= 0:  # padding, whose pages may be anything
            out[first:end] = -1
            continue
        pages = page_table[request, : cdiv(width, PAGE)]
        keys = cached_keys[pages].flatten(0, 1)[:width].float()
        scales = None if cached_scales is None else cached_scales[pages].flatten()[:width]
        step = max(min(len(scratch), 2**22) // (width * queries.shape[1]), 1)
        for start in range(first, end, step):
            part = slice(start, min(start + step, end))
            visible = _visible(prefix[part], None if ancestors is None else ancestors[part], width)
            scores = _scores(queries[part], gates[part], keys, scales, visible)
            out[part] = slots_at(best_positions(scores, visible, k), page_table, requests[part])
    return out


@op("select", tuned=kernels.select_all, fake=lambda _, __, prefix, ___, k: prefix.new_empty(prefix.shape[0], k))
def select_all(page_table: Tensor, requests: Tensor, prefix: Tensor, ancestors: Tensor | None, k: int) -> Tensor:
    """The shortcut: exactly what `select` returns when no row sees more than k keys, whatever their scores."""
    visible = _visible(prefix, ancestors, k + 64)
    return slots_at(best_positions(visible.float(), visible, k), page_table, requests)
