"""Exact, canonical top-k.

A program holds one block of a row in registers, searches for the k-th largest key by counting, and writes the winners
in their original order. A row wider than a block is reduced level by level: the winners of its blocks, end to end,
are the next level's row. Order survives each level, so ties go to the lowest position, and no buffer can overflow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import select as hopper
from dsa_runtime.kernels.launch import begin, launch, power_of_two
from dsa_runtime.kernels.tiles import NAN_KEY, PAGE, from_key, midpoint, to_key
from dsa_runtime.memory.paging import cdiv

MAX_BLOCK = 16384
MAX_K = MAX_BLOCK // 2  # each level must at least halve the row
ABSENT = tl.constexpr(NAN_KEY.value - 1)
GUESSES = tl.constexpr(12)


@triton.jit
def extent(prefix: tl.tensor, ancestors: tl.tensor) -> tl.tensor:
    """One past the last place of the cache that a row sees."""
    bits = ancestors.to(tl.uint64, bitcast=True)
    for level in tl.static_range(6):
        higher = bits >> (32 >> level)
        prefix += tl.where(higher != 0, 32 >> level, 0)
        bits = tl.where(higher != 0, higher, bits)
    return prefix + bits.to(tl.int32)


@triton.jit
def _bracket(key: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Bounds such that all keys from `high` up win and the first of those from `low` up fill the remaining places.

    Also returns the counts of keys from each bound up.
    """
    low = tl.maximum(tl.min(tl.where(key == ABSENT, 0x7FFFFFFF, key)), NAN_KEY)
    high = tl.max(key) + 1
    from_low = tl.sum((key != ABSENT).to(tl.int32))
    from_high = 0
    step = 0
    while (from_low > K) & (low < high - 1):
        # Interpolating the scores takes a few steps on smooth data. Halving the keys bounds the rest at 32.
        fraction = tl.clamp((from_low - K).to(tl.float32) / (from_low - from_high).to(tl.float32), 0.1, 0.9)
        guess = to_key(from_key(low) + (from_key(high) - from_key(low)) * fraction)
        pivot = tl.where((step < GUESSES) & (low < guess) & (guess < high), guess, midpoint(low, high))
        count = tl.sum((key >= pivot).to(tl.int32))
        enough = count >= K
        low = tl.where(enough, pivot, low)
        from_low = tl.where(enough, count, from_low)
        high = tl.where(enough, high, pivot)
        from_high = tl.where(enough, from_high, count)
        step += 1
    return low, high, from_low, from_high


