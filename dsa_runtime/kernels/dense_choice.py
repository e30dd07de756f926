"""Chooses a batch's dense chunk: the prompt chunk, if any, that is faster to attend over all its keys, with masks.

The choice is made on the device, since a CUDA graph serves every length. dense_chunk.py has the attention itself.
Only Hopper has its kernels, so on another GPU no chunk is chosen.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import DenseChunk, VisiblePrefixes
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import attend_dense as hopper
from dsa_runtime.kernels.launch import begin, launch, multiprocessors
from dsa_runtime.kernels.tiles import PAGE
from dsa_runtime.kernels.unions import LARGE_GROUP_ROWS

MOST_KEYS = tl.constexpr(hopper.MOST_KEYS)
MOST_PAGES = tl.constexpr(MOST_KEYS.value // PAGE.value)
GROUP_ROWS = tl.constexpr(LARGE_GROUP_ROWS)
IN_DENSE_CHUNK = tl.constexpr(-2)  # as a union's length: the row group is part of the dense chunk
LEAST_CHUNK_ROWS = tl.constexpr(1024)

# What a layer's attention takes on an H100 or H200, in picoseconds.
SELECTED_KEY_COST = tl.constexpr(115)  # for each key of a row that has no union
UNION_KEY_COST = tl.constexpr(270)
ABSORBED_ROW_COST = tl.constexpr(8000)  # for a row's two products with `kv_b_proj`
EXPANDED_KEY_COST = tl.constexpr(7000)
WAVE_KEY_COST = tl.constexpr(26000)  # for one wave of attend_dense.cu to pass a key


def wave_rows(device: torch.device) -> int:
    """The rows that one wave of attend_dense.cu takes."""
    return max(multiprocessors(device) // hopper.HEADS, 1) * hopper.BLOCK_ROWS


@triton.jit
def _longest_chunk(row_starts: tl.tensor, prefix_lens: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The number of the request with the most rows, among those that could be dense. It is -1 if none could."""
    best = -1
    most_rows = LEAST_CHUNK_ROWS - 1
    for start in range(0, count, BLOCK):
        number = start + tl.arange(0, BLOCK)
        end = tl.load(row_starts + number + 1, number < count, 0)
        rows = end - tl.load(row_starts + number, number < count, 0)
        keys = tl.load(prefix_lens + end - 1, rows > 0, 0)
        rows = tl.where((rows <= keys) & (keys <= MOST_KEYS), rows, 0)
        if tl.max(rows) > most_rows:
            most_rows = tl.max(rows)
            best = start + tl.argmax(rows, 0).to(tl.int32)
    return best


@triton.jit(do_not_specialize=["count", "groups", "table_stride"])
def _choose_kernel(
    row_starts: tl.tensor, page_table: tl.tensor, requests: tl.tensor, prefix_lens: tl.tensor, lengths: tl.tensor,
    new_lengths: tl.tensor, extent: tl.tensor, pages: tl.tensor, page_places: tl.tensor, count: tl.tensor,
    groups: tl.tensor, table_stride: tl.tensor, K: tl.constexpr, WAVE_ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compare the costs of the longest chunk's two forms, and describe it if the dense one is lower."""
    begin(PDL)
    number = _longest_chunk(row_starts, prefix_lens, count, BLOCK)
    first = tl.load(row_starts + number, number >= 0, 0)
    end = tl.load(row_starts + number + 1, number >= 0, 0)
    keys = tl.load(prefix_lens + end - 1, number >= 0, 0)
    request = tl.load(requests + first, number >= 0, 0)
    first_group = tl.cdiv(first, GROUP_ROWS)
    end_group = end // GROUP_ROWS

    rows = (end - first).to(tl.int64)
    sparse_cost = rows * ABSORBED_ROW_COST
    for start in range(first_group, end_group, BLOCK):
        group = start + tl.arange(0, BLOCK)
        length = tl.load(lengths + group, group < end_group, 0).to(tl.int64)
        sparse_cost += tl.sum(tl.where(length < 0, GROUP_ROWS * K * SELECTED_KEY_COST, length * UNION_KEY_COST))
    waves = tl.cdiv(rows, WAVE_ROWS)
    # The last row sees `keys` keys, and the first one `rows` fewer. A multiprocessor takes the two kinds in turn.
    passed_keys = waves * keys - waves // 2 * rows
    is_dense = passed_keys * WAVE_KEY_COST + keys * EXPANDED_KEY_COST < sparse_cost

    for start in range(0, groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        length = tl.load(lengths + group, group < groups, 0)
        is_inside = is_dense & (first_group <= group) & (group < end_group)
        tl.store(new_lengths + group, tl.where(is_inside, IN_DENSE_CHUNK, length), group < groups)
    tl.store(extent, tl.where(is_dense, first, 0))
    tl.store(extent + 1, tl.where(is_dense, end, 0))
    tl.store(extent + 2, tl.where(is_dense, keys, 0))
    place = tl.arange(0, MOST_PAGES)
    is_used = is_dense & (place * PAGE < keys)
    page = tl.load(page_table + request.to(tl.int64) * table_stride + place, is_used, 0)
    tl.store(pages + place, page)
    tl.store(page_places + page, place, is_used)


def empty_choice(selection: Tensor, union_lengths: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Room for the unions' new lengths, and for a `DenseChunk`."""
    masks = selection.new_empty(len(selection), hopper.MOST_KEYS // 32)
    return torch.empty_like(union_lengths), selection.new_empty(3), selection.new_empty(MOST_PAGES.value), masks


def choose_into(
    outputs: tuple[Tensor, Tensor, Tensor, Tensor],
    union_lengths: Tensor,
    prefixes: VisiblePrefixes,
    row_starts: Tensor,
    k: int,
) -> None:
    """Fill `outputs`: the unions' new lengths, the chunk's extent, its pages, and each such page's place among them."""
    launch(
        _choose_kernel, (1,), row_starts, *prefixes, union_lengths, *outputs, len(row_starts) - 1, len(union_lengths),
        prefixes.page_table.stride(0), K=k, WAVE_ROWS=wave_rows(row_starts.device), BLOCK=1024,
    )  # fmt: skip


def choose_dense_chunk(
    selection: Tensor,
    union_lengths: Tensor,
    prefixes: VisiblePrefixes,
    row_starts: Tensor,
    cache_pages: int,
    *,
    backend: Backend,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    new_lengths, extent, pages, masks = empty_choice(selection, union_lengths)
    if backend is not Backend.HOPPER:
        return new_lengths.copy_(union_lengths), extent.zero_(), pages.zero_(), masks.zero_()
    page_places = selection.new_empty(cache_pages)
    choose_into((new_lengths, extent, pages, page_places), union_lengths, prefixes, row_starts, selection.shape[1])
    hopper.fill_masks(DenseChunk(extent, pages, masks), selection, page_places)
    return new_lengths, extent, pages, masks
