"""Launches `project.cu` and `finish.cu`."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import CacheTarget, KeyWeights, QueryProjection, Rope
from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.memory.layout import lie_by_column
from dsa_runtime.memory.paging import cdiv

DIM = 128
VECTORS = 8
WARPS = 16
SPLIT = 512


class QuerySide(NamedTuple):
    """The epilogue's input and outputs for the queries."""

    raw: Tensor | None  # the query GEMM's product
    queries: Tensor | None
    gates: Tensor | None


NO_QUERIES = QuerySide(None, None, None)


def fits_keys(x: Tensor, key_gate_weight: Tensor) -> bool:
    rows, hidden = x.shape
    shaped = hidden % SPLIT == 0 and hidden <= 16 * SPLIT and len(key_gate_weight) % 16 == 0
    return rows <= 32 and shaped


def fits_queries(query: QueryProjection) -> bool:
    rank = query.latent.shape[1]
    return query.latent_scale is not None and rank % DIM == 0 and rank <= WARPS * DIM


def project(x: Tensor, key_gate_weight: Tensor, query: QueryProjection | None = None) -> tuple[Tensor, Tensor]:
    """Keys and gates as float32 [splits, rows, outputs], and BF16 queries, which have no columns without `query`."""
    rows, hidden = x.shape
    key_outputs = len(key_gate_weight)
    query_operands = (None, None, None, None) if query is None else query
    query_outputs, rank = (0, 0) if query is None else query.query_weight.shape
    key_gates = x.new_empty(hidden // SPLIT, rows, key_outputs, dtype=torch.float32)
    raw = x.new_empty(rows, query_outputs)
    blocks = max(len(key_gates) * key_outputs // 16, query_outputs // 32)
    arguments = x, key_gate_weight, key_gates, rows, hidden, key_outputs, *query_operands, raw, rank, query_outputs
    column_scales = query is not None and lie_by_column(query.latent_scale)
    kernel("project", OCTETS=cdiv(rows, 8), COLUMN_SCALES=column_scales)(blocks, 32 * WARPS, arguments)
    return key_gates, raw


def finish(
    key_gates: Tensor,
    weights: KeyWeights,
    rope: Rope,
    target: CacheTarget,
    query_side: QuerySide,
    early: bool,
    **constants: bool,
) -> None:
    """Store each row's key, and encode its queries if there are any.

    If `early`, all but the two products is read before the kernel waits, so the previous launch must be `project`.
    """
    splits, rows, width = key_gates.shape
    heads = width - DIM
    batch = 1 if rows <= 256 else min(heads // VECTORS, 4)
    fp8 = target.cache.dtype == torch.uint8
    index_bytes = {"POSITION_BYTES": rope.positions.itemsize, "SLOT_BYTES": target.slots.itemsize}
    launch = kernel("finish", HEADS=heads, FP8=fp8, SPLITS=splits, BATCH=batch, EARLY=early, **index_bytes, **constants)
    query_blocks = 0 if query_side.raw is None else rows * heads // (VECTORS * batch)
    gate_scale = (heads * DIM) ** -0.5
    arguments = key_gates, weights.gain, weights.bias, *rope, *target, *query_side, rows, gate_scale
    launch(rows + query_blocks, 16 * VECTORS, arguments)
