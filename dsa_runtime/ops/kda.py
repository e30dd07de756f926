"""Kimi delta attention: a causal convolution, then a gated delta rule over a state for each request and head."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import kda as kernels
from dsa_runtime.ops.registry import op

NORM_EPS = 1e-6


def _step(
    inputs: Tensor, history: Tensor, state: Tensor, taps: Tensor, log_rate: Tensor, bias: Tensor, floor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """One row: its reading of the state, and the new history and state."""
    heads, dim, _ = state.shape
    mixed, forget, strength = kernels.split_record(inputs[None], heads)
    window = torch.cat([history, mixed])
    query, key, value = F.silu((window.float() * taps.T).sum(0)).view(3, heads, dim)
    query, key = (x / (x.square().sum(1, keepdim=True) + NORM_EPS).sqrt() for x in (query, key))
    decay = floor * torch.sigmoid(log_rate.exp()[:, None] * (forget.float() + bias).view(heads, dim))
    state = state * decay.exp()[..., None]
    delta = (value - (state * key[..., None]).sum(1)) * strength.float().sigmoid().T
    state = state + key[..., None] * delta[:, None]
    return (state * query[..., None]).sum(1) * dim**-0.5, window[1:], state


def _readings(
    inputs: Tensor, histories: Tensor, states: Tensor, taps: Tensor, log_rate: Tensor, bias: Tensor, floor: float,
    row_starts: Tensor, requests: Tensor, slots: Tensor, commit: bool,
) -> Tensor:  # fmt: skip
    out, live, entries = states.new_zeros(len(slots), *states.shape[1:3]), (slots >= 0).tolist(), requests.tolist()
    for first, end in pairwise(row_starts.tolist()):
        if rows := [row for row in range(first, end) if live[row]]:
            history, state = histories[entry := entries[first]], states[entry]
            for row in rows:
                out[row], history, state = _step(inputs[row], history, state, taps, log_rate, bias, floor)
            if commit:
                histories[entry], states[entry] = history, state
    return out


@op("kda", tuned=kernels.kda, fake=lambda _, x, *__: x.new_empty(x.shape), mutates=("records", "histories", "states"))
def kda(
    mixed: Tensor, forget: Tensor, strength: Tensor, gate: Tensor, records: Tensor | None, histories: Tensor,
    states: Tensor, taps: Tensor, log_rate: Tensor, bias: Tensor, gain: Tensor, floor: float, eps: float,
    row_starts: Tensor, requests: Tensor, slots: Tensor, window: int,
) -> Tensor:  # fmt: skip
    """Each row's reading of the state, under each head's RMS norm and the sigmoid of `gate`: [rows, heads * dim].

    `mixed` [rows, 3 * heads * dim] has the queries, keys and values before the convolution, whose `taps` are
    [3 * heads * dim, width]. `strength` [rows, heads] has the write logits. A key channel decays by
    exp(floor * sigmoid(exp(log_rate) * (forget + bias))). These and `gate` may be columns of a wider tensor, if they
    begin at a multiple of four and the write logits come last.

    `histories` [entries, width - 1, 3 * heads * dim] has each request's last inputs to the convolution, and `states` is
    float32 [entries, heads, dim, dim], keys by values. With `records` both stay as they are, and each row's `mixed`,
    `forget` and `strength` go there side by side, for `replay`.

    `row_starts` to `window` are a `Batch`'s, with each request's rows in a chain. Rows with a negative slot end their
    chain, touch nothing and give zeros. A window beyond `MAX_SERIAL` must have neither such rows nor records.
    """
    inputs, layer = torch.cat([mixed, forget, strength], dim=1), (histories, states, taps, log_rate, bias)
    if records is not None:
        records[: len(slots)][slots >= 0] = inputs[slots >= 0]
    readings = _readings(inputs, *layer, floor, row_starts, requests, slots, records is None)
    gated = F.rms_norm(readings, gain.shape, gain, eps).flatten(1) * gate.float().sigmoid()
    return gated.masked_fill(slots[:, None] < 0, 0).to(gate.dtype)


@op("kda", tuned=kernels.replay, fake=lambda *_: None, mutates=("histories", "states"))
def replay(
    records: list[Tensor], histories: list[Tensor], states: list[Tensor], taps: list[Tensor], log_rates: list[Tensor],
    biases: list[Tensor], directory: Tensor, floor: float, row_starts: Tensor, requests: Tensor, slots: Tensor,
    window: int,
) -> None:  # fmt: skip
    """In every layer, commit the recorded rows that still have a slot. `directory` is the lists' `layer_directory`.

    A row's arithmetic does not depend on how many there are, so this leaves the state of plain decoding, bit for bit.
    """
    for n, own in enumerate(records):
        _readings(
            own, histories[n], states[n], taps[n], log_rates[n], biases[n], floor, row_starts, requests, slots, True
        )
