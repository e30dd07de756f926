"""A layer's attention between its down-projections and its output projection, as one op for a few rows."""

import torch
from torch import Tensor

from dsa_runtime.kernels import fused_attention as kernels
from dsa_runtime.kernels.arguments import CacheTarget, MlaWeights, Norm, Rope
from dsa_runtime.kernels.rowwise import operand_like
from dsa_runtime.ops.attention import attend, store_latent
from dsa_runtime.ops.linear import absorb, linear, per_head
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.rowwise import quantize, rms_norm_fp8


def _outputs_like(raw: Tensor, weights: MlaWeights, angles: Rope, *others: object) -> tuple[Tensor, Tensor]:
    _, value_up = weights.up_halves(angles.table.shape[1])
    heads, width, _ = value_up.shape
    return operand_like(raw.new_empty(raw.shape[0], heads * width))


@op("fused attention", tuned=kernels.fused_attention, fake=_outputs_like, mutates=("cache",))
def fused_attention(
    raw: Tensor,
    weights: MlaWeights,
    angles: Rope,
    target: CacheTarget,
    selection: Tensor,
    scale: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """Store the rows' keys and attend. Returns the heads' values [rows, heads * value] as `quantize` gives them.

    `raw` is BF16 [rows, query rank + latent + rope], the product of the down-projections. `selection` and `scale` are
    `attend`'s. A row may select the slots that this call writes, but no slot twice. `positions` and `slots` are int32.

    The kernels read `positions` and `slots` before they wait, so the launch just before them must not write those.
    The launch just after them may read only constants before it waits. See docs/kernels.md.
    """
    rank = len(weights.query_gain)
    key_up, value_up = weights.up_halves(angles.table.shape[1])
    store_latent.reference(raw[:, rank:], Norm(weights.latent_gain, weights.eps), angles, target, interleaved)
    _, values, scales = rms_norm_fp8.reference(raw[:, :rank], weights.query_gain, weights.eps)
    queries = linear.reference(values, scales, weights.query_weight, weights.query_scale, torch.bfloat16)
    by_head = queries.unflatten(1, (len(key_up), -1))
    absorbed, rotated = absorb.reference(by_head, key_up, angles.table, angles.positions, interleaved)
    latents = attend.reference(absorbed, rotated, target.cache, selection, scale)
    return quantize.reference(per_head.reference(latents, value_up.mT).flatten(1), False)
