"""Kimi delta attention: a causal convolution, then a gated delta rule over a state for each request and head."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.ops.registry import op

NORM_EPS = 1e-6


def _step(
    inputs: Tensor, history: Tensor, state: Tensor, taps: Tensor, log_rate: Tensor, bias: Tensor, floor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """One row: its output, and the new history and state."""
    heads, dim, _ = state.shape
    mixed, forget, strength = inputs.split([3 * heads * dim, heads * dim, heads])
    window = torch.cat([history, mixed[None]])
    query, key, value = F.silu((window.float() * taps.T).sum(0)).view(3, heads, dim)
    query, key = (x / (x.square().sum(1, keepdim=True) + NORM_EPS).sqrt() for x in (query, key))
    decay = floor * torch.sigmoid(log_rate.exp()[:, None] * (forget.float() + bias).view(heads, dim))
    state = state * decay.exp()[..., None]
    delta = (value - (state * key[..., None]).sum(1)) * strength.float().sigmoid()[:, None]
    state = state + key[..., None] * delta[:, None]
    return (state * query[..., None]).sum(1) * dim**-0.5, window[1:], state


def _outputs_like(inputs: Tensor, histories: Tensor, states: Tensor, *_: object) -> Tensor:
    return inputs.new_empty(inputs.shape[0], *states.shape[1:3], dtype=torch.float32)


@op("kda", tuned=None, fake=_outputs_like, mutates=("histories", "states"))
def kda(
    inputs: Tensor, histories: Tensor, states: Tensor, taps: Tensor, log_rate: Tensor, bias: Tensor, floor: float,
    row_starts: Tensor, requests: Tensor, slots: Tensor, commit: bool,
) -> Tensor:  # fmt: skip
    """Each row's reading of the state: float32 [rows, heads, dim]. Only `commit` leaves the new state behind.

    A row of `inputs` holds its queries, keys and values before the convolution, its forget logits, all [heads, dim],
    and then a write logit for each head. `histories` [entries, width - 1, 3 * heads * dim] has each request's last
    inputs to the convolution, whose `taps` are [3 * heads * dim, width]. `states` is float32
    [entries, heads, dim, dim], keys by values. A key channel decays by
    exp(floor * sigmoid(exp(log_rate) * (logit + bias))).

    `row_starts` to `slots` are a `Batch`'s, with each request's rows in a chain. Rows with a negative slot touch
    nothing and give zeros. A row's arithmetic does not depend on how many there are, so replaying the accepted rows
    gives the state of plain decoding, bit for bit.
    """
    out, live, entries = _outputs_like(inputs, histories, states).zero_(), (slots >= 0).tolist(), requests.tolist()
    for first, end in pairwise(row_starts.tolist()):
        if rows := [row for row in range(first, end) if live[row]]:
            history, state = histories[entry := entries[first]], states[entry]
            for row in rows:
                out[row], history, state = _step(inputs[row], history, state, taps, log_rate, bias, floor)
            if commit:
                histories[entry], states[entry] = history, state
    return out


@op("norm", tuned=None, fake=lambda x, gate, *_: gate.new_empty(gate.shape))
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Each head of x [rows, heads, dim] under an RMS norm, times the sigmoid of gate [rows, heads * dim]."""
    return (F.rms_norm(x, weight.shape, weight, eps).flatten(1) * gate.float().sigmoid()).to(gate.dtype)
