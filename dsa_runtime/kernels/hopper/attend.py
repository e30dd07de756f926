"""Launches `attend.cu`, `attend_wide.cu` and `attend_union.cu`."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import Unions
from dsa_runtime.kernels.hopper.nvrtc import kernel, largest_cluster
from dsa_runtime.kernels.launch import multiprocessors, power_of_two, power_of_two_below
from dsa_runtime.memory.layout import FP8
from dsa_runtime.memory.paging import cdiv

MAX_K = 8192  # a block of attend.cu keeps its slots in shared memory
WIDE = 64  # the query vectors of a block of attend_wide.cu, and the keys of its tiles
NARROW_BLOCKS = 12  # of 16 heads. So few are faster in attend.cu, which spreads each over a cluster of its own.
# By their size, how many clusters of attend_wide.cu run at once on an H200. A cluster lies within one of the card's
# processing clusters (GPCs), so larger ones leave more of its 132 multiprocessors idle.
CLUSTERS_AT_ONCE = {2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 8: 15}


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


def attend(call: Call, selection: Tensor, tiled_for: int) -> None:
    """Attend row by row, with the kernel and the splits that suit `tiled_for` rows."""
    heads = call.queries.shape[1]
    if heads <= 16 or tiled_for * cdiv(heads, 16) <= NARROW_BLOCKS:
        _attend_narrow(call, selection, tiled_for, None)
        return
    head_blocks = cdiv(heads, WIDE)
    splits = wide_splits(tiled_for * head_blocks, selection.shape[1], call.cache.device)
    _attend_wide(call, selection, None, WIDE, splits)


def attend_in_groups(call: Call, selection: Tensor, unions: Unions) -> None:
    """Attend row by row in the row groups that have no union, and then to the unions."""
    rows, heads, _ = call.queries.shape
    groups, capacity = unions.entries.shape
    device = call.cache.device
    splits = wide_splits(groups, capacity, device)
    if groups <= multiprocessors(device):
        splits = max(splits, 2)  # halves balance better, since some row groups are padding and others short
    _attend_narrow(call, selection, rows, unions.lengths)
    _attend_wide(call, unions.entries, unions.lengths, WIDE // group_rows(heads), splits)


def unite(selection: Tensor, heads: int, most_share: float, unions: Unions) -> None:
    """Fill `unions`."""
    rows, k = selection.shape
    groups, capacity = unions.entries.shape
    arguments = selection, unions.entries, unions.lengths, rows, k, group_rows(heads), capacity, most_share
    kernel("attend_union")(groups, 1024, arguments)


def group_rows(heads: int) -> int:
    """How many rows' heads fill a block of attend_wide.cu."""
    return WIDE // max(power_of_two(heads), 8)


def wide_splits(jobs: int, k: int, device: torch.device) -> int:
    """How many blocks of attend_wide.cu share each job's keys, so that all run at once."""
    sms = multiprocessors(device)
    fitting = [size for size, clusters in CLUSTERS_AT_ONCE.items() if jobs <= clusters * sms // 132]
    return max((size for size in fitting if size <= cdiv(k, WIDE)), default=1)


def _attend_wide(call: Call, lists: Tensor, union_lengths: Tensor | None, row_vectors: int, splits: int) -> None:
    """Each row takes `row_vectors` of a block's vectors."""
    rows, heads, _ = call.queries.shape
    row_shift = row_vectors.bit_length() - 1
    blocks = len(lists) * cdiv(heads, WIDE) * splits
    launch = kernel("attend_wide", **call.constants(), UNION=union_lengths is not None)
    launch(blocks, 512, (*call.arguments(lists), union_lengths, rows, row_shift), 0, splits)


def _attend_narrow(call: Call, selection: Tensor, tiled_for: int, union_lengths: Tensor | None) -> None:
    rows, heads, _ = call.queries.shape
    k = selection.shape[1]
    device = call.cache.device
    sms = multiprocessors(device)
    octets = 1 if heads <= 8 else 2  # groups of eight heads in a CUDA block
    keys = 64 if call.cache.dtype == torch.uint8 else 32  # in a tile
    blocks = cdiv(heads, 8 * octets)
    most = 3 * sms // 2 if octets == 1 else sms  # two of the smaller blocks share a multiprocessor
    splits = power_of_two_below(min(most // (tiled_for * blocks), cdiv(k, keys), largest_cluster(device)))
    slot_bytes = 4 * keys * cdiv(k, keys * splits)
    has_log_sums = call.log_sums is not None
    launch = kernel("attend", **call.constants(), OCTETS=octets, KEYS=keys, SPLIT=splits > 1, LOG_SUMS=has_log_sums)
    arguments = *call.arguments(selection), union_lengths, group_rows(heads)
    launch(rows * blocks * splits, 256, arguments, slot_bytes, splits)
