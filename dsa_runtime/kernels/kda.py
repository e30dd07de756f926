"""KDA. On Hopper, short runs of rows take one CUDA kernel. Elsewhere and for long runs, its steps are kernels here."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import ChainRows, KdaInputs, KdaLayers, KdaState, KdaWeights
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.chunked import chunked_readings
from dsa_runtime.kernels.hopper import kda as hopper
from dsa_runtime.kernels.launch import begin, launch, power_of_two
from dsa_runtime.memory.paging import cdiv

DIM = tl.constexpr(128)
TAPS = tl.constexpr(4)
MAX_SERIAL = 512  # rows of a request; up to here the loop, which is more exact, takes under half a millisecond


def split_record(records: Tensor, heads: int) -> KdaInputs:
    """The inputs that lie side by side in recorded rows."""
    width = (records.shape[1] - heads) // 4
    return KdaInputs(*records.split([3 * width, width, heads], dim=1))


def layer_directory(*columns: Sequence[Tensor]) -> list[list[int]]:
    """For each layer, the addresses of its tensors in the order of `replay`."""
    return [[tensor.data_ptr() for tensor in layer] for layer in zip(*columns, strict=True)]


@triton.jit
def _inputs(
    mixed: tl.tensor, stride: tl.tensor, history: tl.tensor, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load one request's inputs to the convolution. The rows before its first come from its history."""
    earlier = tl.load(history + (TAPS - 1 + row) * 3 * WIDTH, live & (row < 0), 0.0)
    return tl.where(row < 0, earlier, tl.load(mixed + row.to(tl.int64) * stride, live & (row >= 0), 0.0))


# One compiled kernel must serve plain decoding and a replay, whose rows have other strides.
@triton.jit(do_not_specialize=["mixed_stride", "forget_stride", "strength_stride"])
def _prepare_kernel(
    mixed: tl.tensor, forget: tl.tensor, strength: tl.tensor, histories: tl.tensor, taps: tl.tensor,
    log_rate: tl.tensor, bias: tl.tensor, floor: tl.tensor, row_starts: tl.tensor, requests: tl.tensor,
    vectors: tl.tensor, log_decay: tl.tensor, write_rates: tl.tensor, mixed_stride: tl.tensor, forget_stride: tl.tensor,
    strength_stride: tl.tensor, part_stride: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The convolution and the gates, for a block of one request's rows."""
    begin(PDL)
    WIDTH: tl.constexpr = HEADS * DIM
    first = tl.load(row_starts + tl.program_id(1)).to(tl.int64)
    head = tl.program_id(2)
    count = tl.load(row_starts + tl.program_id(1) + 1) - first
    if tl.program_id(0) * BLOCK >= count:
        return
    offset = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = head * DIM + tl.arange(0, DIM)[None, :]
    row = first + offset
    live = offset < count
    history = histories + tl.load(requests + first).to(tl.int64) * (TAPS - 1) * 3 * WIDTH
    for part in tl.static_range(3):
        channel = part * WIDTH + column
        x = tl.zeros((BLOCK, DIM), tl.float32)
        for tap in tl.static_range(TAPS):
            sources = mixed + first * mixed_stride + channel, mixed_stride, history + channel
            x += _inputs(*sources, offset + tap - (TAPS - 1), live, WIDTH) * tl.load(taps + channel * TAPS + tap)
        x *= tl.sigmoid(x)
        if part < 2:
            x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)
        tl.store(vectors + part * part_stride.to(tl.int64) + row * WIDTH + column, x, live)
    logits = tl.load(forget + row * forget_stride + column, live, 0.0).to(tl.float32) + tl.load(bias + column)
    tl.store(log_decay + row * WIDTH + column, floor * tl.sigmoid(tl.exp(tl.load(log_rate + head)) * logits), live)
    logit = tl.load(strength + row * strength_stride + head, live, 0.0).to(tl.float32)
    tl.store(write_rates + row * HEADS + head, tl.sigmoid(logit), live)


