"""Kernels that treat each row alone: norms, RoPE, SwiGLU, FP8 quantization and sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import norm as hopper
from dsa_runtime.kernels.launch import begin, launch, power_of_two
from dsa_runtime.kernels.tiles import GROUP, gated, rotate, to_fp8
from dsa_runtime.memory import layout
from dsa_runtime.memory.paging import cdiv


@triton.jit
def write_norm(
    x: tl.tensor, gain: tl.tensor, eps: tl.tensor, row: tl.tensor, out: tl.tensor, values: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The norm of one row [groups, 128] with zeros past its width, and its FP8 form if there are `values`."""
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    group = tl.arange(0, x.shape[0])
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    normed = (x * tl.rsqrt(tl.sum(tl.sum(x * x, 1)) / WIDTH + eps) * gain).to(out.dtype.element_ty)
    tl.store(out + row * WIDTH + column, normed, column < WIDTH)
    if values is not None:
        tile, scale = to_fp8(normed.to(tl.float32), False)
        tl.store(values + row * WIDTH + column, tile, column < WIDTH)
        tl.store(scales + row * GROUPS + group, scale, group < GROUPS)


@triton.jit
def _rms_norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor, values: tl.tensor,
    scales: tl.tensor, stride: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The RMS norm of one row, or of its sum with a residual."""
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, BLOCK)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    live = column < WIDTH
    gain = tl.load(weight + column, live, 0.0).to(tl.float32)  # from memory, while the kernel before still runs
    begin(PDL)
    value = tl.load(x + row * stride + column, live, 0.0).to(tl.float32)
    if residual is not None:
        rounded = (value + tl.load(residual + row * WIDTH + column, live, 0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(total + row * WIDTH + column, rounded, live)
        value = rounded.to(tl.float32)
    write_norm(value, gain, eps, row, out, values, scales, WIDTH)


def operand_like(x: Tensor) -> tuple[Tensor, Tensor]:
    """Empty FP8 values and scales, of the shapes that `quantize` gives x."""
    rows, width = x.shape
    values = x.new_empty(x.shape, dtype=layout.FP8)
    scales = x.new_empty(rows, cdiv(width, layout.GROUP), dtype=torch.float32)
    return values, scales


def _norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, backend: Backend, quantized: bool
) -> tuple[Tensor, ...]:
    """The norm, then the sum if there is a residual, then the norm's FP8 values and scales if `quantized`."""
    rows, width = x.shape
    out = x.new_empty(x.shape)
    total = None if residual is None else x.new_empty(x.shape)
    operand = operand_like(x) if quantized else (None, None)
    if backend is Backend.HOPPER and hopper.fits(x, residual, weight):
        hopper.norm(x, residual, weight, eps, out, total, *operand)
    else:
        block = power_of_two(cdiv(width, layout.GROUP))
        launch(
            _rms_norm_kernel, (rows,), x, residual, weight, out, total, *operand, x.stride(0), eps,
            WIDTH=width, BLOCK=block, num_warps=min(max(block // 2, 1), 16),
        )  # fmt: skip
    return tuple(tensor for tensor in (out, total, *operand) if tensor is not None)


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, backend: Backend) -> Tensor:
    return _norm(x, None, weight, eps, backend, quantized=False)[0]


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, backend: Backend) -> tuple[Tensor, ...]:
    return _norm(x, residual, weight, eps, backend, quantized=False)


def add_rms_norm_fp8(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, backend: Backend
) -> tuple[Tensor, ...]:
    return _norm(x, residual, weight, eps, backend, quantized=True)


def rms_norm_fp8(x: Tensor, weight: Tensor, eps: float, *, backend: Backend) -> tuple[Tensor, ...]:
    return _norm(x, None, weight, eps, backend, quantized=True)


@triton.jit
def _rope_kernel(
    x: tl.tensor, table: tl.tensor, positions: tl.tensor, out: tl.tensor, row_stride: tl.tensor,
    head_stride: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    tile = tl.load(x + row * row_stride + head * head_stride + column, head < HEADS, 0.0).to(tl.float32)
    tile = rotate(tile, table, tl.load(positions + row), INTERLEAVED)
    tl.store(out + (row * HEADS + head) * WIDTH + column, tile, head < HEADS)


def rope(x: Tensor, table: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    rows, heads, width = x.shape
    out = x.new_empty(x.shape)
    block = min(power_of_two(heads), 16)
    launch(
        _rope_kernel, (rows, cdiv(heads, block)), x, table, positions, out, x.stride(0), x.stride(1),
        HEADS=heads, WIDTH=width, BLOCK=block, INTERLEAVED=interleaved,
    )  # fmt: skip
    return out


@triton.jit
def _swiglu_kernel(
    x: tl.tensor, out: tl.tensor, limit: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    gate = tl.load(x + row * 2 * WIDTH + column, live, 0.0).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + column, live, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gated(gate, up, limit), live)


def swiglu(x: Tensor, limit: float) -> Tensor:
    rows = x.shape[0]
    width = x.shape[1] // 2
    out = x.new_empty(rows, width)
    launch(_swiglu_kernel, (rows, cdiv(width, 1024)), x, out, limit, WIDTH=width, BLOCK=1024)
    return out


@triton.jit
def _quantize_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr, UE8M0: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    tile, scale = to_fp8(tl.load(x + row * stride + column, column < WIDTH, 0.0).to(tl.float32), UE8M0)
    tl.store(values + row * WIDTH + column, tile, column < WIDTH)
    tl.store(scales + row * GROUPS + group, scale, group < GROUPS)


def quantize(x: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    groups = cdiv(width, layout.GROUP)
    values, scales = operand_like(x)
    block = min(power_of_two(groups), 16)
    launch(
        _quantize_kernel, (rows, cdiv(groups, block)), x, values, scales, x.stride(0),
        WIDTH=width, GROUPS=groups, BLOCK=block, UE8M0=ue8m0,
    )  # fmt: skip
    return values, scales


@triton.jit
def _sum_parts_kernel(
    parts: tl.tensor, out: tl.tensor, width: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    begin(PDL)
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in tl.static_range(PARTS):
        total += tl.load(parts + column, column < width, 0.0).to(tl.float32)
        parts += width
    tl.store(out + column, total, column < width)


def sum_parts(parts: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    count, width = parts.shape
    out = parts.new_empty(width, dtype=dtype)
    launch(_sum_parts_kernel, (cdiv(width, 1024),), parts, out, width, PARTS=count, BLOCK=1024)
    return out
