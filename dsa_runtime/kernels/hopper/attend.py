"""Launches `attend.cu`, `attend_wide.cu`, `attend_merge.cu` and `attend_union.cu`."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import Unions
from dsa_runtime.kernels.hopper.attend_schedule import Schedule, cluster_splits, fastest, in_clusters
from dsa_runtime.kernels.hopper.nvrtc import PORTABLE_CLUSTER, kernel, largest_cluster
from dsa_runtime.kernels.launch import multiprocessors, power_of_two_below
from dsa_runtime.memory.layout import FP8
from dsa_runtime.memory.paging import cdiv

MAX_K = 8192  # a block of attend.cu keeps its slots in shared memory
WIDE = 64  # the most query vectors in a job of attend_wide.cu, and the keys of its tiles
NARROW_BLOCKS = 7  # of 16 heads. So few are faster in attend.cu, which spreads each over a cluster of its own.
MERGED_VECTORS = 8  # by a block of attend_merge.cu
# attend.cu can split only the rows of its last wave, among this many blocks each.
LAST_WAVE_SPLITS = 2
LAST_WAVE_KEYS = range(2048, 2433)  # of a row. With more, a multiprocessor has no room for two such blocks
MOST_FULL_WAVES = 2  # after more, the blocks no longer end together, and splitting gains nothing


class Call(NamedTuple):
    """What both attention kernels take. `scale` gives scores in base 2."""

    queries: Tensor
    rotated_queries: Tensor
    cache: Tensor
    scale: float
    out: Tensor
    log_sums: Tensor | None

    def arguments(self, lists: Tensor) -> tuple[object, ...]:
        """The kernels' first arguments. `lists` has a row of keys for each row or row group."""
        queries = self.queries, *self.queries.stride()[:2]
        rotated_queries = self.rotated_queries, *self.rotated_queries.stride()[:2]
        sizes = self.queries.shape[1], lists.shape[1]
        return *queries, *rotated_queries, self.cache, lists, self.out, *sizes, self.scale, self.log_sums

    def constants(self) -> dict[str, int]:
        return {"FP8": self.cache.dtype == torch.uint8, "ROPE": self.rotated_queries.shape[2]}


def fits(cache: Tensor, k: int) -> bool:
    return k <= MAX_K and cache.dtype != FP8  # only Triton's kernel reads the plain FP8 cache


def attend(call: Call, selection: Tensor, tiled_for: int, invariant: bool = False) -> None:
    """Attend row by row, with the kernel and the splits that suit `tiled_for` rows.

    With `invariant`, all rows are split alike.
    """
    heads = call.queries.shape[1]
    if heads <= 16 or tiled_for * cdiv(heads, 16) <= NARROW_BLOCKS:
        _attend_narrow(call, selection, tiled_for, None, invariant)
        return
    rows, k = selection.shape
    row_jobs = cdiv(heads, WIDE)
    tiles = cdiv(k, WIDE)
    sms = multiprocessors(call.cache.device)
    if invariant:
        splits = cluster_splits(tiled_for * row_jobs, tiles, sms, PORTABLE_CLUSTER)
        schedule = in_clusters(rows * row_jobs, splits)
    else:
        schedule = fastest(rows * row_jobs, tiles, sms, largest_cluster(call.cache.device))
    _attend_wide(call, selection, None, schedule)


def attend_in_groups(call: Call, selection: Tensor, unions: Unions) -> None:
    """Attend row by row in the row groups that have no union, and then to the unions."""
    groups, capacity = unions.entries.shape
    sms = multiprocessors(call.cache.device)
    splits = cluster_splits(groups, cdiv(capacity, WIDE), sms, PORTABLE_CLUSTER)
    if groups <= sms:
        splits = max(splits, 2)  # halves balance better, since some row groups are padding and others short
    _attend_narrow(call, selection, len(selection), unions, invariant=False)
    _attend_wide(call, unions.entries, unions, in_clusters(groups, splits))


def unite(selection: Tensor, heads: int, most_share: float, unions: Unions) -> None:
    """Fill `unions`."""
    rows, k = selection.shape
    groups, capacity = unions.entries.shape
    sizes = rows, k, unions.group_rows, row_octets(heads), capacity
    kernel("attend_union")(groups, 1024, (selection, unions.entries, unions.lengths, *sizes, most_share))


def row_octets(heads: int) -> int:
    """How many octets, or groups of eight heads, a row takes in a row group."""
    return cdiv(heads, 8)


def _attend_wide(call: Call, lists: Tensor, unions: Unions | None, schedule: Schedule) -> None:
    """A job is a row group, or without `unions` 64 heads of a row."""
    rows, heads, latent = call.queries.shape
    union_lengths, job_rows = _lengths_and_rows(unions)
    row_vectors = WIDE if unions is None else 8 * row_octets(heads)
    row_shift = row_vectors.bit_length() - 1
    partial_results = call.out.new_empty(schedule.partials, WIDE, latent)
    partial_sums = call.out.new_empty(schedule.partials, WIDE, 2, dtype=torch.float32)
    partials = partial_results, partial_sums
    launch = kernel("attend_wide", **call.constants(), UNION=unions is not None, VECTORS=job_rows * row_vectors)
    arguments = *call.arguments(lists), union_lengths, rows, row_shift, *partials, *schedule.arguments()
    launch(schedule.blocks, 512, arguments, 0, schedule.cluster)
    if schedule.partials:
        arguments = *partials, call.out, call.log_sums, rows, heads, schedule.parts, schedule.block_parts
        merge = kernel("attend_merge", VECTORS=WIDE)
        merge(schedule.split_jobs * WIDE // MERGED_VECTORS, 32 * MERGED_VECTORS, arguments)


def _lengths_and_rows(unions: Unions | None) -> tuple[Tensor | None, int]:
    """The unions' lengths, and the rows of a row group. Without unions, each row stands alone."""
    return (None, 1) if unions is None else (unions.lengths, unions.group_rows)


def _whole_rows(rows: int, sms: int) -> int:
    """How many rows of up to 8 heads fill whole waves of attend.cu. It is 0 if the rest are not to be split."""
    wave = 2 * sms
    waves = rows // wave
    return waves * wave if waves <= MOST_FULL_WAVES else 0


def _attend_narrow(call: Call, selection: Tensor, tiled_for: int, unions: Unions | None, invariant: bool) -> None:
    rows, heads, _ = call.queries.shape
    k = selection.shape[1]
    device = call.cache.device
    sms = multiprocessors(device)
    octets = 1 if heads <= 8 else 2  # groups of eight heads in a CUDA block
    keys = 64 if call.cache.dtype == torch.uint8 else 32  # in a tile
    blocks = cdiv(heads, 8 * octets)
    most = 3 * sms // 2 if octets == 1 else sms  # two of the smaller blocks share a multiprocessor
    splits = power_of_two_below(min(most // (tiled_for * blocks), cdiv(k, keys), largest_cluster(device)))
    whole_rows = _whole_rows(rows, sms) if octets == 1 and k in LAST_WAVE_KEYS and not invariant else 0
    if whole_rows:
        splits = LAST_WAVE_SPLITS
    slot_bytes = 4 * keys * cdiv(k, keys * splits)
    has_log_sums = call.log_sums is not None
    launch = kernel("attend", **call.constants(), OCTETS=octets, KEYS=keys, SPLIT=splits > 1, LOG_SUMS=has_log_sums)
    arguments = *call.arguments(selection), *_lengths_and_rows(unions), whole_rows
    launch(whole_rows + (rows * blocks - whole_rows) * splits, 256, arguments, slot_bytes, splits)
