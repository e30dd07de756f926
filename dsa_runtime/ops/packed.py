"""Products of packed weights with unquantized activations. Each op takes what its namesake without `packed` takes."""

from functools import partial

import torch
from torch import Tensor

from dsa_runtime.kernels import packed_gemm, packed_moe
from dsa_runtime.kernels.arguments import Operand, Routes
from dsa_runtime.kernels.packed_weights import PLAIN, PackedExperts, PackedWeight
from dsa_runtime.ops.moe import ExpertProducts, mixture
from dsa_runtime.ops.packing import unpack
from dsa_runtime.ops.registry import op


def _product_like(x: Tensor, x_scale: None, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[0], weight.values.shape[0], dtype=dtype)


@op(
    "gemm",
    tuned=packed_gemm.packed_linear,
    invariant=partial(packed_gemm.packed_linear, most_splits=1),
    fake=_product_like,
)
def packed_linear(x: Tensor, x_scale: Tensor | None, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """x [rows, inputs] @ weight.T, summed in float32 and returned as `dtype`. `x_scale` must be None."""
    return _product(x, weight).to(dtype)


def _fake_experts(operand: Operand, routes: Routes, stacks: PackedExperts, limit: float, dtype: torch.dtype) -> Tensor:
    return operand.x.new_empty(operand.x.shape, dtype=dtype)


@op(
    "moe",
    tuned=packed_moe.packed_experts,
    invariant=partial(packed_moe.packed_experts, invariant=True),
    fake=_fake_experts,
)
def packed_experts(operand: Operand, routes: Routes, stacks: PackedExperts, limit: float, dtype: torch.dtype) -> Tensor:
    """The weighted sum of the SwiGLU MLPs of each row's chosen experts. `operand` has no scales."""
    return mixture(operand.x, [], routes, _products(operand.x, stacks), limit, dtype)


@op("moe", tuned=packed_moe.adapted_packed_experts, fake=lambda plain, *_: plain.new_empty(plain.shape))
def adapted_packed_experts(
    plain: Tensor, factors: list[Tensor], operand: Operand, routes: Routes, stacks: PackedExperts, limit: float
) -> Tensor:
    """`packed_experts` with the low-rank updates of `adapted_experts`. `operand` is `plain` again.

    `stacks` must have no unquantized shared expert.
    """
    return mixture(plain, factors, routes, _products(plain, stacks), limit, plain.dtype)


def _product(x: Tensor, weight: PackedWeight) -> Tensor:
    return x.float() @ unpack(weight, x.shape[1]).T


def _products(x: Tensor, stacks: PackedExperts) -> ExpertProducts:
    def gate_up(expert: int, rows: Tensor) -> Tensor:
        return _product(x[rows], _one_of(stacks.gate_up, stacks.shared_gate_up, expert))

    def down(expert: int, hidden: Tensor) -> Tensor:
        return _product(hidden, _one_of(stacks.down, stacks.shared_down, expert))

    return ExpertProducts(stacks.experts, gate_up, down)


def _one_of(stack: PackedWeight, shared: Tensor | None, expert: int) -> PackedWeight:
    if shared is not None and expert == len(stack.values):
        return PackedWeight(shared, scales=None, zero_points=None, row_scales=None, encoding=PLAIN)
    return PackedWeight._make(field[expert] if isinstance(field, Tensor) else field for field in stack)
