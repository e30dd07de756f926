"""Launches `remix.cu` and `gather.cu`."""

from torch import Tensor

from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.kernels.launch import multiprocessors
from dsa_runtime.memory.paging import cdiv

COLUMNS, SUMS = 128, 32


def hyper_connect(
    update: Tensor, streams: Tensor, mixing: Tensor, weight: Tensor, base: Tensor, scales: Tensor, gain: Tensor,
    norm_eps: float, eps: float, iterations: int, new_streams: Tensor, *outputs: Tensor | None,
) -> None:  # fmt: skip
    rows, hidden = update.shape
    partials = mixing.new_empty(rows, splits := hidden // COLUMNS, SUMS)
    blocks = splits * min(cdiv(rows, 8), max(2 * multiprocessors(update.device) // splits, 1))
    kernel("remix")(blocks, COLUMNS, (update, streams, mixing, weight, new_streams, partials, rows, hidden))
    rule = base, scales, gain, float(norm_eps), float(eps), iterations
    kernel("gather", WIDTH=hidden)(2 * rows, hidden // 8, (new_streams, partials, splits, *rule, *outputs))
