"""Mixture of experts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import moe as kernels
from dsa_runtime.kernels.arguments import ExpertWeights, Operand, Router, Routes, RoutingRule
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.rowwise import quantize, swiglu


class ExpertProducts(NamedTuple):
    """How a reference multiplies by one expert's two matrices. Both results are float32."""

    experts: int
    gate_up: Callable[[int, Tensor], Tensor]  # of the expert, and the numbers of its rows
    down: Callable[[int, Tensor], Tensor]  # of the expert, and its activations


def _fake_route(
    x: Tensor, gate: Tensor, bias: Tensor, rule: RoutingRule, first: int, shared: bool
) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], rule.k + int(shared)
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


@op("moe", tuned=kernels.route, invariant=partial(kernels.route, invariant=True), fake=_fake_route)
def route(x: Tensor, gate: Tensor, bias: Tensor, rule: RoutingRule, first: int, shared: bool) -> tuple[Tensor, Tensor]:
    """Each row's k experts (int32, best first, counted from the expert `first`) and their float32 weights.

    Experts are ranked by sigmoid(x @ gate.T) + bias, within the `top_groups` groups whose two best sum highest. The
    weights are the sigmoids without the bias. `shared` adds a last choice of weight 1: the expert after the others.
    """
    scores = (x.float() @ gate.float().T).sigmoid()
    ranks = (scores + bias).unflatten(1, (rule.groups, -1))
    if rule.top_groups < rule.groups:
        losers = ranks.topk(2).values.sum(-1).argsort(descending=True, stable=True)[:, rule.top_groups :]
        ranks = ranks.scatter(1, losers[..., None].expand(-1, -1, ranks.shape[2]), -torch.inf)
    chosen = ranks.flatten(1).argsort(descending=True, stable=True)[:, : rule.k]
    weights = scores.gather(1, chosen)
    if rule.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    weights = weights * rule.scale
    if shared:
        chosen = F.pad(chosen, (0, 1), value=len(gate))
        weights = F.pad(weights, (0, 1), value=1)
    return chosen.int() - first, weights


def _fake_experts(operand: Operand, routes: Routes, stacks: ExpertWeights, limit: float, dtype: torch.dtype) -> Tensor:
    return operand.x.new_empty(operand.x.shape, dtype=dtype)


@op("moe", tuned=kernels.experts, invariant=kernels.grouped_experts, fake=_fake_experts)
def experts(operand: Operand, routes: Routes, stacks: ExpertWeights, limit: float, dtype: torch.dtype) -> Tensor:
    """The weighted sum of the SwiGLU MLPs of each row's chosen experts. A choice outside the stacks adds nothing."""
    return _experts(operand.x, [], operand, routes, stacks, limit, dtype)


@op("moe", tuned=kernels.fused_moe, fake=lambda plain, *_: plain.new_empty(plain.shape), mutates=("exchange",))
def fused_moe(
    plain: Tensor,
    router: Router,
    rule: RoutingRule,
    operand: Operand,
    stacks: ExpertWeights,
    limit: float,
    exchange: Tensor,
) -> Tensor:
    """`route` and then `experts`, for stacks that hold every routed expert and then the shared one.

    `plain` is what `operand` was made from. The kernel's blocks send each other results through `exchange`, which is
    `exchange_words` int32. It starts as zeros, nothing else may write it, and calls that share it must not overlap.
    """
    routes = Routes(*route.reference(plain, *router, rule, 0, True))
    return experts.reference(operand, routes, stacks, limit, plain.dtype)


@op("moe", tuned=kernels.adapted_experts, fake=lambda plain, *_: plain.new_empty(plain.shape))
def adapted_experts(
    plain: Tensor, factors: list[Tensor], operand: Operand, routes: Routes, stacks: ExpertWeights, limit: float
) -> Tensor:
    """`experts` with low-rank updates, which see their inputs unquantized. `plain` is what `operand` was made from.

    `factors` are a [experts, rank, inputs] and b [experts, outputs, rank] for gate_up, then for down, in plain's type.
    """
    return _experts(plain, factors, operand, routes, stacks, limit, plain.dtype)


def _take(scales: Tensor | None, index: Tensor | int) -> Tensor | None:
    return None if scales is None else scales[index]


def _with_update(product: Tensor, inputs: Tensor, factors: list[Tensor], expert: int, dtype: torch.dtype) -> Tensor:
    """A float32 product as `dtype`, after adding the expert's low-rank update of `inputs` if there are factors."""
    if not factors:
        return product.to(dtype)
    a, b = factors
    reduced = linear.reference(inputs, None, a[expert], None, dtype)
    return (product + linear.reference(reduced, None, b[expert], None, dtype)).to(dtype)


def _experts(
    plain: Tensor,
    factors: list[Tensor],
    operand: Operand,
    routes: Routes,
    stacks: ExpertWeights,
    limit: float,
    dtype: torch.dtype,
) -> Tensor:
    def gate_up(expert: int, rows: Tensor) -> Tensor:
        inputs = operand.x[rows], _take(operand.x_scale, rows)
        return linear.reference(*inputs, stacks.gate_up[expert], _take(stacks.gate_up_scale, expert), torch.float32)

    def down(expert: int, hidden: Tensor) -> Tensor:
        values, scales = (hidden, None) if stacks.down_scale is None else quantize.reference(hidden, False)
        return linear.reference(values, scales, stacks.down[expert], _take(stacks.down_scale, expert), torch.float32)

    return mixture(plain, factors, routes, ExpertProducts(len(stacks.down), gate_up, down), limit, dtype)


def mixture(
    plain: Tensor, factors: list[Tensor], routes: Routes, products: ExpertProducts, limit: float, dtype: torch.dtype
) -> Tensor:
    """The reference of the experts of every weight format."""
    chosen, weights = routes
    out = plain.new_zeros(plain.shape, dtype=torch.float32)
    for expert in chosen[(chosen >= 0) & (chosen < products.experts)].unique().tolist():
        rows, choice = (chosen == expert).nonzero(as_tuple=True)
        raw = products.gate_up(expert, rows)
        hidden = swiglu.reference(_with_update(raw, plain[rows], factors[:2], expert, dtype), limit)
        raw = products.down(expert, hidden)
        out[rows] += _with_update(raw, hidden, factors[2:], expert, dtype) * weights[rows, choice, None]
    return out.to(dtype)
