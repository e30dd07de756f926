"""Attention for a batch in which one prompt chunk may be *dense*: attended over all the keys that it sees, with masks.

The result is that of sparse attention, but for its rounding. The kernels take only the shape that
`kernels/hopper/attend_dense.py` names.
"""

from itertools import pairwise

import torch
from torch import Tensor

from dsa_runtime.kernels import dense_choice as choice
from dsa_runtime.kernels import dense_chunk as kernels
from dsa_runtime.kernels.arguments import DenseChunk, Rope, SelectedKeys, Unions, VisiblePrefixes
from dsa_runtime.kernels.rowwise import operand_like
from dsa_runtime.memory.layout import latent_parts
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.ops.attention import attend
from dsa_runtime.ops.linear import absorb, per_head
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.rowwise import dequantize, quantize

GROUP_ROWS = choice.GROUP_ROWS.value
WORD_BITS = 32
REFERENCE_ROWS = 256  # at a time, which bounds the scores


@op("attend", tuned=choice.choose_dense_chunk, fake=choice.empty_choice)
def choose_dense_chunk(
    selection: Tensor, union_lengths: Tensor, prefixes: VisiblePrefixes, row_starts: Tensor, cache_pages: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The unions' new lengths, and then a `DenseChunk`, whose extent is all zeros if no chunk is to be dense.

    The candidate is the first request with the most rows, among those that have at least `LEAST_CHUNK_ROWS` and see at
    most `MOST_KEYS` keys. Each of its rows must see one key more than the row before, and have no ancestors. It is
    chosen if that costs less than its unions and its other rows do. The row groups within it get the length -2.
    """
    lengths, extent, pages, masks = (tensor.zero_() for tensor in choice.empty_choice(selection, union_lengths))
    lengths.copy_(union_lengths)
    first, end, keys = _longest_chunk(row_starts, prefixes.prefix_lens)
    groups = slice(cdiv(first, GROUP_ROWS), end // GROUP_ROWS)
    sparse_cost = _sparse_cost(end - first, union_lengths[groups].tolist(), selection.shape[1])
    if _dense_cost(end - first, keys, selection.device) >= sparse_cost:
        return lengths, extent, pages, masks

    lengths[groups] = choice.IN_DENSE_CHUNK.value
    extent.copy_(extent.new_tensor([first, end, keys]))
    used_pages = cdiv(keys, PAGE)
    pages[:used_pages] = prefixes.page_table[prefixes.requests[first], :used_pages]
    positions = selection.new_zeros(cache_pages * PAGE)
    positions[_slots(pages, keys)] = torch.arange(keys, dtype=torch.int32, device=selection.device)
    slots = selection[first:end]
    selected = positions[slots.clamp_min(0)]
    bits = (slots >= 0).int() << selected % WORD_BITS
    masks[first:end].scatter_add_(1, selected.long() // WORD_BITS, bits)
    return lengths, extent, pages, masks


def _longest_chunk(row_starts: Tensor, prefix_lens: Tensor) -> tuple[int, int, int]:
    """The extent of the candidate, or zeros."""
    extents = [(0, 0, 0)]
    for first, end in pairwise(row_starts.tolist()):
        rows = end - first
        if rows >= choice.LEAST_CHUNK_ROWS.value and rows <= int(prefix_lens[end - 1]) <= choice.MOST_KEYS.value:
            extents.append((first, end, int(prefix_lens[end - 1])))
    return max(extents, key=lambda extent: extent[1] - extent[0])


def _sparse_cost(rows: int, union_lengths: list[int], k: int) -> int:
    without_union: int = GROUP_ROWS * k * choice.SELECTED_KEY_COST.value
    groups = (without_union if length < 0 else length * choice.UNION_KEY_COST.value for length in union_lengths)
    return int(rows * choice.ABSORBED_ROW_COST.value + sum(groups))


def _dense_cost(rows: int, keys: int, device: torch.device) -> int:
    waves = cdiv(rows, choice.wave_rows(device))
    passed_keys = waves * keys - waves // 2 * rows
    return int(passed_keys * choice.WAVE_KEY_COST.value + keys * choice.EXPANDED_KEY_COST.value)


def _slots(pages: Tensor, keys: int) -> Tensor:
    """Those of a request's first keys."""
    positions = torch.arange(keys, device=pages.device)
    return pages[positions // PAGE].long() * PAGE + positions % PAGE


def _outputs_like(queries: Tensor, up: Tensor, angles: Rope, *_: object) -> tuple[Tensor, Tensor]:
    rows, heads, width = queries.shape
    nope = width - angles.table.shape[1]
    return operand_like(queries.new_empty(rows, heads * (up.shape[1] - nope)))


@op("attend", tuned=kernels.attend_with_dense_chunk, fake=_outputs_like)
def attend_with_dense_chunk(
    queries: Tensor,
    up: Tensor,
    angles: Rope,
    selected: SelectedKeys,
    unions: Unions,
    chunk: DenseChunk,
    scale: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """From BF16 queries [rows, heads, nope + rope], the heads' values [rows, heads * value] as `quantize` gives them.

    `up` is `kv_b_proj` [heads, nope + value, latent]. `unions` has the lengths from `choose_dense_chunk`, and `scale`
    is positive. The chunk's rows round their keys and values to BF16, where the others round their absorbed queries.
    """
    nope = queries.shape[2] - angles.table.shape[1]
    absorbed, rotated = absorb.reference(queries, up[:, :nope], *angles, interleaved)
    latents = attend.reference(absorbed, rotated, *selected, scale)
    values = per_head.reference(latents, up[:, nope:].mT)
    first, end, _ = chunk.extent.tolist()
    if end > first:
        turned = torch.cat([queries[..., :nope], rotated], dim=2)
        keys, key_values = _expand(selected.cache, up, nope, rotated.shape[2], chunk)
        for start in range(first, end, REFERENCE_ROWS):
            rows = slice(start, min(start + REFERENCE_ROWS, end))
            values[rows] = _attend_masked(turned[rows], keys, key_values, chunk.masks[rows], scale)
    return quantize.reference(values.flatten(1), False)


def _expand(cache: Tensor, up: Tensor, nope: int, rope: int, chunk: DenseChunk) -> tuple[Tensor, Tensor]:
    """The keys and the values of the chunk's request, both [keys, heads, width]."""
    slots = _slots(chunk.pages, int(chunk.extent[2]))
    stored, scales, rotated = latent_parts(cache, rope)
    latents = dequantize(stored[slots], None if scales is None else scales[slots]).to(up.dtype)
    expanded = per_head.reference(latents[:, None].expand(-1, len(up), -1), up.mT)
    keys = torch.cat([expanded[..., :nope], rotated[slots, None].expand(-1, len(up), -1)], dim=2)
    return keys, expanded[..., nope:]


def _attend_masked(queries: Tensor, keys: Tensor, values: Tensor, masks: Tensor, scale: float) -> Tensor:
    positions = torch.arange(len(keys), device=keys.device)
    is_selected = (masks[:, positions // WORD_BITS] >> positions % WORD_BITS & 1).bool()
    scores = torch.einsum("rhc,khc->hrk", queries.float(), keys.float()) * scale
    weights = scores.masked_fill(~is_selected, -torch.inf).softmax(-1).masked_fill(~is_selected, 0)
    return torch.einsum("hrk,khc->rhc", weights, values.float().nan_to_num(0, 0, 0))  # such a key's score is NaN
