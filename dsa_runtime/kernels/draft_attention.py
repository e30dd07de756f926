"""The DSpark drafter's attention. A program takes one key head of one request, and one split of its pages."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import DraftBlocks, DraftCache, HeadRotation
from dsa_runtime.kernels.launch import begin, launch, multiprocessors, power_of_two
from dsa_runtime.kernels.tiles import PAGE
from dsa_runtime.memory.paging import cdiv

DIMS = 32, 64, 128, 256
SPLIT_KEYS = 256
MAX_SPLITS = 32
HIDDEN = tl.constexpr(-1e30)  # finite, since a split of the pages may hold nothing that a row sees


@triton.jit
def _rotated(
    heads: tl.tensor, wanted: tl.tensor, positions: tl.tensor, gain: tl.tensor, eps: tl.tensor, frequencies: tl.tensor,
    amplitude: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load heads, normalize them and rotate them.

    `heads`, `wanted` and `positions` are columns. Each value's partner in the other half is loaded again.
    """
    column = tl.arange(0, DIM)[None, :]
    partner = (column + DIM // 2) % DIM
    x = tl.load(heads + column, wanted, 0.0)
    other = tl.load(heads + partner, wanted, 0.0).to(tl.float32)
    value = x.to(tl.float32)
    scale = amplitude * tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / DIM + eps)
    angles = positions.to(tl.float32) * tl.load(frequencies + column % (DIM // 2))
    other *= tl.load(gain + partner) * tl.where(column < DIM // 2, -1.0, 1.0)
    return (scale * (value * tl.load(gain + column) * tl.cos(angles) + other * tl.sin(angles))).to(x.dtype)


@triton.jit
def _store_context_kernel(
    key_values: tl.tensor, gain: tl.tensor, eps: tl.tensor, frequencies: tl.tensor, amplitude: tl.tensor,
    pages: tl.tensor, page_table: tl.tensor, requests: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    table_stride: tl.tensor, HEADS: tl.constexpr, SPAN: tl.constexpr, DIM: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Store some key heads of one row."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[:, None]
    if tl.load(slots + row) >= 0:
        position = tl.load(positions + row)
        column = tl.arange(0, DIM)[None, :]
        inside = head < HEADS
        page = tl.load(page_table + tl.load(requests + row).to(tl.int64) * table_stride + position // PAGE)
        source = key_values + (row * 2 * HEADS + head) * DIM
        target = pages + ((page.to(tl.int64) * PAGE + position % PAGE) * 2 * HEADS + head) * DIM + column
        tl.store(target, _rotated(source, inside, position, gain, eps, frequencies, amplitude, DIM), inside)
        tl.store(target + HEADS * DIM, tl.load(source + HEADS * DIM + column, inside), inside)


def store_context(
    key_values: Tensor,
    gain: Tensor,
    rotation: HeadRotation,
    cache: DraftCache,
    requests: Tensor,
    positions: Tensor,
    slots: Tensor,
) -> None:
    heads = cache.pages.shape[2] // (2 * len(gain))
    span = min(power_of_two(heads), 8)
    launch(
        _store_context_kernel, (len(slots), cdiv(heads, span)), key_values, gain, *rotation, cache.pages,
        cache.page_table, requests, positions, slots, cache.page_table.stride(0), HEADS=heads, SPAN=span, DIM=len(gain),
    )  # fmt: skip


@triton.jit
def _take_in(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, visible: tl.tensor, peak: tl.tensor, mass: tl.tensor,
    total: tl.tensor, DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One step of the online softmax: the running maximum, the sum of weights and the weighted sum of values."""
    scores = tl.where(visible, tl.dot(queries, tl.trans(keys)) * DIM**-0.5, HIDDEN)
    higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    weights = tl.where(visible, tl.exp(scores - higher), 0.0)
    kept = tl.exp(peak - higher)
    mass = mass * kept + tl.sum(weights, 1, keep_dims=True)
    return higher, mass, tl.dot(weights.to(values.dtype), values, total * kept)


@triton.jit(do_not_specialize=["sliding_window"])
def _attend_block_kernel(
    queries: tl.tensor, key_values: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor, eps: tl.tensor,
    frequencies: tl.tensor, amplitude: tl.tensor, pages: tl.tensor, page_table: tl.tensor, entries: tl.tensor,
    lengths: tl.tensor, out: tl.tensor, log_masses: tl.tensor, table_stride: tl.tensor, sliding_window: tl.tensor,
    SIZE: tl.constexpr, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
    CAUSAL: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to one split of a request's pages. The last split also takes the draft block's keys."""
    begin(PDL)
    request = tl.program_id(0).to(tl.int64)
    key_head = tl.program_id(1) % KEY_HEADS
    split = tl.program_id(2)
    pair = tl.program_id(1) // KEY_HEADS * TILE + tl.arange(0, TILE)[:, None]  # of a row and a query head
    length = tl.load(lengths + request)
    inside = pair < SIZE * GROUP
    column = tl.arange(0, DIM)[None, :]
    position = length + pair // GROUP
    head = ((request * SIZE + pair // GROUP) * KEY_HEADS + key_head) * GROUP + pair % GROUP
    query = _rotated(queries + head * DIM, inside, position, query_gain, eps, frequencies, amplitude, DIM)
    peak = tl.full((TILE, 1), HIDDEN, tl.float32)
    mass = tl.zeros((TILE, 1), tl.float32)
    total = tl.zeros((TILE, DIM), tl.float32)

    first = tl.maximum(length - sliding_window + 1, 0)
    index = tl.arange(0, PAGE)
    page_table += tl.load(entries + request).to(tl.int64) * table_stride
    for number in range(first // PAGE + split, tl.cdiv(length, PAGE), tl.num_programs(2)):
        seen = index + number * PAGE
        page = tl.load(page_table + number).to(tl.int64)
        written = ((seen >= first) & (seen < length))[:, None]
        rows = pages + ((page * PAGE + index[:, None]) * 2 * KEY_HEADS + key_head) * DIM + column
        keys = tl.load(rows, written, 0.0)
        values = tl.load(rows + KEY_HEADS * DIM, written, 0.0)
        visible = (seen[None, :] < length) & (position - seen[None, :] < sliding_window)
        peak, mass, total = _take_in(query, keys, values, visible, peak, mass, total, DIM)

    if split == tl.num_programs(2) - 1:  # which has the fewest pages
        row = tl.arange(0, 16)
        block = key_values + ((request * SIZE + row[:, None]) * 2 * KEY_HEADS + key_head) * DIM
        real = row < SIZE
        new_keys = _rotated(block, real[:, None], length + row[:, None], key_gain, eps, frequencies, amplitude, DIM)
        new_values = tl.load(block + KEY_HEADS * DIM + column, real[:, None], 0.0)
        back = pair // GROUP - row[None, :]
        shown = real[None, :] & (back < sliding_window) & (back >= (0 if CAUSAL else -SIZE))
        peak, mass, total = _take_in(query, new_keys, new_values, shown, peak, mass, total, DIM)

    head = head * tl.num_programs(2) + split
    mass = tl.maximum(mass, 1e-30)
    tl.store(out + head * DIM + column, total / mass, inside)
    if log_masses is not None:
        tl.store(log_masses + head, peak + tl.log(mass), inside)


@triton.jit(do_not_specialize=["splits"])
def _join_kernel(
    parts: tl.tensor, log_masses: tl.tensor, out: tl.tensor, splits: tl.tensor, SPAN: tl.constexpr, DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the splits' results for one row's head."""
    begin(PDL)
    head = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, SPAN)
    column = tl.arange(0, DIM)
    part = head * splits + split
    inside = split < splits
    masses = tl.load(log_masses + part, inside, HIDDEN)
    weights = tl.exp(masses - tl.max(masses))
    values = tl.load(parts + part[:, None] * DIM + column[None, :], inside[:, None], 0.0)
    tl.store(out + head * DIM + column, tl.sum(values * weights[:, None], 0) / tl.sum(weights))


def attend_block(
    queries: Tensor,
    key_values: Tensor,
    query_gain: Tensor,
    key_gain: Tensor,
    rotation: HeadRotation,
    cache: DraftCache,
    blocks: DraftBlocks,
    sliding_window: int,
    causal: bool,
) -> Tensor:
    count = len(blocks.entries)
    block_rows = len(queries) // count
    dim = len(key_gain)
    key_heads = cache.pages.shape[2] // (2 * dim)
    group = queries.shape[1] // (key_heads * dim)  # the query heads that share a key head
    vectors = queries.numel() // dim
    tile = min(max(power_of_two(block_rows * group), 16), 32)
    tiles = key_heads * cdiv(block_rows * group, tile)
    wanted = min(cdiv(min(sliding_window, blocks.max_seq_len), SPLIT_KEYS), MAX_SPLITS)
    splits = max(min(wanted, 2 * multiprocessors(queries.device) // (count * tiles)), 1)
    out = parts = queries.new_empty(queries.shape)
    log_masses = None
    if splits > 1:
        parts = out.new_empty(vectors, splits, dim, dtype=torch.float32)
        log_masses = parts.new_empty(vectors, splits, 1)
    launch(
        _attend_block_kernel, (count, tiles, splits), queries, key_values, query_gain, key_gain, *rotation, cache.pages,
        cache.page_table, blocks.entries, blocks.lengths, parts, log_masses, cache.page_table.stride(0), sliding_window,
        SIZE=block_rows, KEY_HEADS=key_heads, GROUP=group, DIM=dim, TILE=tile, CAUSAL=causal, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        launch(_join_kernel, (vectors,), parts, log_masses, out, splits, SPAN=MAX_SPLITS, DIM=dim)
    return out
