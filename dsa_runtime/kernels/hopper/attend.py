"""Launches `attend.cu` and `attend_wide.cu`."""

import torch
from torch import Tensor

from dsa_runtime.kernels.hopper.nvrtc import kernel, largest_cluster
from dsa_runtime.kernels.launch import multiprocessors, power_of_two_below
from dsa_runtime.memory.layout import FP8
from dsa_runtime.memory.paging import cdiv

MAX_K = 8192  # a block keeps its slots in shared memory


def fits(cache: Tensor, k: int) -> bool:
    return k <= MAX_K and cache.dtype != FP8  # only Triton's kernel reads the plain FP8 cache


def attend(
    queries: Tensor,
    rotated_queries: Tensor,
    cache: Tensor,
    selection: Tensor,
    scale: float,
    tiled_for: int,
    out: Tensor,
    log_sums: Tensor | None,
) -> None:
    """Attend with the kernel and the splits that suit `tiled_for` rows. `scale` gives scores in base 2."""
    rows, heads, rope = rotated_queries.shape
    k = selection.shape[1]
    fp8 = cache.dtype == torch.uint8
    sms = multiprocessors(cache.device)
    strided_queries = queries, *queries.stride()[:2], rotated_queries, *rotated_queries.stride()[:2]
    arguments = *strided_queries, cache, selection, out, heads, k, scale, log_sums
    # The wide kernel splits a row only in two, so it takes over where the other would need a second wave.
    if heads > 16 and tiled_for * cdiv(heads, 16) > sms:
        blocks = cdiv(heads, 64)
        splits = 2 if 2 * tiled_for * blocks <= sms else 1
        launch = kernel("attend_wide", FP8=fp8, ROPE=rope, SPLITS=splits, LOG_SUMS=log_sums is not None)
        launch(rows * blocks * splits, 256, arguments, 0, splits)
        return
    octets = 1 if heads <= 8 else 2  # groups of eight heads in a CUDA block
    keys = 64 if fp8 else 32  # in a tile
    blocks = cdiv(heads, 8 * octets)
    most = 3 * sms // 2 if octets == 1 else sms  # two of the smaller blocks share a multiprocessor
    splits = power_of_two_below(min(most // (tiled_for * blocks), cdiv(k, keys), largest_cluster(cache.device)))
    slot_bytes = 4 * keys * cdiv(k, keys * splits)
    launch = kernel(
        "attend", FP8=fp8, ROPE=rope, OCTETS=octets, KEYS=keys, SPLIT=splits > 1, LOG_SUMS=log_sums is not None
    )
    launch(rows * blocks * splits, 256, arguments, slot_bytes, splits)
