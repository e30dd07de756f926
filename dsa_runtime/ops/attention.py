"""Sparse multi-head latent attention in absorbed form, and the latent cache's writer."""

from functools import partial

import torch
from torch import Tensor

from dsa_runtime.kernels import attend as kernels
from dsa_runtime.kernels.arguments import CacheTarget, Norm, Rope
from dsa_runtime.memory.layout import latent_parts
from dsa_runtime.ops.registry import op, returns_nothing
from dsa_runtime.ops.rowwise import dequantize, quantize, rms_norm, rope


@op(
    "attend",
    tuned=kernels.attend,
    invariant=partial(kernels.attend, invariant=True),
    fake=lambda q, *_: q.new_empty(q.shape),
)
def attend(queries: Tensor, rotated_queries: Tensor, cache: Tensor, selection: Tensor, scale: float) -> Tensor:
    """Each head's softmax-weighted mean of the selected latents: [rows, heads, latent].

    queries [rows, heads, latent] meet the cached latents and rotated_queries [rows, heads, rope] the rotated keys.
    Both may have any row and head stride that is a multiple of 16 bytes.
    `selection` is int32 [rows, k] of slots, with -1 anywhere for none. A row that selects nothing gives zeros.
    """
    latents, scales, rotated = latent_parts(cache, rotated_queries.shape[2])
    out = queries.new_empty(queries.shape)
    step = max(2**22 // (selection.shape[1] * queries.shape[2]), 1)
    for start in range(0, len(queries), step):
        part = slice(start, start + step)
        slots = selection[part].clamp_min(0).long()
        empty = selection[part] < 0
        values = dequantize(latents[slots], None if scales is None else scales[slots])
        values[empty] = 0
        logits = queries[part].float() @ values.mT + rotated_queries[part].float() @ rotated[slots].float().mT
        weights = (logits * scale).masked_fill(empty[:, None], -torch.inf).softmax(-1)
        out[part] = weights.masked_fill(empty[:, None], 0) @ values
    return out


@op("store", tuned=kernels.store_latent, fake=returns_nothing, mutates=("cache",))
def store_latent(raw: Tensor, norm: Norm, angles: Rope, target: CacheTarget, interleaved: bool) -> None:
    """Normalize the latent and rotate the key of raw [rows, latent + rope], with any row stride, and write both."""
    kept = (target.slots >= 0) & (target.slots != target.reserved)
    slots = target.slots[kept].long()
    rope_width = angles.table.shape[1]
    latent, key = raw[kept].float().split([len(norm.gain), rope_width], dim=1)
    latent = rms_norm.reference(latent, norm.gain, norm.eps)
    key = rope.reference(key[:, None], angles.table, angles.positions[kept], interleaved)[:, 0]
    latents, scales, rotated = latent_parts(target.cache, rope_width)
    rotated[slots] = key.to(rotated.dtype)
    if scales is None:
        latents[slots] = latent.to(latents.dtype)
    else:
        latents[slots], scales[slots] = quantize.reference(latent, False)
