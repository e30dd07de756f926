"""Launches `fused_queries.cu`, `fused_attend.cu` and `fused_values.cu`, which are the attention of a few rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.graphs.ranges import stage
from dsa_runtime.kernels.arguments import CacheTarget, MlaWeights, Rope
from dsa_runtime.kernels.hopper.nvrtc import PORTABLE_CLUSTER, kernel
from dsa_runtime.memory.layout import FP8, GROUP
from dsa_runtime.memory.paging import cdiv

LATENT = 512
QUERY_RANKS = 1536, 2048
BLOCK_COLUMNS = 32  # of a head's queries, in a block of fused_queries.cu
BLOCK_HEADS = 8  # in a block of fused_attend.cu. So many heads of one row are a *job*.
MOST_HEADS = 16
MOST_K = 2176  # with more keys, a block's share would not fit in shared memory


class KeySplit(NamedTuple):
    """How a job's keys are divided among blocks."""

    parts: int  # the clusters
    splits: int  # the blocks of each


# By the most jobs that each is for. All of a launch's keys must fit in the card's shared memory at once.
FP8_SPLITS = {2: KeySplit(4, 8), 8: KeySplit(1, 8), 16: KeySplit(4, 2)}
BF16_SPLITS = {2: KeySplit(4, 8), 8: KeySplit(2, 8)}


class Queries(NamedTuple):
    absorbed: Tensor  # [rows, heads, latent]; float16 for an FP8 cache
    rotated: Tensor  # [rows, heads, rope]


class Parts(NamedTuple):
    """Attention over each part of each row's keys."""

    latents: Tensor  # [rows, parts, heads, latent]
    log_sums: Tensor  # [rows, parts, heads], in base 2


def fits_layer(weights: MlaWeights, rope: int, k: int) -> bool:
    """Whether the kernels take a layer's widths, and its selection of k keys."""
    rank = weights.query_weight.shape[1]
    key_up, value_up = weights.up_halves(rope)
    heads, nope, latent = key_up.shape
    cluster, spare_columns = divmod(nope + rope, BLOCK_COLUMNS)
    fits_queries = rank in QUERY_RANKS and _query_warps(rank) <= cluster <= PORTABLE_CLUSTER and spare_columns == 0
    fits_keys = latent == LATENT and rope in (0, 64) and heads <= MOST_HEADS and k <= MOST_K
    return fits_queries and fits_keys and value_up.shape[1] % GROUP == 0


def most_rows(heads: int, cache: Tensor) -> int:
    return max(_key_splits(cache)) // cdiv(heads, BLOCK_HEADS)


def fits(raw: Tensor, weights: MlaWeights, rope: int, cache: Tensor, selection: Tensor) -> bool:
    return fits_layer(weights, rope, selection.shape[1]) and len(raw) <= most_rows(len(weights.up), cache)


def fused_attention(
    raw: Tensor,
    weights: MlaWeights,
    angles: Rope,
    target: CacheTarget,
    selection: Tensor,
    scale: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """`scale` gives scores in base 2. Launch nothing between the three kernels: see docs/kernels.md."""
    assert angles.positions.dtype == target.slots.dtype == selection.dtype == torch.int32
    _, value_up = weights.up_halves(angles.table.shape[1])
    with stage("gemm"):
        queries = _store_and_project(raw, weights, angles, target, interleaved)
    with stage("attend"):
        parts = _attend(queries, target, selection, scale)
    with stage("gemm"):
        return _project_values(parts, value_up)


def _is_fp8(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8


def _key_splits(cache: Tensor) -> dict[int, KeySplit]:
    return FP8_SPLITS if _is_fp8(cache) else BF16_SPLITS


def _query_warps(rank: int) -> int:
    """A warp of fused_queries.cu multiplies two groups of inputs."""
    return rank // (2 * GROUP)


def _store_and_project(
    raw: Tensor, weights: MlaWeights, angles: Rope, target: CacheTarget, interleaved: bool
) -> Queries:
    rows = len(raw)
    rank = len(weights.query_gain)
    rope = angles.table.shape[1]
    key_up, _ = weights.up_halves(rope)
    heads, nope, _ = key_up.shape
    fp8 = _is_fp8(target.cache)
    absorbed = raw.new_empty(rows, heads, LATENT, dtype=torch.float16 if fp8 else torch.bfloat16)
    queries = Queries(absorbed, raw.new_empty(rows, heads, rope))

    warps = _query_warps(rank)
    cluster_rows = 1 if rows == 1 else warps
    cluster = (nope + rope) // BLOCK_COLUMNS
    clusters = 1 + heads * cdiv(rows, cluster_rows)  # the first one stores the keys
    norms = weights.query_gain, weights.latent_gain, float(weights.eps)
    matrices = weights.query_weight, weights.query_scale, key_up, key_up.stride(0)
    arguments = raw, raw.stride(0), rows, heads, *norms, *matrices, *angles, *target, *queries
    widths = {"RANK": rank, "NOPE": nope, "ROPE": rope}
    launch = kernel("fused_queries", **widths, ROWS=cluster_rows, FP8=fp8, INTERLEAVED=interleaved)
    launch(clusters * cluster, 32 * warps, arguments, cluster=cluster)
    return queries


def _attend(queries: Queries, target: CacheTarget, selection: Tensor, scale: float) -> Parts:
    rows, heads, rope = queries.rotated.shape
    k = selection.shape[1]
    jobs = rows * cdiv(heads, BLOCK_HEADS)
    split = next(split for most_jobs, split in _key_splits(target.cache).items() if jobs <= most_jobs)
    latents = queries.rotated.new_empty(rows, split.parts, heads, LATENT)
    parts = Parts(latents, latents.new_empty(rows, split.parts, heads, dtype=torch.float32))

    job_blocks = split.parts * split.splits
    block_keys = 16 * cdiv(k, 16 * job_blocks)
    arguments = *queries, target.cache, selection, target.slots, rows, heads, k, split.parts, scale, *parts
    launch = kernel("fused_attend", FP8=_is_fp8(target.cache), ROPE=rope, KEYS=block_keys, SPLITS=split.splits)
    launch(jobs * job_blocks, 512, arguments, cluster=split.splits)
    return parts


def _project_values(parts: Parts, value_up: Tensor) -> tuple[Tensor, Tensor]:
    rows, count, heads = parts.log_sums.shape
    head_groups = value_up.shape[1] // GROUP
    groups = heads * head_groups
    values = value_up.new_empty(rows, groups * GROUP, dtype=FP8)
    scales = value_up.new_empty(rows, groups, dtype=torch.float32)
    clusters = cdiv(rows * count, 8) * groups
    arguments = *parts, rows, heads, value_up, value_up.stride(0), head_groups, values, scales
    kernel("fused_values", PARTS=count)(2 * clusters, 256, arguments, cluster=2)
    return values, scales