@triton.jit
def _count_live(slots: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """How many of the rows from `first` to `end` have a slot."""
    live = 0
    for start in range(first, end, 1024):
        row = start + tl.arange(0, 1024)
        live += tl.sum((tl.load(slots + row, row < end, -1) >= 0).to(tl.int32))
    return live


@triton.jit
def _history_kernel(
    mixed: tl.tensor, histories: tl.tensor, row_starts: tl.tensor, requests: tl.tensor, slots: tl.tensor,
    stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Keep a request's last live inputs as its history."""
    begin(PDL)
    first = tl.load(row_starts + tl.program_id(0))
    count = _count_live(slots, first, tl.load(row_starts + tl.program_id(0) + 1))
    if count == 0:
        return
    age = tl.arange(0, TAPS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    history = histories + tl.load(requests + first).to(tl.int64) * (TAPS - 1) * 3 * WIDTH + channel
    live = (age < TAPS - 1) & (channel < 3 * WIDTH)
    last = _inputs(
        mixed + first.to(tl.int64) * stride + channel, stride, history, count + age - (TAPS - 1), live, WIDTH
    )
    tl.debug_barrier()
    tl.store(history + age * 3 * WIDTH, last, live)


@triton.jit(do_not_specialize=["commit"])
def _recur_kernel(
    vectors: tl.tensor, log_decay: tl.tensor, write_rates: tl.tensor, states: tl.tensor, row_starts: tl.tensor,
    requests: tl.tensor, slots: tl.tensor, readings: tl.tensor, part_stride: tl.tensor, commit: tl.tensor,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The delta rule, row after row, for a block of a state's columns."""
    begin(PDL)
    first = tl.load(row_starts + tl.program_id(0))
    head = tl.program_id(1)
    count = _count_live(slots, first, tl.load(row_starts + tl.program_id(0) + 1))
    if count == 0:
        return
    channel = tl.arange(0, DIM)[:, None]
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    states += ((tl.load(requests + first).to(tl.int64) * HEADS + head) * DIM + channel) * DIM + column
    state = tl.load(states)
    for n in range(count):
        vector = (first + n).to(tl.int64) * HEADS + head
        query = vectors + vector * DIM
        key = tl.load(query + part_stride + channel)
        state *= tl.exp(tl.load(log_decay + vector * DIM + channel))
        error = tl.load(query + part_stride + part_stride + column) - tl.sum(state * key, 0, keep_dims=True)
        state += key * (error * tl.load(write_rates + vector))
        reading = tl.sum(state * tl.load(query + channel), 0, keep_dims=True)
        tl.store(readings + vector * DIM + column, reading * DIM**-0.5)
    if commit:
        tl.store(states, state)


@triton.jit
def _gated_norm_kernel(
    readings: tl.tensor, gate: tl.tensor, gain: tl.tensor, slots: tl.tensor, out: tl.tensor, gate_stride: tl.tensor,
    eps: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The RMS norm and the output gate, for some heads of one row."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.arange(0, DIM)[None, :]
    at = head * DIM + column
    live = (head < HEADS) & (tl.load(slots + row) >= 0)
    x = tl.load(readings + row * HEADS * DIM + at, live, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps) * tl.load(gain + column)
    x *= tl.sigmoid(tl.load(gate + row * gate_stride + at, live, 0.0).to(tl.float32))
    tl.store(out + row * HEADS * DIM + at, x, head < HEADS)


def _readings(
    inputs: KdaInputs,
    state: KdaState,
    taps: Tensor,
    log_rate: Tensor,
    bias: Tensor,
    floor: float,
    chains: ChainRows,
    commit: bool,
) -> Tensor:
    """Each row's reading of its request's state, before the gated norm. The state advances only if `commit`."""
    mixed, forget, strength = inputs
    histories, states = state
    row_starts, requests, slots, max_query_len = chains
    rows, heads = strength.shape
    count = len(row_starts) - 1
    chunked = max_query_len > MAX_SERIAL and states.is_cuda
    vectors = mixed.new_empty(3, rows, heads, DIM.value, dtype=mixed.dtype if chunked else torch.float32)
    log_decay = states.new_empty(vectors.shape[1:])
    write_rates = states.new_empty(rows, heads)
    launch(
        _prepare_kernel, (cdiv(max_query_len, 16), count, heads), mixed, forget, strength, histories, taps, log_rate,
        bias, floor, row_starts, requests, vectors, log_decay, write_rates, mixed.stride(0), forget.stride(0),
        strength.stride(0), vectors.stride(0), HEADS=heads, BLOCK=16,
    )  # fmt: skip
    if commit:
        launch(
            _history_kernel, (count, cdiv(mixed.shape[1], 1024)), mixed, histories, row_starts, requests, slots,
            mixed.stride(0), WIDTH=forget.shape[1], BLOCK=1024,
        )  # fmt: skip
    if chunked:
        return chunked_readings(vectors, log_decay, write_rates, states, floor, row_starts, requests)
    readings = torch.empty_like(log_decay)
    launch(
        _recur_kernel, (count, heads, 2), vectors, log_decay, write_rates, states, row_starts, requests, slots,
        readings, vectors.stride(0), int(commit), HEADS=heads, BLOCK=DIM.value // 2,
    )  # fmt: skip
    return readings


def kda(
    inputs: KdaInputs,
    gate: Tensor,
    records: Tensor | None,
    state: KdaState,
    weights: KdaWeights,
    chains: ChainRows,
    *,
    backend: Backend,
) -> Tensor:
    if backend is Backend.HOPPER and chains.max_query_len <= MAX_SERIAL and hopper.fits(state.states):
        return hopper.kda(inputs, gate, records, state, weights, chains)
    rows, heads = inputs.strength.shape
    out = gate.new_empty(gate.shape)
    if records is not None:
        torch.where(chains.slots[:, None] >= 0, torch.cat(inputs, dim=1), records[:rows], out=records[:rows])
    commit = records is None
    readings = _readings(inputs, state, weights.taps, weights.log_rate, weights.bias, weights.floor, chains, commit)
    block = min(power_of_two(heads), 8)
    launch(
        _gated_norm_kernel, (rows, cdiv(heads, block)), readings, gate, weights.gain, chains.slots, out, gate.stride(0),
        weights.eps, HEADS=heads, BLOCK=block,
    )  # fmt: skip
    return out


def replay(layers: KdaLayers, directory: Tensor, floor: float, chains: ChainRows, *, backend: Backend) -> None:
    if backend is Backend.HOPPER and hopper.fits(layers.states[0]):
        hopper.replay(directory, layers.states[0], floor, chains)
        return
    for records, histories, states, taps, log_rate, bias in zip(*layers, strict=True):
        inputs = split_record(records[: len(chains.slots)], heads=states.shape[1])
        _readings(inputs, KdaState(histories, states), taps, log_rate, bias, floor, chains, commit=True)
