"""Sparse multi-head latent attention in absorbed form, and the latent cache's writer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dsa_runtime.kernels import attend as kernels
from dsa_runtime.kernels.arguments import CacheTarget, Norm, Rope
from dsa_runtime.kernels.backend import Backend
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
    out = queries.new_empty(queries.shape)
    attend_into(queries, rotated_queries, cache, selection, scale, out, log_sums=None, cache_scale=1.0)
    return out


def attend_into(
    queries: Tensor,
    rotated_queries: Tensor,
    cache: Tensor,
    selection: Tensor,
    scale: float,
    out: Tensor,
    log_sums: Tensor | None,
    cache_scale: float,
) -> None:
    """The reference of `attend`, with what only other engines need.

    `log_sums` [rows, heads] takes each head's log-sum-exp of the scaled logits, which is -inf without a key.
    `cache_scale` multiplies every value of a plain FP8 cache, and is 1 for the other caches.
    """
    latents, scales, rotated = latent_parts(cache, rotated_queries.shape[2])
    step = max(2**22 // (selection.shape[1] * queries.shape[2]), 1)
    for start in range(0, len(queries), step):
        part = slice(start, start + step)
        slots = selection[part].clamp_min(0).long()
        empty = selection[part] < 0
        values = dequantize(latents[slots], None if scales is None else scales[slots])
        values[empty] = 0
        logits = queries[part].float() @ values.mT + rotated_queries[part].float() @ rotated[slots].float().mT
        logits = (logits * (scale * cache_scale)).masked_fill(empty[:, None], -torch.inf)
        weights = logits.softmax(-1).masked_fill(empty[:, None], 0)
        out[part] = weights @ values * cache_scale
        if log_sums is not None:
            log_sums[part] = logits.logsumexp(-1)


def pick_attend_into(backend: Backend) -> Callable[..., None]:
    """A backend's `attend_into`. It is a plain function, which checks nothing and which torch.compile cannot trace."""
    return attend_into if backend is Backend.REFERENCE else partial(kernels.attend_into, backend=backend)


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
