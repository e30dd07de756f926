"""Launches `project.cu` and `finish.cu`."""

import torch
from torch import Tensor

from dsa_runtime.kernels.hopper.nvrtc import is_hopper, kernel
from dsa_runtime.memory.paging import cdiv

DIM, VECTORS = 128, 8
WARPS, SPLIT = 16, 512


def fits_keys(x: Tensor, key_gate_weight: Tensor) -> bool:
    rows, hidden = x.shape
    shaped = hidden % SPLIT == 0 and hidden <= 16 * SPLIT and len(key_gate_weight) % 16 == 0
    return is_hopper(x.device) and rows <= 32 and shaped


def fits_queries(latent: Tensor, latent_scale: Tensor | None) -> bool:
    return latent_scale is not None and latent.shape[1] % DIM == 0 and latent.shape[1] <= WARPS * DIM


def project(x: Tensor, key_gate_weight: Tensor, *query: Tensor | None) -> tuple[Tensor, Tensor]:
    """Keys and gates as float32 [splits, rows, outputs], and BF16 queries if the four operands of theirs are given."""
    (rows, hidden), key_outputs, octets = x.shape, len(key_gate_weight), cdiv(len(x), 8)
    query = query or (None,) * 4
    query_outputs, rank = (0, 0) if query[2] is None else query[2].shape
    key_gates = x.new_empty(hidden // SPLIT, rows, key_outputs, dtype=torch.float32)
    raw = x.new_empty(rows, query_outputs)
    blocks = max(len(key_gates) * key_outputs // 16, query_outputs // 32)
    arguments = x, key_gate_weight, key_gates, rows, hidden, key_outputs, *query, raw, rank, query_outputs
    kernel("project", OCTETS=octets)(blocks, 32 * WARPS, arguments)
    return key_gates, raw


def finish(
    key_gates: Tensor, gain: Tensor, bias: Tensor, table: Tensor, positions: Tensor, slots: Tensor, cache: Tensor,
    reserved: int, raw: Tensor | None, queries: Tensor | None, gates: Tensor | None, early: bool, **form: bool,
) -> None:  # fmt: skip
    splits, rows, width = key_gates.shape
    heads = width - DIM
    batch = 1 if rows <= 256 else min(heads // VECTORS, 4)
    launch = kernel(
        "finish", HEADS=heads, FP8=cache.dtype == torch.uint8, SPLITS=splits, BATCH=batch, EARLY=early, **form
    )
    blocks = rows + (0 if raw is None else rows * heads // (VECTORS * batch))
    key_side = key_gates, gain, bias, table, positions, slots, cache, reserved
    launch(blocks, 16 * VECTORS, (*key_side, raw, queries, gates, rows, (heads * DIM) ** -0.5))
