"""Mixture of experts."""

import torch
from torch import Tensor

from dsa_runtime.kernels import moe as kernels
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.rowwise import quantize, swiglu


def _routes_like(x: Tensor, gate: Tensor, bias: Tensor, k: int, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], k, dtype=torch.int32), x.new_empty(x.shape[0], k, dtype=torch.float32)


@op("moe", tuned=kernels.route, fake=_routes_like)
def route(
    x: Tensor, gate: Tensor, bias: Tensor, k: int, groups: int, top_groups: int, normalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Each row's k experts (int32, best first) and their float32 weights.

    Experts are ranked by sigmoid(x @ gate.T) + bias, within the `top_groups` groups whose two best sum highest. The
    weights are the sigmoids without the bias.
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
    return chosen.int().contiguous(), weights * scale


@op("moe", tuned=kernels.experts, fake=lambda *args: torch.empty_like(args[-1]))
def experts(
    x: Tensor, x_scale: Tensor | None, chosen: Tensor, weights: Tensor, gate_up: Tensor, gate_up_scale: Tensor | None,
    down: Tensor, down_scale: Tensor | None, shared: Tensor,
) -> Tensor:  # fmt: skip
    """`shared` [rows, hidden] plus the weighted SwiGLU MLPs of each row's chosen experts.

    gate_up [experts, 2 * width, hidden] and down [experts, hidden, width] are stacks of what `linear` takes.
    """

    def part(tensor: Tensor | None, index: Tensor | int) -> Tensor | None:
        return None if tensor is None else tensor[index]

    out = shared.to(torch.float32, copy=True)
    for expert in chosen.unique().tolist():
        rows, choice = (chosen == expert).nonzero(as_tuple=True)
        first = gate_up[expert], part(gate_up_scale, expert)
        hidden = swiglu.reference(linear.reference(x[rows], part(x_scale, rows), *first, shared.dtype))
        hidden, scale = (hidden, None) if down_scale is None else quantize.reference(hidden, False)
        output = linear.reference(hidden, scale, down[expert], part(down_scale, expert), shared.dtype)
        out[rows] += output * weights[rows, choice, None]
    return out.to(shared.dtype)
