"""Matrix products."""

from functools import partial

import torch
from torch import Tensor

from dsa_runtime.kernels import gemm as kernels
from dsa_runtime.kernels import heads
from dsa_runtime.kernels.rowwise import operand_like
from dsa_runtime.memory.layout import GROUP
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.rowwise import dequantize, quantize, rope


def dequantize_blocks(weight: Tensor, scale: Tensor | None) -> Tensor:
    """The float32 meaning of a weight [outputs, inputs] with a scale for each 128 x 128 block, or with none."""
    return dequantize(weight, None if scale is None else scale.repeat_interleave(GROUP, dim=0)[: len(weight)])


def _product_like(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)


@op("gemm", tuned=kernels.linear, invariant=kernels.invariant_linear, fake=_product_like)
def linear(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """x [rows, inputs] @ weight [outputs, inputs].T, summed in float32 and returned as `dtype`.

    An FP8 weight comes with its block scales. Then x is either what `quantize` made, or unquantized, in which case
    the weight is rounded to x's type first. x's scales may also have DeepGEMM's `column_strides`.
    """
    matrix = dequantize_blocks(weight, weight_scale)
    if weight_scale is not None and x_scale is None:
        matrix = matrix.to(x.dtype).float()
    return (dequantize(x, x_scale) @ matrix.T).to(dtype)


def _heads_like(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:2], weight.shape[2])


@op("gemm", tuned=heads.per_head, invariant=partial(heads.per_head, invariant=True), fake=_heads_like)
def per_head(x: Tensor, weight: Tensor) -> Tensor:
    """x [rows, heads, a], with any row and head stride, times each head's weight [heads, a, b], with any strides."""
    return (x.transpose(0, 1).float() @ weight.float()).transpose(0, 1).to(x.dtype).contiguous()


def _quantized_heads_like(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return operand_like(_heads_like(x, weight).flatten(1))


@op("gemm", tuned=heads.per_head_fp8, invariant=partial(heads.per_head_fp8, invariant=True), fake=_quantized_heads_like)
def per_head_fp8(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """What `quantize` makes of `per_head`, with the heads side by side."""
    return quantize.reference(per_head.reference(x, weight).flatten(1), False)


def _absorbed_like(queries: Tensor, weight: Tensor, table: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _heads_like(queries, weight), queries.new_empty(*queries.shape[:2], table.shape[1])


@op("gemm", tuned=heads.absorb, invariant=partial(heads.absorb, invariant=True), fake=_absorbed_like)
def absorb(
    queries: Tensor, weight: Tensor, table: Tensor, positions: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """For queries [rows, heads, a + rope]: `per_head` of the first a columns, and `rope` of the others.

    The kernel reads `positions` before it waits, so the launch just before it must not write them.
    See docs/kernels.md.
    """
    plain, turned = queries.split([weight.shape[1], table.shape[1]], dim=2)
    return per_head.reference(plain, weight), rope.reference(turned, table, positions, interleaved)
