"""`ops.attend`."""

from math import inf, prod

import torch
from torch import Tensor

from dsa_runtime.memory.layout import FP8, latent_page
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.ops import attention
from dsa_runtime.ops.checks import Checker, backend_of
from dsa_runtime.ops.public.common import BF16, BYTES, F32, I32, ROPE, U8, PublicOp, as_values, running

LATENT = 512
PLAIN_WIDTH = LATENT + ROPE
SCALED_WIDTH = prod(latent_page(LATENT, ROPE, FP8)[0]) // PAGE  # of a slot that holds its own scales


def _check(
    queries: Tensor, rotated_queries: Tensor, cache: Tensor, slots: Tensor, scale: float, *, cache_scale: float = 1.0
) -> Checker:
    check = Checker("attend", cache)
    plain_fp8 = cache.dtype in BYTES and cache.dim() > 0 and cache.shape[-1] == PLAIN_WIDTH
    width = PLAIN_WIDTH if plain_fp8 or cache.dtype == BF16 else SCALED_WIDTH
    check.tensor("cache", cache, [BF16, *BYTES], [*cache.shape[:-1], width])
    check.tensor("queries", queries, [BF16], ["rows", "heads", LATENT], strided=True)
    check.tensor("rotated_queries", rotated_queries, [BF16], ["rows", "heads", ROPE], strided=True)
    check.tensor("slots", slots, [I32], ["rows", "k"])
    check.require(0 < cache_scale < inf, f"cache_scale must be positive and finite, not {cache_scale}")
    check.require(plain_fp8 or cache_scale == 1, f"cache_scale is only for FP8 slots of {PLAIN_WIDTH} bytes")
    return check


def _output(
    queries: Tensor, rotated_queries: Tensor, cache: Tensor, slots: Tensor, scale: float, *, cache_scale: float = 1.0
) -> Tensor:
    """Check the arguments and allocate the result. It is also the op's fake."""
    _check(queries, rotated_queries, cache, slots, scale, cache_scale=cache_scale)
    return queries.new_empty(queries.shape)


def _check_with_buffers(
    out: Tensor,
    log_sums: Tensor | None,
    queries: Tensor,
    rotated_queries: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
    cache_scale: float,
) -> None:
    check = _check(queries, rotated_queries, cache, slots, scale, cache_scale=cache_scale)
    check.tensor("out", out, [BF16], ["rows", "heads", LATENT])
    if log_sums is not None:
        check.tensor("log_sums", log_sums, [F32], ["rows", "heads"])


def _run(
    out: Tensor,
    log_sums: Tensor | None,
    queries: Tensor,
    rotated_queries: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
    cache_scale: float,
) -> None:
    if not out.numel() or not slots.numel():
        out.zero_()
        if log_sums is not None:
            log_sums.fill_(-inf)
        return
    stored = cache.view(U8) if cache.shape[-1] == SCALED_WIDTH else as_values(cache)
    attend_into = attention.pick_attend_into(backend_of(cache))
    with running("attend", cache):
        attend_into(queries, rotated_queries, stored, slots, scale, out, log_sums, cache_scale)


def _allocating(
    queries: Tensor, rotated_queries: Tensor, cache: Tensor, slots: Tensor, scale: float, *, cache_scale: float = 1.0
) -> Tensor:
    """Each head's softmax-weighted mean of the latents in `slots`: BF16 [rows, heads, 512]."""
    out = _output(queries, rotated_queries, cache, slots, scale, cache_scale=cache_scale)
    _run(out, None, queries, rotated_queries, cache, slots, scale, cache_scale)
    return out


@torch.library.custom_op("dsa_runtime::attend.into", mutates_args=("out", "log_sums"))
def _writing(
    out: Tensor,
    log_sums: Tensor | None,
    queries: Tensor,
    rotated_queries: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
    cache_scale: float,
) -> None:
    arguments = out, log_sums, queries, rotated_queries, cache, slots, scale, cache_scale
    _check_with_buffers(*arguments)
    _run(*arguments)


def _with_buffers(
    queries: Tensor,
    rotated_queries: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
    *,
    cache_scale: float = 1.0,
    out: Tensor | None = None,
    log_sums: Tensor | None = None,
) -> Tensor:
    if out is None:
        out = queries.new_empty(queries.shape)
    _writing(out, log_sums, queries, rotated_queries, cache, slots, scale, cache_scale)
    return out


_writing.register_fake(_check_with_buffers)
attend = PublicOp("attend", _allocating, _output, _with_buffers, buffers=("out", "log_sums"))
