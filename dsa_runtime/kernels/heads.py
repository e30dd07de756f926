"""Many small BF16 products at once, as for each head. A program loads its weights while the kernel before it runs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels import head_tiles
from dsa_runtime.kernels.arguments import Rope
from dsa_runtime.kernels.launch import begin, launch, power_of_two
from dsa_runtime.kernels.rowwise import quantize, rope
from dsa_runtime.memory.paging import cdiv

MAX_ROWS = 64
MAX_INPUTS = 512
# Beyond these, cuBLAS and a second kernel are faster than head_tiles.py.
MOST_ABSORBED_VECTORS = 3584  # rows times heads
MOST_QUANTIZED_HEADS = 16
BLOCK_ROWS = 16
BLOCK = 64
ROPE = tl.constexpr(64)


@triton.jit(do_not_specialize=["rows"])
def _per_head_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, table: tl.tensor, positions: tl.tensor, rotated: tl.tensor,
    rows: tl.tensor, x_row: tl.tensor, x_head: tl.tensor, weight_head: tl.tensor, weight_a: tl.tensor,
    weight_b: tl.tensor, out_row: tl.tensor, out_head: tl.tensor, A: tl.constexpr, B: tl.constexpr, SPAN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr, LARGE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one head's product. With a table, one more program rotates the columns that follow its first A."""
    first = tl.program_id(0) * BLOCK
    head = tl.program_id(1)
    row = tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    if LARGE:
        row = row.to(tl.int64)
    x += row * x_row + head * x_head
    if table is not None:  # noqa: SIM102, since only this test is made at compile time
        if first >= B:
            pair = tl.arange(0, ROPE // 2)[None, :]
            live = row < rows
            angle = table + tl.load(positions + row, live, 0).to(tl.int64) * ROPE + pair
            cos = tl.load(angle)
            sin = tl.load(angle + ROPE // 2)
            begin(PDL)
            column = pair * (2 if INTERLEAVED else 1)
            DISTANCE = 1 if INTERLEAVED else ROPE // 2
            left = tl.load(x + A + column, live, 0.0).to(tl.float32)
            right = tl.load(x + A + column + DISTANCE, live, 0.0).to(tl.float32)
            target = rotated + (row * tl.num_programs(1) + head) * ROPE + column
            tl.store(target, left * cos - right * sin, live)
            tl.store(target + DISTANCE, right * cos + left * sin, live)
            return
    a = tl.arange(0, SPAN)
    b = first + tl.arange(0, BLOCK)[None, :]
    matrix = tl.load(
        weight + head * weight_head + a[:, None] * weight_a + b * weight_b, (a[:, None] < A) & (b < B), 0.0
    )
    begin(PDL)
    values = tl.load(x + a[None, :], (row < rows) & (a[None, :] < A), 0.0)
    tl.store(out + row * out_row + head * out_head + b, tl.dot(values, matrix), (row < rows) & (b < B))


def _fits(x: Tensor, inputs: int) -> bool:
    return len(x) <= MAX_ROWS and inputs <= MAX_INPUTS and x.dtype == torch.bfloat16


def _per_head_into(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    table: Tensor | None = None,
    positions: Tensor | None = None,
    rotated: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    heads, a, b = weight.shape
    rope_programs = 0 if table is None else 1
    launch(
        _per_head_kernel, (cdiv(b, BLOCK) + rope_programs, heads, cdiv(len(x), BLOCK_ROWS)), x, weight, out,
        table, positions, rotated, len(x), *x.stride()[:2], *weight.stride(), *out.stride()[:2], A=a, B=b,
        SPAN=max(power_of_two(a), 16), BLOCK_ROWS=BLOCK_ROWS, BLOCK=BLOCK, INTERLEAVED=interleaved,
        LARGE=len(x) > MAX_ROWS,
    )  # fmt: skip
    return out


def per_head(x: Tensor, weight: Tensor, invariant: bool = False) -> Tensor:
    out = x.new_empty(*x.shape[:2], weight.shape[2])
    if invariant or _fits(x, x.shape[2]):
        return _per_head_into(out, x, weight)
    torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))  # cuBLAS writes the strided result in place
    return out


def per_head_fp8(x: Tensor, weight: Tensor, invariant: bool = False) -> tuple[Tensor, Tensor]:
    suits_tiles = len(x) > MAX_ROWS and len(weight) <= MOST_QUANTIZED_HEADS
    if suits_tiles and head_tiles.fits(x, weight) and not invariant:
        return head_tiles.per_head_fp8(x, weight)
    return quantize(per_head(x, weight, invariant).flatten(1), False)


def absorb(
    queries: Tensor, weight: Tensor, table: Tensor, positions: Tensor, interleaved: bool, invariant: bool = False
) -> tuple[Tensor, Tensor]:
    _, nope, latent = weight.shape
    if not table.shape[1]:
        return per_head(queries, weight, invariant), queries.new_empty(*queries.shape[:2], 0)
    suits_tiles = len(queries) > MAX_ROWS and len(queries) * len(weight) <= MOST_ABSORBED_VECTORS
    if suits_tiles and head_tiles.fits(queries, weight) and not invariant:
        return head_tiles.absorb(queries, weight, Rope(table, positions), interleaved)
    if not (invariant or _fits(queries, nope)):
        return per_head(queries[..., :nope], weight), rope(queries[..., nope:], table, positions, interleaved)
    out = queries.new_empty(*queries.shape[:2], latent)
    rotated = queries.new_empty(*queries.shape[:2], ROPE.value)
    return _per_head_into(out, queries, weight, table, positions, rotated, interleaved), rotated
