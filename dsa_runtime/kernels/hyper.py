"""Hyper-connections.

They take two kernels, since the logits sum over a whole row and their weights are too many for one multiprocessor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import HyperRule, HyperWeights
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import hyper as hopper
from dsa_runtime.kernels.hopper import norm
from dsa_runtime.kernels.launch import begin, launch, multiprocessors, power_of_two
from dsa_runtime.kernels.rowwise import operand_like, write_norm
from dsa_runtime.kernels.tiles import GROUP
from dsa_runtime.memory import layout
from dsa_runtime.memory.paging import cdiv

STREAMS = tl.constexpr(4)
LOGITS = tl.constexpr(24)
SUMS = tl.constexpr(32)  # the logits, the streams' sum of squares, and zeros
BLOCK_ROWS = 16
BLOCK = 64


@triton.jit(do_not_specialize=["rows", "steps"])
def _remix_kernel(
    update: tl.tensor, streams: tl.tensor, mixing: tl.tensor, weight: tl.tensor, out: tl.tensor, partials: tl.tensor,
    rows: tl.tensor, steps: tl.tensor, HIDDEN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of the new streams, and their part of the next logits."""
    begin(PDL)
    split = tl.program_id(1)
    place = tl.arange(0, SUMS)[None, :]
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    logits = tl.zeros((BLOCK_ROWS, SUMS), tl.float32)
    squares = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    for local_step in tl.range(steps * STREAMS, num_stages=1):
        step = split * steps * STREAMS + local_step
        stream = step % STREAMS
        columns = step // STREAMS * BLOCK + tl.arange(0, BLOCK)
        column = columns[None, :]
        factors = mixing + row * (1 + STREAMS) * STREAMS + stream
        live = (row < rows) & (column < HIDDEN)
        new = tl.load(factors, row < rows, 0.0) * tl.load(update + row * HIDDEN + column, live, 0.0).to(tl.float32)
        for old in tl.static_range(STREAMS):
            values = tl.load(streams + (row * STREAMS + old) * HIDDEN + column, live, 0.0).to(tl.float32)
            new += tl.load(factors + (1 + old) * STREAMS, row < rows, 0.0) * values
        rounded = new.to(tl.bfloat16)
        tl.store(out + (row * STREAMS + stream) * HIDDEN + column, rounded, live)
        if weight is not None:
            at = (place * STREAMS + stream) * HIDDEN + columns[:, None]
            matrix = tl.load(weight + at, (place < LOGITS) & (columns[:, None] < HIDDEN), 0.0)
            # The streams are exact in BF16, and two BF16 terms keep 16 bits of a weight.
            high = matrix.to(tl.bfloat16)
            logits = tl.dot(rounded, high, tl.dot(rounded, (matrix - high.to(tl.float32)).to(tl.bfloat16), logits))
            squares += rounded.to(tl.float32) * rounded.to(tl.float32)
    if weight is not None:
        sums = tl.where(place == LOGITS, tl.sum(squares, 1, keep_dims=True), logits)
        tl.store(partials + (row * tl.num_programs(1) + split) * SUMS + place, sums, row < rows)


