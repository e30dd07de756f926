"""Shares a round's rows out, in one program."""

import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import RowFields
from dsa_runtime.kernels.launch import begin, launch, power_of_two
from dsa_runtime.memory.paging import cdiv

CERTAIN = tl.constexpr(0x3F800000)  # the bits of 1.0; chances are ordered as their bits are


def aligned(rows: int) -> int:
    """The room for one field's rows.

    Each field begins at a multiple of 16 bytes, or Triton would compile its readers again for each offset.
    """
    return 4 * cdiv(rows, 4)


@triton.jit(do_not_specialize=["count", "rows", "reserved", "stride"])
def _allot_kernel(
    survival: tl.tensor, tokens: tl.tensor, positions: tl.tensor, requests: tl.tensor, slots: tl.tensor,
    prefix_lens: tl.tensor, row_starts: tl.tensor, packed: tl.tensor, count: tl.tensor, rows: tl.tensor,
    reserved: tl.tensor, stride: tl.tensor, DRAFTS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Find the lowest chance that is kept, bit by bit, then pack the kept rows."""
    begin(PDL)
    row = tl.arange(0, ROWS)[:, None]
    request = tl.arange(0, SPAN)[None, :]
    real = request < count
    inside = real & (row <= DRAFTS)
    source = request * (DRAFTS + 1) + row
    chance = tl.load(survival + request * DRAFTS + row - 1, inside & (row > 0), 0.0)
    key = tl.where(chance > 0, tl.minimum(chance, 1.0), 0.0).to(tl.int32, bitcast=True)
    idle = tl.load(slots + request * (DRAFTS + 1), real, 0) < 0
    key = tl.where(row == 0, CERTAIN + 2, tl.where(idle & (row <= reserved), CERTAIN + 1, key))
    key = tl.where(inside, key, -1)

    cut = 0  # the highest key that enough rows reach
    for bit in range(30):
        higher = cut + (1 << 29 >> bit)
        cut = tl.where(tl.sum((key >= higher).to(tl.int32)) >= rows, higher, cut)
    above = key > cut
    tied = (key == cut).to(tl.int32)
    by_row = tl.sum(tied, 1, keep_dims=True)
    place = tl.cumsum(by_row, 0) - by_row + tl.cumsum(tied, 1)
    taken = above | ((key == cut) & (place <= rows - tl.sum(above.to(tl.int32))))

    window = tl.sum(taken.to(tl.int32), 0, keep_dims=True)
    end = tl.cumsum(window, 1)
    tl.store(row_starts, 0)
    tl.store(row_starts + 1 + request, end, real)
    target = packed + end - window + row
    kept = row < window
    tl.store(target, tl.load(tokens + source, kept), kept)
    tl.store(target + stride, tl.load(positions + source, kept), kept)
    tl.store(target + 2 * stride, tl.load(requests + source, kept), kept)
    tl.store(target + 3 * stride, tl.load(slots + source, kept), kept)
    tl.store(target + 4 * stride, tl.load(prefix_lens + source, kept), kept)


def allot(survival: Tensor, rows: int, reserved: int, fields: RowFields) -> tuple[Tensor, Tensor]:
    count, drafts = survival.shape
    row_starts = fields.tokens.new_empty(count + 1)
    packed = fields.tokens.new_empty(len(fields), aligned(rows))
    span = max(power_of_two(count), 32)
    launch(
        _allot_kernel, (1,), survival, *fields, row_starts, packed, count, rows, reserved, packed.stride(0),
        DRAFTS=drafts, ROWS=power_of_two(drafts + 1), SPAN=span, num_warps=min(span // 32, 16),
    )  # fmt: skip
    return row_starts, packed[:, :rows]