@triton.jit(do_not_specialize=["width"])
def _topk_kernel(
    source: tl.tensor, source_positions: tl.tensor, lengths: tl.tensor, ancestors: tl.tensor, page_table: tl.tensor,
    requests: tl.tensor, out_keys: tl.tensor, out: tl.tensor, width: tl.tensor, source_stride: tl.tensor,
    out_stride: tl.tensor, table_stride: tl.tensor, K: tl.constexpr, K_SPAN: tl.constexpr, LEVEL: tl.constexpr,
    EARLIER_BLOCK: tl.constexpr, BLOCK: tl.constexpr, POOL: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Select the winners of one block of one row, at one level."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * BLOCK
    tokens = tl.load(lengths + row).to(tl.int32)
    prefix = tokens // POOL
    length = prefix
    if ancestors is not None:
        bits = tl.load(ancestors + row)
        length = extent(prefix, bits)
    length = tl.minimum(tl.maximum(length, 0), width)
    for _ in tl.static_range(LEVEL):
        length = tl.cdiv(length, EARLIER_BLOCK) * K
    if out_keys is not None:  # noqa: SIM102, the outer test is decided at compile time
        if start >= length:
            return

    column = start + tl.arange(0, BLOCK)
    live = column < length
    # A mask that ends on a multiple of four lets the compiler load 16 bytes at a time.
    readable = (column < tl.cdiv(length, 4) * 4) & (column < source_stride)
    if LEVEL == 0:
        key = to_key(tl.load(source + row * source_stride + column, readable, 0.0))
        position = column
        if ancestors is not None:
            live &= (column < prefix) | (((bits >> ((column - prefix) & 63).to(tl.int64)) & 1) != 0)
    else:
        key = tl.load(source + row * source_stride + column, readable, 0)
        position = tl.load(source_positions + row * source_stride + column, readable, 0)
    key = tl.where(live, key, ABSENT)

    # Keys above the cut win, and the earliest of those at the cut fill the remaining places.
    low, high, from_low, from_high = _bracket(key, K)
    sure = key >= high
    spare = K - from_high
    tied = (key >= low) & ~sure
    ranks = tl.cumsum(sure.to(tl.int32) + (tied.to(tl.int32) << 16), 0)  # two counts in one scan
    wins = sure | (tied & ((ranks >> 16) <= spare))
    place = (ranks & 0xFFFF) + tl.minimum(ranks >> 16, spare) - 1
    SIZE: tl.constexpr = 1 if page_table is None else POOL  # the places that a winner takes
    at = row * out_stride + tl.program_id(1) * K
    rest = tl.arange(0, K_SPAN)
    filled = tl.minimum(from_low, K) * SIZE
    filler = tl.full((K_SPAN,), -1, tl.int32)
    empty = (rest >= filled) & (rest < K * SIZE + SIZE - 1)
    # Positions become slots, and the tokens of the open pool follow the winners.
    if page_table is not None:
        page_table += tl.load(requests + row).to(tl.int64) * table_stride
        position = tl.load(page_table + position * SIZE // PAGE, wins, 0) * PAGE + position * SIZE % PAGE
    if SIZE > 1:
        token = prefix * SIZE + rest - filled
        opened = empty & (token < tokens)
        filler = tl.where(opened, tl.load(page_table + token // PAGE, opened, 0) * PAGE + token % PAGE, -1)
    for member in tl.static_range(SIZE):
        tl.store(out + at + place * SIZE + member, position + member, wins)
    tl.store(out + at + rest, filler, empty)
    if out_keys is not None:
        tl.store(out_keys + at + place, key, wins)
        tl.store(out_keys + at + rest, ABSENT, empty)


def _levels(width: int, k: int) -> tuple[int, list[int]]:
    """The block size, and the width of the row at each level."""
    block = 8192 if width <= 32768 and k <= 2048 else MAX_BLOCK
    widths = [width]
    while widths[-1] > block:
        widths.append(cdiv(widths[-1], block) * k)
    return block, widths


def _runs_on_hopper(width: int, backend: Backend) -> bool:
    return backend is Backend.HOPPER and width <= hopper.MAX_WIDTH


def workspace_words(width: int, k: int, backend: Backend) -> int:
    """The int32 words that one row's intermediate levels take: a key and a position for each candidate."""
    if _runs_on_hopper(width, backend):
        return 0
    _, widths = _levels(width, k)
    return 2 * sum(widths[1:])


def topk_into(
    out: Tensor,
    scores: Tensor,
    lengths: Tensor,
    workspace: Tensor,
    backend: Backend,
    ancestors: Tensor | None = None,
    page_table: Tensor | None = None,
    requests: Tensor | None = None,
    pool: int = 1,
) -> None:
    """Write each row's best positions to `out`, or with a page table their cache slots.

    Rows of `scores` are contiguous, end to end. A score stands for `pool` of the tokens that `lengths` count. The slots
    of an unfinished pool follow the winners'.
    """
    rows, width = scores.shape
    k = out.shape[1] // pool
    if _runs_on_hopper(width, backend):
        hopper.topk_into(out, scores, lengths, ancestors, page_table, requests, pool)
        return
    full_block, widths = _levels(width, k)
    source = scores
    positions = None
    for level, columns in enumerate(widths):
        if level + 1 < len(widths):  # the winners' keys and positions are the next level's row
            size = 2 * rows * widths[level + 1]
            keys, target = workspace[:size].view(2, rows, -1)
            workspace = workspace[size:]
            table = None
        else:
            keys = None
            target = out
            table = page_table
        block = min(max(power_of_two(columns), 1024), full_block)
        launch(
            _topk_kernel, (rows, cdiv(columns, block)), source, positions, lengths, ancestors, table, requests, keys,
            target, width, columns, target.shape[1], 0 if table is None else table.stride(0), K=k,
            K_SPAN=power_of_two(k if table is None else out.shape[1]), LEVEL=level, EARLIER_BLOCK=full_block,
            BLOCK=block, POOL=pool, num_warps=min(block // 256, 16),
        )  # fmt: skip
        if keys is not None:
            source = keys
            positions = target


def topk(scores: Tensor, lengths: Tensor, k: int, *, backend: Backend) -> Tensor:
    rows, width = scores.shape
    out = lengths.new_empty(rows, k)
    workspace = scores.new_empty(rows * workspace_words(width, k, backend), dtype=torch.int32)
    pitch = cdiv(width, 4) * 4 if _runs_on_hopper(width, backend) else width  # there, each row begins at 16 bytes
    if not scores.is_contiguous() or scores.data_ptr() % 16 or pitch != width:
        scores = scores.new_empty(rows, pitch)[:, :width].copy_(scores)
    topk_into(out, scores, lengths.contiguous(), workspace, backend)
    return out
