"""Launches `bf16_queries.cu` and `bf16_values.cu`, and between them the attention that suits the rows."""

import torch
from torch import Tensor

from dsa_runtime.graphs.ranges import stage
from dsa_runtime.kernels.arguments import CacheTarget, MlaWeights, Rope
from dsa_runtime.kernels.attend import LOG2_E, attend
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper.fused_attention import (
    BLOCK_COLUMNS,
    LATENT,
    MOST_K,
    Queries,
    attend_in_parts,
    most_ungrouped_rows,
)
from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.memory.paging import cdiv

TILE_ROWS = 8, 16, 32, 64  # of bf16_queries.cu
CLUSTERS = 6, 8  # its blocks for one head, each with as many warps
SLICES = 192, 256  # the columns of the query latent that one of those blocks multiplies
MOST_HEADS = 16
ONE_WAVE_HEADS = 8  # with more, the clusters cannot all run at once, and pay only for the least `TILE_ROWS`
VALUE_VECTORS = 16  # in a block of bf16_values.cu
VALUE_OUTPUTS = 32
VALUE_THREADS = 128


def most_unquantized_rows(weights: MlaWeights, rope: int) -> int:
    """The most that the kernels take of a layer, which is 0 if they do not take its widths."""
    key_up, value_up = weights.up_halves(rope)
    heads, nope, latent = key_up.shape
    cluster, spare_columns = divmod(nope + rope, BLOCK_COLUMNS)
    is_bf16 = weights.query_weight.dtype == weights.up.dtype == torch.bfloat16
    fits_queries = cluster in CLUSTERS and spare_columns == 0 and len(weights.query_gain) / cluster in SLICES
    fits_keys = latent == LATENT and rope in (0, 64) and heads <= MOST_HEADS
    if not (is_bf16 and fits_queries and fits_keys and value_up.shape[1] % VALUE_OUTPUTS == 0):
        return 0
    if heads > ONE_WAVE_HEADS:
        return min(TILE_ROWS)
    storing_warps = cluster * cluster
    return max(rows for rows in TILE_ROWS if rows <= storing_warps)


def unquantized_attention(
    raw: Tensor,
    weights: MlaWeights,
    angles: Rope,
    target: CacheTarget,
    selection: Tensor,
    scale: float,
    interleaved: bool,
) -> Tensor:
    """Launch nothing between the three kernels: see docs/kernels.md."""
    assert angles.positions.dtype == target.slots.dtype == selection.dtype == torch.int32
    _, value_up = weights.up_halves(angles.table.shape[1])
    takes_fused_attend = len(raw) <= most_ungrouped_rows(len(value_up), target.cache) and selection.shape[1] <= MOST_K
    in_float16 = takes_fused_attend and target.cache.dtype == torch.uint8

    with stage("gemm"):
        queries = _store_and_project(raw, weights, angles, target, interleaved, in_float16)
    log_sums: Tensor | None = None
    with stage("attend"):
        if takes_fused_attend:
            latents, log_sums = attend_in_parts(queries, target, selection, scale * LOG2_E)
        else:
            latents = attend(*queries, target.cache, selection, scale, backend=Backend.HOPPER).unsqueeze(1)
    with stage("gemm"):
        return _project_values(latents, log_sums, value_up)


def _store_and_project(
    raw: Tensor, weights: MlaWeights, angles: Rope, target: CacheTarget, interleaved: bool, in_float16: bool
) -> Queries:
    rows = len(raw)
    rope = angles.table.shape[1]
    key_up, _ = weights.up_halves(rope)
    heads, nope, _ = key_up.shape
    absorbed = raw.new_empty(rows, heads, LATENT, dtype=torch.float16 if in_float16 else torch.bfloat16)
    queries = Queries(absorbed, raw.new_empty(rows, heads, rope))

    norms = weights.query_gain, weights.latent_gain, float(weights.eps)
    matrices = weights.query_weight, key_up, key_up.stride(0)
    arguments = raw, raw.stride(0), rows, heads, *norms, *matrices, *angles, *target, *queries
    launch = kernel(
        "bf16_queries",
        RANK=len(weights.query_gain),
        NOPE=nope,
        ROPE=rope,
        OCTETS=min(size for size in TILE_ROWS if size >= rows) // 8,
        FP8=target.cache.dtype == torch.uint8,
        FLOAT16_QUERIES=in_float16,
        INTERLEAVED=interleaved,
    )
    cluster = (nope + rope) // BLOCK_COLUMNS
    clusters = heads + 1  # the last one stores the keys
    launch(clusters * cluster, 32 * cluster, arguments, cluster=cluster)
    return queries


def _project_values(latents: Tensor, log_sums: Tensor | None, value_up: Tensor) -> Tensor:
    """`latents` are [rows, parts, heads, latent]. One part needs no `log_sums`."""
    rows, parts, heads, _ = latents.shape
    head_width = value_up.shape[1]
    values = latents.new_empty(rows, heads * head_width)
    blocks = cdiv(rows * parts, VALUE_VECTORS) * heads * head_width // VALUE_OUTPUTS
    arguments = latents, log_sums, rows, heads, value_up, value_up.stride(0), head_width, values
    kernel("bf16_values", PARTS=parts)(blocks, VALUE_THREADS, arguments)
    return values
