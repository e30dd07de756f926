"""Launches `remix.cu` and `gather.cu`."""

from torch import Tensor

from dsa_runtime.kernels.arguments import HyperRule, HyperWeights
from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.kernels.launch import multiprocessors
from dsa_runtime.memory.paging import cdiv

COLUMNS = 128
SUMS = 32


def hyper_connect(
    update: Tensor,
    streams: Tensor,
    mixing: Tensor,
    weights: HyperWeights,
    rule: HyperRule,
    new_streams: Tensor,
    *outputs: Tensor | None,
) -> None:
    """Fill `new_streams` and `outputs`: the next mixing, the normed input, and its FP8 values and scales or None."""
    rows, hidden = update.shape
    splits = hidden // COLUMNS
    partials = mixing.new_empty(rows, splits, SUMS)
    blocks = splits * min(cdiv(rows, 8), max(2 * multiprocessors(update.device) // splits, 1))
    kernel("remix")(blocks, COLUMNS, (update, streams, mixing, weights.weight, new_streams, partials, rows, hidden))
    constants = weights.base, weights.scales, weights.gain, float(rule.norm_eps), float(rule.eps), rule.iterations
    kernel("gather", WIDTH=hidden)(2 * rows, hidden // 8, (new_streams, partials, splits, *constants, *outputs))
