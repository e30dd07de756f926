"""A round's bookkeeping. One program takes one request."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import NewRows, RequestPages, RequestProgress, VerifiedRows
from dsa_runtime.kernels.launch import begin, launch, power_of_two
from dsa_runtime.kernels.tiles import PAGE


@triton.jit(do_not_specialize=["first", "end"])
def _lay_out_kernel(
    entries: tl.tensor, ancestors: tl.tensor, lengths: tl.tensor, running: tl.tensor, limits: tl.tensor,
    page_table: tl.tensor, positions: tl.tensor, requests: tl.tensor, slots: tl.tensor, prefix_lens: tl.tensor,
    first: tl.tensor, end: tl.tensor, table_stride: tl.tensor, COUNT: tl.constexpr, SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Place one request's new rows."""
    begin(PDL)
    request = tl.load(entries + tl.program_id(0))
    index = tl.arange(0, SPAN)
    row = tl.program_id(0) * COUNT + index
    inside = index < COUNT
    length = tl.load(lengths + request)
    place = length + first + index
    position = place
    seen = place + 1
    if ancestors is not None:
        bits = tl.load(ancestors + row, inside, 0)[:, None] >> tl.arange(0, 64).to(tl.int64)[None, :]
        position = length + tl.sum((bits & 1).to(tl.int32), 1) - 1
        seen = length
    live = inside & (tl.load(running + request) != 0) & (position + 1 < tl.load(limits + request)) & (place < end)
    page = tl.load(page_table + request.to(tl.int64) * table_stride + place // PAGE, live, 0)
    tl.store(positions + row, tl.where(live, position, 0), inside)
    tl.store(requests + row, tl.where(live, request, 0), inside)
    tl.store(slots + row, tl.where(live, page * PAGE + place % PAGE, -1), inside)
    tl.store(prefix_lens + row, tl.where(live, seen, 0), inside)


def lay_out(new: NewRows, table: RequestPages, end: int) -> tuple[Tensor, ...]:
    requests = len(new.entries)
    fields = tuple(new.entries.new_empty(requests * new.per_request) for _ in range(4))
    launch(
        _lay_out_kernel, (requests,), new.entries, new.ancestors, *table, *fields, new.first, end,
        table.page_table.stride(0), COUNT=new.per_request, SPAN=power_of_two(new.per_request), num_warps=1,
    )  # fmt: skip
    return fields


@triton.jit
def _any(condition: tl.tensor) -> tl.tensor:
    return tl.max(condition.to(tl.int32), 1) != 0


@triton.jit
def _accept_kernel(
    samples: tl.tensor, logprobs: tl.tensor, row_starts: tl.tensor, tokens: tl.tensor, positions: tl.tensor,
    requests: tl.tensor, slots: tl.tensor, ancestors: tl.tensor, lengths: tl.tensor, last_tokens: tl.tensor,
    running: tl.tensor, limits: tl.tensor, stops: tl.tensor, results: tl.tensor, destinations: tl.tensor,
    last_rows: tl.tensor, stops_stride: tl.tensor, WIDTH: tl.constexpr, WIDTH_SPAN: tl.constexpr, STOPS: tl.constexpr,
    PATH: tl.constexpr, PATH_SPAN: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Find one request's accepted path, advance the request, and list the path's samples."""
    begin(PDL)
    request = tl.program_id(0)
    index = tl.arange(0, SPAN)
    first = tl.load(row_starts + request)
    row = first + index
    entry = tl.load(requests + first)
    inside = row < tl.load(row_starts + request + 1)
    live = tl.load(slots + row, inside, -1) >= 0
    position = tl.load(positions + row, inside, 0)
    drafted = tl.load(tokens + row, inside, 0)
    sampled = tl.load(samples + row * WIDTH, inside, 0)
    stop_tokens = tl.load(stops + tl.arange(0, STOPS) * stops_stride + entry)
    ends = _any(sampled[:, None] == stop_tokens[None, :]) | (position + 2 >= tl.load(limits + entry))

    # Entry [j, i] of these tiles speaks of row j and its ancestor i. A row is its own ancestor.
    above = index[None, :] <= index[:, None]
    if ancestors is not None:
        above = ((tl.load(ancestors + row, inside, 0)[:, None] >> index.to(tl.int64)[None, :]) & 1) != 0
    parent = above & (position[None, :] + 1 == position[:, None])
    matches = (index == 0) | _any(parent & (sampled[None, :] == drafted[:, None]) & ~ends[None, :])
    taken = live & ~_any(above & ~matches[None, :])

    depth = position - tl.load(positions + first)
    tip = tl.max(tl.where(taken, index, 0))
    tl.store(destinations + row, tl.load(slots + first + depth, taken, -1), inside)
    tl.store(last_rows + request, first + tip)
    is_tip = taken & (index == tip)
    at = entry + tl.zeros_like(index)
    tl.store(lengths + at, position + 1, is_tip)
    tl.store(last_tokens + at, sampled, is_tip)
    tl.store(running + at, (~ends).to(tl.int32), is_tip)

    step = tl.arange(0, PATH_SPAN)[:, None]
    column = tl.arange(0, WIDTH_SPAN)[None, :]
    source = tl.max(tl.where(taken[None, :] & (depth[None, :] == step), row[None, :], -1), 1)[:, None]
    wanted = (source >= 0) & (column < WIDTH)
    written = (step < PATH) & (column < WIDTH)
    results += (request * PATH + step) * 2 * WIDTH + column
    tl.store(results, tl.load(samples + source * WIDTH + column, wanted, -1), written)
    tl.store(results + WIDTH, tl.load(logprobs + source * WIDTH + column, wanted, -1), written)


def accept(
    samples: Tensor, logprobs: Tensor, depth: int, rows: VerifiedRows, table: RequestProgress
) -> tuple[Tensor, Tensor, Tensor]:
    count = len(rows.row_starts) - 1
    width = samples.shape[1]
    results = samples.new_empty(count, depth + 1, 2 * width)
    destinations = torch.empty_like(rows.slots)
    last_rows = samples.new_empty(count)
    launch(
        _accept_kernel, (count,), samples, logprobs.view(torch.int32), rows.row_starts, rows.tokens, rows.positions,
        rows.requests, rows.slots, rows.ancestors, *table, results, destinations, last_rows, table.stops.stride(0),
        WIDTH=width, WIDTH_SPAN=power_of_two(width), STOPS=len(table.stops), PATH=depth + 1,
        PATH_SPAN=power_of_two(depth + 1), SPAN=power_of_two(rows.max_query_len), num_warps=1,
    )  # fmt: skip
    return results, destinations, last_rows


def plane_directory(planes: list[Tensor]) -> list[tuple[int, int, int]]:
    """Each plane's address, and the 4-byte words in its pages and in its slots: one launch then reaches all layers."""
    return [(plane.data_ptr(), plane.stride(0) // 4, plane.shape[2] // 4) for plane in planes]


@triton.jit
def _move_kernel(
    directory: tl.tensor, row_starts: tl.tensor, slots: tl.tensor, destinations: tl.tensor, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Move one request's accepted rows within one plane."""
    begin(PDL)
    request = tl.program_id(0)
    word = tl.arange(0, BLOCK)
    directory += 3 * tl.program_id(1)
    plane = tl.load(directory).to(tl.pointer_type(tl.int32)) + word
    page_words = tl.load(directory + 1)
    slot_words = tl.load(directory + 2)
    # In order, since a row's destination can be the slot that an earlier row has just left.
    for row in range(tl.load(row_starts + request), tl.load(row_starts + request + 1)):
        slot = tl.load(slots + row)
        destination = tl.load(destinations + row)
        moves = (destination > 0) & (destination != slot) & (word < slot_words)
        words = tl.load(plane + slot // PAGE * page_words + slot % PAGE * slot_words, moves)
        tl.store(plane + destination // PAGE * page_words + destination % PAGE * slot_words, words, moves)


def move_rows(planes: list[Tensor], directory: Tensor, row_starts: Tensor, slots: Tensor, destinations: Tensor) -> None:
    block = max(power_of_two(max(plane.shape[2] for plane in planes) // 4), 128)  # a word is one thread's alone
    launch(_move_kernel, (len(row_starts) - 1, len(planes)), directory, row_starts, slots, destinations, BLOCK=block)
