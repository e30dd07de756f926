"""Launches `attend_dense.cu` and `attend_dense_masks.cu`."""

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import DenseChunk
from dsa_runtime.kernels.hopper.attend import MAX_K
from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.kernels.hopper.tensor_map import TensorMap
from dsa_runtime.kernels.launch import multiprocessors
from dsa_runtime.memory.paging import cdiv

# The one shape that the kernel takes, which is that of a GLM-5.2 rank of eight.
HEADS = 8
NOPE = 192
ROPE = 64
VALUE = 256
LATENT = 512

MOST_KEYS = 16384  # with more, sparse attention is faster even if no two rows share a key
LEAST_ROWS = 2048  # of a batch. Fewer leave multiprocessors idle, and gain little.
BLOCK_ROWS = 128
TILE_KEYS = 64
THREADS = 384
MASK_THREADS = 256
MASK_BLOCKS_PER_SM = 8


def fits_layer(up: Tensor, nope: int, rope: int, k: int) -> bool:
    """Whether the kernels take a layer with this `kv_b_proj` [heads, nope + value, latent] and selections of k keys."""
    is_shaped = up.shape == (HEADS, NOPE + VALUE, LATENT) and (nope, rope) == (NOPE, ROPE)
    return is_shaped and up.dtype == torch.bfloat16 and k <= MAX_K


def working_bytes(rows: int) -> int:
    """What a dense chunk adds to a step's memory: its keys before and after expansion, and two sets of masks."""
    if rows < LEAST_ROWS:
        return 0
    key_bytes = 2 * (LATENT + HEADS * (NOPE + VALUE) + ROPE)
    return MOST_KEYS * key_bytes + 2 * rows * MOST_KEYS // 8


def fill_masks(chunk: DenseChunk, selection: Tensor, page_places: Tensor) -> None:
    """`page_places` gives each of the chunk's pages its place in the request."""
    launch = kernel("attend_dense_masks", WORDS=chunk.masks.shape[1], THREADS=MASK_THREADS)
    blocks = MASK_BLOCKS_PER_SM * multiprocessors(selection.device)
    launch(blocks, MASK_THREADS, (chunk.extent, selection, *selection.shape, page_places, chunk.masks))


def _byte_map(matrix: Tensor, tile_rows: int) -> TensorMap:
    return TensorMap.of(matrix.flatten(1).view(torch.uint8), tile_rows)


def attend(
    queries: Tensor, rotated: Tensor, expanded: Tensor, chunk: DenseChunk, scale: float, values: Tensor, scales: Tensor
) -> None:
    """Write the chunk's rows of the FP8 `values` and their `scales`. `scale` gives scores in base 2."""
    maps = _byte_map(queries, BLOCK_ROWS), _byte_map(rotated, BLOCK_ROWS), _byte_map(expanded, TILE_KEYS)
    arguments = chunk.extent, *maps, chunk.masks, chunk.masks.shape[1] // 2, scale, values, scales, *scales.stride()
    kernel("attend_dense", HEADS=HEADS)(cdiv(len(queries), BLOCK_ROWS) * HEADS, THREADS, arguments)
