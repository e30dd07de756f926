"""Launches `fused_queries.cu`, then `fused_attend.cu` or `fused_groups.cu`, and then `fused_values.cu`."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from dsa_runtime.graphs.ranges import stage
from dsa_runtime.kernels.arguments import CacheTarget, MlaWeights, Rope
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper.nvrtc import PORTABLE_CLUSTER, kernel
from dsa_runtime.kernels.rowwise import rms_norm_fp8
from dsa_runtime.memory.layout import FP8, GROUP
from dsa_runtime.memory.paging import cdiv

LATENT = 512
QUERY_RANKS = 1536, 2048
BLOCK_COLUMNS = 32  # of a head's queries, in a block of fused_queries.cu
BLOCK_HEADS = 8  # in a block of fused_attend.cu. So many heads of one row are a *job*.
MOST_HEADS = 16
MOST_K = 2176  # with more keys, a block's share would not fit in shared memory

Entry = TypeVar("Entry")


class KeySplit(NamedTuple):
    """How a job's keys are divided among blocks."""

    parts: int  # the clusters
    splits: int  # the blocks of each


# By the most jobs that each is for. All of a launch's keys must fit in the card's shared memory at once.
FP8_SPLITS = {2: KeySplit(4, 8), 8: KeySplit(1, 8), 16: KeySplit(4, 2)}
BF16_SPLITS = {2: KeySplit(4, 8), 8: KeySplit(2, 8)}

GROUP_ROWS = 4  # in a block of fused_groups.cu
GROUPED_CONTEXT = 8192  # the longest at which a layer uses fused_groups.cu. Beyond, rows may share too few keys
VALUE_ROWS = 8  # of a cluster of fused_values.cu
# These two are by the most rows that each is for.
GROUP_PARTS = {32: 16, 48: 11, 64: 8}  # of a row's keys, in fused_groups.cu
QUERY_ROWS = {1: 1, 16: 8, 32: 16, 64: 64}  # of a cluster of fused_queries.cu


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
    if _can_group(heads, cache):
        return max(GROUP_PARTS)
    return most_ungrouped_rows(heads, cache)


def most_rows_that_gain(heads: int, cache: Tensor, max_query_len: int, max_seq_len: int) -> int:
    """The most for which the kernels are faster than those that they fuse. Row groups must share most of their keys."""
    if max_query_len >= GROUP_ROWS and max_seq_len <= GROUPED_CONTEXT:
        return most_rows(heads, cache)
    return most_ungrouped_rows(heads, cache)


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
        if len(raw) > most_ungrouped_rows(len(value_up), target.cache):
            parts = _attend_in_groups(queries, target, angles.positions, selection, scale)
        else:
            parts = attend_in_parts(queries, target, selection, scale)
    with stage("gemm"):
        return _project_values(parts, value_up)


def _is_fp8(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8


def most_ungrouped_rows(heads: int, cache: Tensor) -> int:
    """The most that `fused_attend.cu` takes."""
    return max(_key_splits(cache)) // cdiv(heads, BLOCK_HEADS)


def _can_group(heads: int, cache: Tensor) -> bool:
    return heads <= BLOCK_HEADS and _is_fp8(cache)


def _entry_for(count: int, table: dict[int, Entry]) -> Entry:
    """From a table whose keys are upper limits in ascending order."""
    return next(entry for most, entry in table.items() if count <= most)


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
    cluster = (nope + rope) // BLOCK_COLUMNS
    cluster_rows = min(_entry_for(rows, QUERY_ROWS), 8 * cluster)  # a block rotates eight rows
    quantized: tuple[Tensor | None, ...] = None, None
    if cluster_rows <= 8:
        cluster_rows = min(cluster_rows, warps)  # a warp normalizes a row
    else:
        _, values, scales = rms_norm_fp8(raw[:, :rank], weights.query_gain, weights.eps, backend=Backend.HOPPER)
        quantized = values, scales
    storing_clusters = cdiv(rows, warps * cluster)
    clusters = storing_clusters + heads * cdiv(rows, cluster_rows)
    norms = weights.query_gain, weights.latent_gain, float(weights.eps)
    matrices = weights.query_weight, weights.query_scale, key_up, key_up.stride(0)
    arguments = raw, raw.stride(0), rows, heads, *norms, *matrices, *angles, *target, *queries, *quantized
    widths = {"RANK": rank, "NOPE": nope, "ROPE": rope}
    launch = kernel("fused_queries", **widths, ROWS=cluster_rows, FP8=fp8, INTERLEAVED=interleaved)
    launch(clusters * cluster, 32 * warps, arguments, cluster=cluster)
    return queries


def _empty_parts(queries: Queries, count: int) -> Parts:
    rows, heads, _ = queries.rotated.shape
    latents = queries.rotated.new_empty(rows, count, heads, LATENT)
    return Parts(latents, latents.new_empty(rows, count, heads, dtype=torch.float32))


def _attend_in_groups(
    queries: Queries, target: CacheTarget, positions: Tensor, selection: Tensor, scale: float
) -> Parts:
    rows, heads, rope = queries.rotated.shape
    k = selection.shape[1]
    count = _entry_for(rows, GROUP_PARTS)
    parts = _empty_parts(queries, count)
    most_places = MOST_K // count + 2  # a part has two runs of places, and each may be rounded up
    arguments = *queries, target.cache, selection, target.slots, positions, rows, heads, k, scale, *parts
    launch = kernel("fused_groups", FP8=True, ROPE=rope, PARTS=count, MOST_PLACES=most_places)
    launch(cdiv(rows, GROUP_ROWS) * count, 640, arguments)
    return parts


def attend_in_parts(queries: Queries, target: CacheTarget, selection: Tensor, scale: float) -> Parts:
    """Launch `fused_attend.cu`, directly after the kernel that makes the queries. `scale` gives scores in base 2."""
    rows, heads, rope = queries.rotated.shape
    k = selection.shape[1]
    jobs = rows * cdiv(heads, BLOCK_HEADS)
    split = _entry_for(jobs, _key_splits(target.cache))
    parts = _empty_parts(queries, split.parts)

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
    clusters = cdiv(rows, VALUE_ROWS) * groups
    arguments = *parts, rows, heads, value_up, value_up.stride(0), head_groups, values, scales
    kernel("fused_values", PARTS=count)(2 * clusters, 256, arguments, cluster=2)
    return values, scales
