from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from dsa_runtime.kernels.arguments import ChainRows, KdaInputs, KdaLayers, KdaState, KdaWeights
from dsa_runtime.kernels.kda import layer_directory
from dsa_runtime.ops.kda import kda, replay
from tests.tensors import BF16, error, ints, on_gpu, poisoned, same_bits, tuned_backend

pytestmark = pytest.mark.usefixtures("on_device")


class Layer:
    def __init__(self, heads, entries, floor=-5.0):
        self.heads, self.width, self.floor = heads, 128 * heads, floor
        self.taps, self.log_rate = torch.randn(3 * self.width, 4) / 2, torch.randn(heads) / 2
        self.bias, self.gain = torch.randn(self.width) - 3, torch.randn(128)
        self.histories = torch.randn(entries, 3, 3 * self.width, dtype=BF16)
        self.states = torch.randn(entries, heads, 128, 128)
        self.histories[0] = self.states[0] = torch.nan

    def inputs(self, rows):
        """Strided, as they leave the projections."""
        mixed, _, strength = torch.randn(rows, 3 * self.width + 256 + self.heads, dtype=BF16).split(
            [3 * self.width, 256, self.heads], dim=1
        )
        forget, gate = torch.randn(rows, 2, self.width, dtype=BF16).unbind(1)
        return mixed, forget, strength, gate

    def run(self, op, inputs, rows, records=None):
        *projections, gate = inputs
        weights = KdaWeights(self.taps, self.log_rate, self.bias, self.gain, self.floor, 1e-5)
        return op(KdaInputs(*projections), gate, records, KdaState(self.histories, self.states), weights, rows)

    def expect(self, inputs, entry):
        """One request's output, history and state, in float64."""
        mixed, forget, strength, gate = (part.double() for part in inputs)
        text = torch.cat([self.histories[entry].double(), mixed])
        convolved = F.silu(F.conv1d(text.T[None], self.taps.double()[:, None], groups=3 * self.width))[0].T
        q, k, v = convolved.unflatten(1, (3, self.heads, 128)).unbind(1)
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        logits = (forget + self.bias).view(-1, self.heads, 128) * self.log_rate.exp()[:, None]
        decay, beta, state, read = (self.floor * logits.sigmoid()).exp(), strength.sigmoid(), self.states[entry], []
        for t in range(len(mixed)):
            state = decay[t, :, :, None] * state
            state = state + (beta[t, :, None] * k[t])[..., None] @ (v[t, :, None] - k[t, :, None] @ state)
            read.append((q[t, :, None] @ state)[:, 0] / 128**0.5)
        out = F.rms_norm(torch.stack(read), [128], self.gain.double(), 1e-5).flatten(1) * gate.sigmoid()
        return out, text[-3:], state


def rows_of(shape):
    """For requests of (live rows, padding rows), in reverse order of their entries. One without any has entry 0."""
    starts = ints([0, *accumulate(map(sum, shape))])
    requests = ints([(len(shape) - n) * (i < own[0]) for n, own in enumerate(shape) for i in range(sum(own))])
    return ChainRows(starts, requests, torch.where(requests > 0, 64, -1).int(), max(map(sum, shape)))


def check(op, heads, shape, bounds=(4e-3, 1e-5), floor=-5.0):
    layer, rows = Layer(heads, len(shape) + 1, floor), rows_of(shape)
    inputs, starts = layer.inputs(len(rows[1])), rows[0].tolist()
    for part in inputs:
        part[rows[2] < 0] = torch.nan
    own = {len(shape) - n: slice(starts[n], starts[n] + live) for n, (live, _) in enumerate(shape) if live}
    expected = {entry: layer.expect([part[span] for part in inputs], entry) for entry, span in list(own.items())[-4:]}
    before = layer.histories.clone(), layer.states.clone()
    out = layer.run(op, inputs, rows)
    assert not out[rows[2] < 0].any() and out.isfinite().all()
    for entry, (readings, history, state) in expected.items():
        assert error(out[own[entry]], readings) < bounds[0]
        assert torch.equal(layer.histories[entry].double(), history)
        assert error(layer.states[entry], state) < bounds[1]
    for entry in set(range(len(shape) + 1)) - set(own):
        assert same_bits(layer.histories[entry], before[0][entry]) and same_bits(layer.states[entry], before[1][entry])


@pytest.mark.parametrize(
    ("heads", "shape"),
    [
        (1, [(1, 0), (0, 2), (2, 1), (18, 0)]),
        on_gpu(8, [(1, 0), (0, 11), (2, 10), (8, 0), (9, 0), (70, 3)]),
        on_gpu(8, [(1, 0), (0, 1), (1, 0)]),
        on_gpu(64, [(1, 0)]),
        on_gpu(64, [(1, 0)] * 40 + [(0, 1)]),
    ],
)
def test_against_float64(path, heads, shape):
    check(path(kda), heads, shape)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "shape", "floor"),
    [(8, [(1, 0), (600, 0), (64, 0), (2, 0)], -5.0), (64, [(2101, 0), (3, 0)], -5.0), (8, [(520, 0)], -9.0)],
)
def test_long_runs_are_chunked(heads, shape, floor):
    """Between the chunked kernels the vectors are BF16."""
    check(kda.pick(tuned_backend()), heads, shape, (1.2e-2, 1e-2), floor)


@pytest.mark.parametrize(
    ("heads", "accepted"), [(1, [0, 2, 4]), on_gpu(8, range(7)), on_gpu(8, range(20)), on_gpu(4, [8, 9, 12])]
)
def test_a_replay_leaves_the_state_of_plain_decoding_bit_for_bit(path, heads, accepted):
    window, count = max(accepted), len(accepted)
    layers = [Layer(heads, count + 1) for _ in range(2)]
    inputs = [layer.inputs(count * window) for layer in layers]
    records = [poisoned((count * window + 3, 513 * heads), BF16) for _ in layers]
    before = [(layer.histories.clone(), layer.states.clone()) for layer in layers]
    verified = [
        layer.run(path(kda), own, rows_of([(window, 0)] * count), record)
        for layer, own, record in zip(layers, inputs, records, strict=True)
    ]
    for layer, (histories, states) in zip(layers, before, strict=True):
        assert same_bits(layer.histories, histories) and same_bits(layer.states, states)

    columns = [records, *map(list, zip(*before, strict=True))]
    columns += [[getattr(layer, name) for layer in layers] for name in ("taps", "log_rate", "bias")]
    rows = rows_of([(live, window - live) for live in accepted])
    path(replay)(KdaLayers(*columns), torch.tensor(layer_directory(*columns)), -5.0, rows)
    for layer, own, outputs, (histories, states) in zip(layers, inputs, verified, before, strict=True):
        for step in range(window):
            rows = rows_of([(1, 0) if step < live else (0, 1) for live in accepted])
            out = layer.run(path(kda), [part[step::window] for part in own], rows)
            assert error(out[-1], outputs[step::window][-1]) < 1e-3
        assert same_bits(layer.histories, histories) and same_bits(layer.states, states)
