"""Mixture of experts."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import moe as kernels
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.rowwise import quantize, swiglu


def _routes_like(x: Tensor, gate: Tensor, bias: Tensor, k: int, *rest: int) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], k + rest[-1]
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


@op("moe", tuned=kernels.route, invariant=partial(kernels.route, invariant=True), fake=_routes_like)
def route(
    x: Tensor, gate: Tensor, bias: Tensor, k: int, groups: int, top_groups: int, normalize: bool, scale: float,
    first: int, shared: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each row's k experts (int32, best first, counted from the expert `first`) and their float32 weights.

    Experts are ranked by sigmoid(x @ gate.T) + bias, within the `top_groups` groups whose two best sum highest. The
    weights are the sigmoids without the bias. `shared` adds a last choice of weight 1: the expert after the others.
    """
    scores = (x.float() @ gate.float().T).sigmoid()
    ranks = (scores + bias).unflatten(1, (groups, -1))
    if top_groups < groups:
        losers = ranks.topk(2).values.sum(-1).argsort(descending=True, stable=True)[:, top_groups:]
        ranks = ranks.scatter(1, losers[..., None].expand(-1, -1, ranks.shape[2]), -torch.inf)
    chosen = ranks.flatten(1).argsort(descending=True, stable=True)[:, :k]
    weights = scores.gather(1, chosen)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return F.pad(chosen.int(), (0, shared), value=len(gate)) - first, F.pad(weights * scale, (0, shared), value=1)


@op(
    "moe",
    tuned=kernels.experts,
    invariant=kernels.grouped_experts,
    fake=lambda x, *a: x.new_empty(x.shape, dtype=a[-1]),
)
def experts(
    x: Tensor, x_scale: Tensor | None, chosen: Tensor, weights: Tensor, gate_up: Tensor, gate_up_scale: Tensor | None,
    down: Tensor, down_scale: Tensor | None, limit: float, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """The weighted sum of the SwiGLU MLPs of each row's chosen experts. A choice outside the stacks adds nothing.

    gate_up [experts, 2 * width, hidden] and down [experts, hidden, width] are stacks of what `linear` takes.
    """
    return _experts(x, [], x, x_scale, chosen, weights, gate_up, gate_up_scale, down, down_scale, limit, dtype)


@op("moe", tuned=kernels.adapted_experts, fake=lambda x, *_: x.new_empty(x.shape))
def adapted_experts(
    plain: Tensor, factors: list[Tensor], x: Tensor, x_scale: Tensor | None, chosen: Tensor, weights: Tensor,
    gate_up: Tensor, gate_up_scale: Tensor | None, down: Tensor, down_scale: Tensor | None, limit: float,
) -> Tensor:  # fmt: skip
    """`experts` with low-rank updates, which see their inputs unquantized. `plain` is what x was made from.

    `factors` are a [experts, rank, inputs] and b [experts, outputs, rank] for gate_up, then for down, in plain's type.
    """
    matrices = gate_up, gate_up_scale, down, down_scale
    return _experts(plain, factors, x, x_scale, chosen, weights, *matrices, limit, plain.dtype)


def _experts(
    plain: Tensor, factors: list[Tensor], x: Tensor, x_scale: Tensor | None, chosen: Tensor, weights: Tensor,
    gate_up: Tensor, gate_up_scale: Tensor | None, down: Tensor, down_scale: Tensor | None, limit: float,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    def part(tensor: Tensor | None, index: Tensor | int) -> Tensor | None:
        return None if tensor is None else tensor[index]

    def updated(product: Tensor, inputs: Tensor, own: list[Tensor], expert: int) -> Tensor:
        for factor in own:
            inputs = linear.reference(inputs, None, factor[expert], None, dtype)
        return (product + inputs if own else product).to(dtype)

    out = x.new_zeros(x.shape, dtype=torch.float32)
    for expert in chosen[(chosen >= 0) & (chosen < len(down))].unique().tolist():
        rows, choice = (chosen == expert).nonzero(as_tuple=True)
        raw = linear.reference(x[rows], part(x_scale, rows), gate_up[expert], part(gate_up_scale, expert), out.dtype)
        hidden = swiglu.reference(updated(raw, plain[rows], factors[:2], expert), limit)
        values, scales = (hidden, None) if down_scale is None else quantize.reference(hidden, False)
        raw = linear.reference(values, scales, down[expert], part(down_scale, expert), out.dtype)
        out[rows] += updated(raw, hidden, factors[2:], expert) * weights[rows, choice, None]
    return out.to(dtype)
