"""Ops that treat each row alone. They compute in float32 and round once."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import rowwise as kernels
from dsa_runtime.memory.layout import FP8, FP8_MAX, GROUP, MIN_AMAX
from dsa_runtime.ops.registry import op


@op("norm", tuned=kernels.rms_norm, fake=lambda x, *_: x.new_empty(x.shape))
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The RMS norm of x [rows, width], which may have any row stride."""
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype).contiguous()


@op("norm", tuned=kernels.add_rms_norm, fake=lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)))
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum."""
    total = x + residual
    return rms_norm.reference(total, weight, eps), total


@op("rope", tuned=kernels.rope, fake=lambda x, *_: x.new_empty(x.shape))
def rope(x: Tensor, table: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Rotate the leading columns of x [rows, heads, width], which may have any row and head stride.

    table: float32 [positions, d], d/2 cosines then d/2 sines. Pair i is columns (2i, 2i + 1) if interleaved, and
    otherwise (i, i + d/2). Every value stays in its column.
    """
    half = table.shape[1] // 2
    cos, sin = table[positions, None].chunk(2, dim=-1)
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    out = x.clone(memory_format=torch.contiguous_format)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


@op("swiglu", tuned=kernels.swiglu, fake=lambda x, _: x.new_empty(x.shape[0], x.shape[1] // 2))
def swiglu(x: Tensor, limit: float) -> Tensor:
    """silu(gate) * up, for x [rows, 2 * width] that holds the gate and then the up projection.

    First `limit` caps the gate from above, and the up projection on both sides.
    """
    gate, up = x.float().chunk(2, dim=-1)
    return (F.silu(gate.clamp_max(limit)) * up.clamp(-limit, limit)).to(x.dtype)


@op("quantize", tuned=kernels.quantize, fake=lambda x, _: kernels.operand_like(x))
def quantize(x: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    """x [rows, width], with any row stride, as e4m3 values and a float32 scale for each 128 columns.

    The scale is max(amax, 1e-4) / 448; `ue8m0` rounds it up to a power of two before the values are divided by it.
    """
    width = x.shape[1]
    groups = F.pad(x.float(), (0, -width % GROUP)).unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1).clamp_min(MIN_AMAX).double() / FP8_MAX).float()
    if ue8m0:
        scales = scales.double().log2().ceil().exp2().float()
    return (groups / scales[..., None]).flatten(1)[:, :width].to(FP8).contiguous(), scales


@op("norm", tuned=kernels.rms_norm_fp8, fake=lambda x, *_: (x.new_empty(x.shape), *kernels.operand_like(x)))
def rms_norm_fp8(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`rms_norm`, then what `quantize` makes of it."""
    out = rms_norm.reference(x, weight, eps)
    return out, *quantize.reference(out, False)


def _added_like(x: Tensor, *_: object) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), x.new_empty(x.shape), *kernels.operand_like(x)


@op("norm", tuned=kernels.add_rms_norm_fp8, fake=_added_like)
def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`add_rms_norm`, then what `quantize` makes of the norm."""
    out, total = add_rms_norm.reference(x, residual, weight, eps)
    return out, total, *quantize.reference(out, False)


@op("collective", tuned=kernels.sum_parts, fake=lambda parts: parts.new_empty(parts.shape[1]))
def sum_parts(parts: Tensor) -> Tensor:
    """The sum of parts [count, width], from the first to the last."""
    return reduce(torch.add, parts.float()).to(parts.dtype, copy=True)


def dequantize(values: Tensor, scales: Tensor | None) -> Tensor:
    """The float32 meaning of values [..., width] with a scale for each 128 columns, or with none."""
    if scales is None:
        return values.float()
    return values.float() * scales.repeat_interleave(GROUP, dim=-1)[..., : values.shape[-1]]
