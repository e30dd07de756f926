"""The token embedding, for a rank that holds a part of the vocabulary."""

import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.memory.paging import cdiv

BLOCK = 1024


@triton.jit(do_not_specialize=["tokens", "stride", "part"])
def _embed_kernel(
    weight: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    stride: tl.int32,
    part: tl.int32,
    PART_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row * stride)
    is_held = (token >= 0) & ((part < 0) | (token // PART_SIZE == part))
    values = tl.load(weight + (token % PART_SIZE).to(tl.int64) * WIDTH + column, is_held & (column < WIDTH), 0.0)
    tl.store(out + row * WIDTH + column, values, column < WIDTH)


def embedded_like(weight: Tensor, tokens: Tensor, part: int) -> Tensor:
    return weight.new_empty(tokens.shape[0], weight.shape[1])


def embed(weight: Tensor, tokens: Tensor, part: int) -> Tensor:
    part_size, width = weight.shape
    out = embedded_like(weight, tokens, part)
    grid = len(tokens), cdiv(width, BLOCK)
    launch(
        _embed_kernel, grid, weight, tokens, out, tokens.stride(0), part, PART_SIZE=part_size, WIDTH=width, BLOCK=BLOCK
    )
    return out