@triton.jit(do_not_specialize=["splits"])
def _gather_kernel(
    streams: tl.tensor, partials: tl.tensor, splits: tl.tensor, base: tl.tensor, factors: tl.tensor, gain: tl.tensor,
    norm_eps: tl.tensor, eps: tl.tensor, iterations: tl.tensor, mixing: tl.tensor, out: tl.tensor, values: tl.tensor,
    scales: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A row's first program gathers the streams and normalizes the result, and its second makes the next mixing."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, SPAN)
    stream = tl.arange(0, STREAMS)
    partials = partials + (row * splits + split) * SUMS
    live = split < splits
    norm = tl.rsqrt(tl.sum(tl.load(partials + LOGITS, live, 0.0)) / (STREAMS * HIDDEN) + norm_eps)
    if tl.program_id(1) == 0:
        column = tl.arange(0, BLOCK)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        x = tl.zeros(column.shape, tl.float32)
        for i in tl.static_range(STREAMS):
            read = tl.sum(tl.load(partials + i, live, 0.0)) * norm * tl.load(factors) + tl.load(base + i)
            stream_values = tl.load(streams + (row * STREAMS + i) * HIDDEN + column, column < HIDDEN, 0.0)
            x += (tl.sigmoid(read) + eps) * stream_values.to(tl.float32)
        gains = tl.load(gain + column, column < HIDDEN, 0.0)
        write_norm(x.to(tl.bfloat16).to(tl.float32), gains, norm_eps, row, out, values, scales, HIDDEN)
    else:
        mixing += row * (1 + STREAMS) * STREAMS
        write = tl.sum(tl.load(partials[:, None] + STREAMS + stream[None, :], live[:, None], 0.0), 0)
        tl.store(
            mixing + stream, 2 * tl.sigmoid(write * norm * tl.load(factors + 1) + tl.load(base + STREAMS + stream))
        )
        pair = stream[:, None] * STREAMS + stream[None, :]
        between = tl.sum(tl.load(partials[:, None, None] + 2 * STREAMS + pair[None], live[:, None, None], 0.0), 0)
        between = between * norm * tl.load(factors + 2) + tl.load(base + 2 * STREAMS + pair)
        between = tl.exp(between - tl.max(between, 1, keep_dims=True))
        between = between / tl.sum(between, 1, keep_dims=True) + eps
        between /= tl.sum(between, 0, keep_dims=True) + eps
        for _ in range(iterations - 1):
            between /= tl.sum(between, 1, keep_dims=True) + eps
            between /= tl.sum(between, 0, keep_dims=True) + eps
        tl.store(mixing + STREAMS + pair, between)


def _remix(update: Tensor, streams: Tensor, mixing: Tensor, weight: Tensor | None, out: Tensor) -> Tensor:
    """Write the new streams to `out`. With a weight, return the next logits' partial sums [rows, splits, SUMS]."""
    rows, hidden = update.shape
    tiles = cdiv(rows, BLOCK_ROWS)
    blocks = cdiv(hidden, BLOCK)
    steps = cdiv(blocks, min(cdiv(8 * multiprocessors(update.device), tiles), blocks))
    splits = cdiv(blocks, steps)
    partials = mixing.new_empty(0 if weight is None else rows, splits, SUMS.value)
    launch(
        _remix_kernel, (tiles, splits), update, streams, mixing, weight, out, partials, rows, steps, HIDDEN=hidden,
        BLOCK_ROWS=BLOCK_ROWS, BLOCK=BLOCK,
    )  # fmt: skip
    return partials


def remix(update: Tensor, streams: Tensor, mixing: Tensor) -> Tensor:
    out = torch.empty_like(streams)
    _remix(update, streams, mixing, None, out)
    return out


def hyper_connect(
    update: Tensor,
    streams: Tensor,
    mixing: Tensor,
    weights: HyperWeights,
    rule: HyperRule,
    quantized: bool,
    *,
    backend: Backend,
) -> list[Tensor]:
    rows, hidden = update.shape
    new_streams = torch.empty_like(streams)
    next_mixing = torch.empty_like(mixing)
    normed = torch.empty_like(update)
    values, scales = operand_like(update) if quantized else (None, None)
    outputs = next_mixing, normed, values, scales
    if backend is Backend.HOPPER and norm.fits(update, None, weights.gain):
        hopper.hyper_connect(update, streams, mixing, weights, rule, new_streams, *outputs)
    else:
        partials = _remix(update, streams, mixing, weights.weight, new_streams)
        block = power_of_two(cdiv(hidden, layout.GROUP))
        launch(
            _gather_kernel, (rows, 2), new_streams, partials, partials.shape[1], weights.base, weights.scales,
            weights.gain, *rule, *outputs, HIDDEN=hidden, BLOCK=block, SPAN=power_of_two(cdiv(hidden, BLOCK)),
            num_warps=min(max(block // 4, 1), 16),
        )  # fmt: skip
    return [tensor for tensor in (new_streams, *outputs) if tensor is not None]
