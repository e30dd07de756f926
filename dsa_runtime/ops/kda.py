"""Kimi delta attention: a causal convolution, then a gated delta rule over a state for each request and head."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import kda as kernels
from dsa_runtime.kernels.arguments import ChainRows, KdaInputs, KdaLayers, KdaState, KdaWeights
from dsa_runtime.ops.registry import op, returns_nothing

NORM_EPS = 1e-6


def _step(
    inputs: Tensor, history: Tensor, state: Tensor, taps: Tensor, log_rate: Tensor, bias: Tensor, floor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Take one row: returns its reading of the state, the new history and the new state."""
    heads, dim, _ = state.shape
    mixed, forget, strength = kernels.split_record(inputs[None], heads)
    recent = torch.cat([history, mixed])
    query, key, value = F.silu((recent.float() * taps.T).sum(0)).view(3, heads, dim)
    query, key = (x / (x.square().sum(1, keepdim=True) + NORM_EPS).sqrt() for x in (query, key))
    decay = floor * torch.sigmoid(log_rate.exp()[:, None] * (forget.float() + bias).view(heads, dim))
    state = state * decay.exp()[..., None]
    delta = (value - (state * key[..., None]).sum(1)) * strength.float().sigmoid().T
    state = state + key[..., None] * delta[:, None]
    return (state * query[..., None]).sum(1) * dim**-0.5, recent[1:], state


def _readings(
    inputs: Tensor,
    state: KdaState,
    taps: Tensor,
    log_rate: Tensor,
    bias: Tensor,
    floor: float,
    chains: ChainRows,
    commit: bool,
) -> Tensor:
    """Each row's reading of its request's state, before the gated norm. The state advances only if `commit`."""
    out = state.states.new_zeros(len(chains.slots), *state.states.shape[1:3])
    live = (chains.slots >= 0).tolist()
    entries = chains.requests.tolist()
    for first, end in pairwise(chains.row_starts.tolist()):
        rows = [row for row in range(first, end) if live[row]]
        if not rows:
            continue
        entry = entries[first]
        history = state.histories[entry]
        matrix = state.states[entry]
        for row in rows:
            out[row], history, matrix = _step(inputs[row], history, matrix, taps, log_rate, bias, floor)
        if commit:
            state.histories[entry] = history
            state.states[entry] = matrix
    return out


@op(
    "kda",
    tuned=kernels.kda,
    fake=lambda inputs, gate, *_: gate.new_empty(gate.shape),
    mutates=("records", "histories", "states"),
)
def kda(
    inputs: KdaInputs, gate: Tensor, records: Tensor | None, state: KdaState, weights: KdaWeights, chains: ChainRows
) -> Tensor:
    """Each row's reading of the state, under each head's RMS norm and the sigmoid of `gate`: [rows, heads * dim].

    The inputs and `gate` may be columns of a wider tensor, if they begin at a multiple of four and the write logits
    come last. With `records` the state stays as it is, and each row's inputs go there side by side, for `replay`.

    Rows with a negative slot touch nothing and give zeros. A batch whose `max_query_len` exceeds `MAX_SERIAL` must have
    no records and no empty request, and such rows only as requests of entry 0, whose state they spoil.
    """
    live = chains.slots >= 0
    joined = torch.cat(inputs, dim=1)
    if records is not None:
        records[: len(live)][live] = joined[live]
    commit = records is None
    readings = _readings(joined, state, weights.taps, weights.log_rate, weights.bias, weights.floor, chains, commit)
    normed = F.rms_norm(readings, weights.gain.shape, weights.gain, weights.eps)
    gated = normed.flatten(1) * gate.float().sigmoid()
    return gated.masked_fill(~live[:, None], 0).to(gate.dtype)


@op("kda", tuned=kernels.replay, fake=returns_nothing, mutates=("histories", "states"))
def replay(layers: KdaLayers, directory: Tensor, floor: float, chains: ChainRows) -> None:
    """In every layer, commit the recorded rows that still have a slot. `directory` is the layers' `layer_directory`.

    A row's arithmetic does not depend on how many there are, so this leaves the state of plain decoding, bit for bit.
    """
    for records, histories, states, taps, log_rate, bias in zip(*layers, strict=True):
        _readings(records, KdaState(histories, states), taps, log_rate, bias, floor, chains, commit=True)
