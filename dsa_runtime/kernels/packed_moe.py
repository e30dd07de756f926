"""Expert MLPs with packed weights, with no host wait. Grouping the rows and mixing the outputs are moe.py's."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import Operand, Routes
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.gemm import invariant_linear, linear
from dsa_runtime.kernels.hopper import packed_experts as persistent
from dsa_runtime.kernels.hopper import packed_thin
from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.kernels.moe import group_by_expert, low_rank_update, mix
from dsa_runtime.kernels.packed_gemm import MAX_SPLITS, grouped_packed_linear
from dsa_runtime.kernels.packed_weights import PackedExperts
from dsa_runtime.kernels.rowwise import swiglu
from dsa_runtime.kernels.tiles import gated, sum_splits
from dsa_runtime.memory.paging import cdiv

COLUMNS = 256  # of one program of the SwiGLU


@triton.jit
def _swiglu_of_splits_kernel(
    parts: tl.tensor, out: tl.tensor, split_stride: tl.tensor, limit: tl.tensor, SPLITS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum some columns of one row's splits, round them as an unsplit product would be, and apply `swiglu`."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    parts += row * 2 * WIDTH + column
    gate = sum_splits(parts, split_stride, live, SPLITS).to(tl.bfloat16).to(tl.float32)
    up = sum_splits(parts + WIDTH, split_stride, live, SPLITS).to(tl.bfloat16).to(tl.float32)
    tl.store(out + row * WIDTH + column, gated(gate, up, limit), live)


def _swiglu_of_splits(parts: Tensor, limit: float) -> Tensor:
    if len(parts) == 1:
        return swiglu(parts[0], limit)
    rows = parts.shape[1]
    width = parts.shape[2] // 2
    out = parts.new_empty(rows, width, dtype=torch.bfloat16)
    launch(
        _swiglu_of_splits_kernel, (rows, cdiv(width, COLUMNS)), parts, out, parts.stride(0), limit,
        SPLITS=len(parts), WIDTH=width, BLOCK=COLUMNS,
    )  # fmt: skip
    return out


def _shared_outputs(x: Tensor, stacks: PackedExperts, limit: float, backend: Backend, invariant: bool) -> Tensor:
    """The unquantized shared expert, as a dense MLP. For many rows that is faster than `packed_experts.cu`."""
    assert stacks.shared_gate_up is not None and stacks.shared_down is not None
    product = invariant_linear if invariant else partial(linear, backend=backend)
    hidden = swiglu(product(x, None, stacks.shared_gate_up, None, x.dtype), limit)
    return product(hidden, None, stacks.shared_down, None, x.dtype)


def _grouped_outputs(x: Tensor, chosen: Tensor, stacks: PackedExperts, limit: float, invariant: bool) -> Tensor:
    """The routed experts' output for each (row, choice) pair.

    A rank's gate and up matrices are short and wide, so for few rows their inputs are split among programs.
    """
    groups = group_by_expert(chosen, len(stacks.down_values))
    parts = grouped_packed_linear(x, stacks.gate_up, *groups, 1 if invariant else MAX_SPLITS)
    [outputs] = grouped_packed_linear(_swiglu_of_splits(parts, limit), stacks.down, *groups)
    return outputs


def packed_experts(
    operand: Operand,
    routes: Routes,
    stacks: PackedExperts,
    limit: float,
    dtype: torch.dtype,
    *,
    backend: Backend,
    invariant: bool = False,
) -> Tensor:
    x = operand.x
    is_hopper = backend is Backend.HOPPER
    if is_hopper and not invariant and packed_thin.fits(x, routes, stacks, dtype):
        return packed_thin.experts(x, routes, stacks, limit)
    has_kernel = is_hopper and persistent.fits(x, stacks)
    if has_kernel and (invariant or len(x) <= persistent.DECODE_ROWS):
        outputs = persistent.expert_outputs(x, routes.chosen, stacks, limit, persistent.decode_tiling(len(x)))
        return mix(outputs, routes, stacks.experts, dtype)

    routed = stacks._replace(shared_gate_up=None, shared_down=None)
    if has_kernel:
        outputs = persistent.expert_outputs(x, routes.chosen, routed, limit, persistent.PREFILL)
    else:
        outputs = _grouped_outputs(x, routes.chosen, routed, limit, invariant)
    if stacks.has_shared:
        last_choices = outputs.unflatten(0, routes.chosen.shape)[:, -1]
        last_choices.copy_(_shared_outputs(x, stacks, limit, backend, invariant))
    return mix(outputs, routes, stacks.experts, dtype)


def adapted_packed_experts(
    plain: Tensor, factors: list[Tensor], operand: Operand, routes: Routes, stacks: PackedExperts, limit: float
) -> Tensor:
    count = len(stacks.down_values)
    groups = group_by_expert(routes.chosen, count)
    update = low_rank_update(plain, factors[:2], *groups)
    [gate_up] = grouped_packed_linear(plain, stacks.gate_up, *groups, onto=update)
    hidden = swiglu(gate_up, limit)
    update = low_rank_update(hidden, factors[2:], *groups)
    [outputs] = grouped_packed_linear(hidden, stacks.down, *groups, onto=update)
    return mix(outputs, routes, count, plain.dtype)
