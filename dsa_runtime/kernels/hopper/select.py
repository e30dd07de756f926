"""Launches `score.cu` and `topk.cu`."""

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import VisibleKeys
from dsa_runtime.kernels.hopper.nvrtc import PORTABLE_CLUSTER, kernel, largest_cluster
from dsa_runtime.kernels.launch import multiprocessors, power_of_two, power_of_two_below
from dsa_runtime.memory.layout import FP8
from dsa_runtime.memory.paging import PAGE, cdiv

TILE_HEADS = 192  # rows times heads that one read of a page serves; more would spill
BALANCED_TILES = 128  # up to here the kernel deals out one wave of blocks by real lengths
WAVES = 8  # beyond that, enough of them to even out
MAX_SLICE = 2**18  # columns of one block, whose marks lie in shared memory
MAX_WIDTH = PORTABLE_CLUSTER * MAX_SLICE


def fits_score(queries: Tensor) -> bool:
    return queries.dtype == FP8 and queries.shape[1] in (32, 64)


def _index_bytes(requests: Tensor | None, lengths: Tensor) -> dict[str, int]:
    """The constants that say whether the indices are int32 or int64."""
    return {"REQUEST_BYTES": 4 if requests is None else requests.itemsize, "LENGTH_BYTES": lengths.itemsize}


def score(
    scores: Tensor, queries: Tensor, gates: Tensor, cache: Tensor, visible: VisibleKeys, max_query_len: int, pool: int
) -> None:
    """Fill whole pages of `scores` [rows, a multiple of 64]. What lies past a row's extent means nothing."""
    page_table, requests, prefix_lens, ancestors = visible
    rows, heads, _ = queries.shape
    width = scores.shape[1]
    most_rows = TILE_HEADS // heads
    tile_rows = cdiv(max_query_len, cdiv(max_query_len, most_rows))  # equal tiles that end where a full window ends
    tiles = cdiv(rows, tile_rows)
    chunks = cdiv(tile_rows * heads, 64)
    resident = 4 if chunks == 1 else 3  # CUDA blocks on one multiprocessor
    wave = resident * multiprocessors(cache.device)
    blocks = max(wave, 2 * tiles) if tiles <= BALANCED_TILES else tiles * cdiv(WAVES * wave, tiles)
    blocks = min(blocks, tiles * (width // PAGE + int(tiles > 1)))
    once = tile_rows == max_query_len
    index_bytes = _index_bytes(requests, prefix_lens)
    launch = kernel("score", HEADS=heads, CHUNKS=chunks, BLOCKS=resident, ONCE=once, POOL=pool, **index_bytes)
    keys = cache, page_table, page_table.stride(0), requests, prefix_lens, ancestors
    sizes = width, rows, tile_rows, tiles, len(page_table), len(cache)
    launch(blocks, 128, (queries, gates, *keys, scores, *sizes))


def _topk_tiling(rows: int, width: int, device: torch.device) -> tuple[int, int, int]:
    """Blocks in a cluster, their threads, and the vectors that each thread loads at once."""
    sms = multiprocessors(device)
    most = 2 * sms if width <= 8192 else sms  # two of the smallest blocks share a multiprocessor
    wanted = min(most // rows, width // 1024, 8 if width <= 32768 else largest_cluster(device))
    cluster = max(power_of_two_below(wanted), power_of_two(cdiv(width, MAX_SLICE)))
    columns = cdiv(width, cluster)
    if columns <= 4096:
        return cluster, 256, 4
    if rows * cluster > sms:
        return cluster, 512, 4
    return cluster, 512 if columns <= 16384 else 1024, 2


def topk_into(
    out: Tensor,
    scores: Tensor,
    lengths: Tensor,
    ancestors: Tensor | None,
    page_table: Tensor | None,
    requests: Tensor | None,
    pool: int,
) -> None:
    """Write each row's best positions to `out`, or with a page table their cache slots.

    Rows of `scores` begin at multiples of 16 bytes. With a page table, the previous launch must be `score`.
    """
    rows, width = scores.shape
    k = out.shape[1] // pool
    cluster, threads, batch = _topk_tiling(rows, width, out.device)
    table = page_table, 0 if page_table is None else page_table.stride(0), requests
    arguments = scores, scores.stride(0), width, lengths, ancestors, *table, out, k
    launch = kernel("topk", CLUSTER=cluster, THREADS=threads, BATCH=batch, POOL=pool, **_index_bytes(requests, lengths))
    launch(rows * cluster, threads, arguments, 4 * cdiv(width, 16 * cluster), cluster)
