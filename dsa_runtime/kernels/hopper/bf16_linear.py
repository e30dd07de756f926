"""Launches `bf16_linear.cu`."""

import torch
from torch import Tensor

from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.kernels.hopper.tensor_map import TensorMap, can_map
from dsa_runtime.kernels.launch import MAX_SHARED, multiprocessors
from dsa_runtime.memory.layout import GROUP
from dsa_runtime.memory.paging import cdiv

TILE_ROWS = 8, 16, 32  # with more rows, cuBLAS is as fast
TILE_OUTPUTS = 64
SPLITS = 4, 2  # of the inputs, and so the blocks of a cluster
THREADS = 160
LEAST_INPUTS = 2048
MOST_INPUTS = 8192
RESIDENT_BLOCKS = 2  # on one multiprocessor
SPARE_SHARED = 10 * 1024  # bytes, for the partial sums, the barriers and what the driver takes from each block


def fits(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """The kernel is for matrices whose blocks nearly fill the card, and can all run at once."""
    rows, inputs = x.shape
    is_bf16 = x.dtype == weight.dtype == dtype == torch.bfloat16
    if not (is_bf16 and 1 <= rows <= max(TILE_ROWS) and can_map(x) and can_map(weight)):
        return False
    splits_evenly = LEAST_INPUTS <= inputs <= MOST_INPUTS and inputs % (max(SPLITS) * GROUP) == 0
    return splits_evenly and bool(_fitting_splits(weight))


def _fitting_splits(weight: Tensor) -> list[int]:
    tiles_of_each = cdiv(len(weight), TILE_OUTPUTS) / multiprocessors(weight.device)
    return [splits for splits in SPLITS if 0.9 <= tiles_of_each * splits <= RESIDENT_BLOCKS]


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """The kernel reads the weight before it waits. See docs/kernels.md."""
    rows, inputs = x.shape
    tile_rows = min(size for size in TILE_ROWS if size >= rows)
    splits = max(_fitting_splits(weight))
    steps = inputs // GROUP // splits
    stage_bytes = (tile_rows + TILE_OUTPUTS) * GROUP * x.itemsize
    stages = min((MAX_SHARED // RESIDENT_BLOCKS - SPARE_SHARED) // stage_bytes, steps)

    out = x.new_empty(rows, len(weight))
    x_map = TensorMap.of(x.view(torch.uint8), tile_rows, l2_bytes=256)
    weight_map = TensorMap.of(weight.view(torch.uint8), TILE_OUTPUTS, l2_bytes=256)
    launch = kernel("bf16_linear", TILE_ROWS=tile_rows, SPLITS=splits, STEPS=steps, STAGES=stages)
    blocks = cdiv(len(weight), TILE_OUTPUTS) * splits
    launch(blocks, THREADS, (out, x_map, weight_map, *out.shape), cluster=splits)
    return out
