"""A layer's attention between its down-projections and its output projection, with an unquantized `q_b_proj`.

Only Hopper has kernels that fuse it. Elsewhere, and for other shapes, each step takes its own kernel.
"""

from torch import Tensor

from dsa_runtime.graphs.ranges import stage
from dsa_runtime.kernels.arguments import CacheTarget, MlaWeights, Norm, Rope
from dsa_runtime.kernels.attend import attend, store_latent
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.gemm import linear
from dsa_runtime.kernels.heads import absorb, per_head
from dsa_runtime.kernels.hopper import unquantized_attention as hopper
from dsa_runtime.kernels.rowwise import rms_norm


def unquantized_attention(
    raw: Tensor,
    weights: MlaWeights,
    angles: Rope,
    target: CacheTarget,
    selection: Tensor,
    scale: float,
    interleaved: bool,
    *,
    backend: Backend,
) -> Tensor:
    rope = angles.table.shape[1]
    if backend is Backend.HOPPER and len(raw) <= hopper.most_unquantized_rows(weights, rope):
        return hopper.unquantized_attention(raw, weights, angles, target, selection, scale, interleaved)

    rank = len(weights.query_gain)
    key_up, value_up = weights.up_halves(rope)
    with stage("gemm"):
        store_latent(raw[:, rank:], Norm(weights.latent_gain, weights.eps), angles, target, interleaved)
        latent = rms_norm(raw[:, :rank], weights.query_gain, weights.eps, backend=backend)
        queries = linear(latent, None, weights.query_weight, None, raw.dtype, backend=backend)
        absorbed, rotated = absorb(queries.unflatten(1, (len(key_up), -1)), key_up, *angles, interleaved)
    with stage("attend"):
        latents = attend(absorbed, rotated, target.cache, selection, scale, backend=backend)
    with stage("gemm"):
        return per_head(latents, value_up.mT).flatten(1)
