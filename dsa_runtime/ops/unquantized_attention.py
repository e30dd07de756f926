"""`fused_attention` for a layer whose `q_b_proj` is unquantized, as in most 4-bit checkpoints."""

from torch import Tensor

from dsa_runtime.kernels import unquantized_attention as kernels
from dsa_runtime.kernels.arguments import CacheTarget, MlaWeights, Norm, Rope
from dsa_runtime.ops.attention import attend, store_latent
from dsa_runtime.ops.linear import absorb, linear, per_head
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.rowwise import rms_norm


def _values_like(raw: Tensor, weights: MlaWeights, angles: Rope, *others: object) -> Tensor:
    _, value_up = weights.up_halves(angles.table.shape[1])
    heads, width, _ = value_up.shape
    return raw.new_empty(raw.shape[0], heads * width)


@op("fused attention", tuned=kernels.unquantized_attention, fake=_values_like, mutates=("cache",))
def unquantized_attention(
    raw: Tensor,
    weights: MlaWeights,
    angles: Rope,
    target: CacheTarget,
    selection: Tensor,
    scale: float,
    interleaved: bool,
) -> Tensor:
    """Store the rows' keys and attend. Returns the heads' values in BF16 [rows, heads * value].

    The arguments are `fused_attention`'s, but `query_weight` is BF16 and has no scales. The same rules hold for the
    launches just before and just after it.
    """
    rank = len(weights.query_gain)
    key_up, value_up = weights.up_halves(angles.table.shape[1])
    store_latent.reference(raw[:, rank:], Norm(weights.latent_gain, weights.eps), angles, target, interleaved)
    latent = rms_norm.reference(raw[:, :rank], weights.query_gain, weights.eps)
    queries = linear.reference(latent, None, weights.query_weight, None, raw.dtype)
    by_head = queries.unflatten(1, (len(key_up), -1))
    absorbed, rotated = absorb.reference(by_head, key_up, angles.table, angles.positions, interleaved)
    latents = attend.reference(absorbed, rotated, target.cache, selection, scale)
    return per_head.reference(latents, value_up.mT).flatten(1)
