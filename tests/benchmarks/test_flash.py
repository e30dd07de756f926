"""GLM-5.3-Flash's own kernels. profiles/README.md gives the method."""

from functools import partial

import pytest
import torch

from dsa_runtime.cache.allocation import CacheAllocator, CacheSizes, CacheTypes
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.cache.states import allocate_state
from dsa_runtime.config import presets
from dsa_runtime.config.architectures import parse_shapes
from dsa_runtime.kernels import kda as kernels
from dsa_runtime.kernels.arguments import KdaLayers
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.models.parts import Build, Variant
from dsa_runtime.models.pooled import PooledIndexer
from dsa_runtime.ops.kda import kda, replay
from dsa_runtime.weights.loader import Weights
from dsa_runtime.weights.random_tensors import RandomTensors
from tests.benchmarks.timing import ceilings, median_seconds
from tests.benchmarks.workload import Workload
from tests.ops.test_kda import Layer, check, rows_of
from tests.releases import find
from tests.tensors import BF16, FP8, error, tuned_backend

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]

FLASH = parse_shapes(presets.CONFIGS["glm-5.3-flash"])
STATE_BYTES, COLD_BYTES = 128 * 128 * 4, 2**28


def cold_layers(heads, requests):
    return [Layer(heads, 1 + requests) for _ in range(min(max(COLD_BYTES // (heads * requests * STATE_BYTES), 2), 512))]


def microseconds(step, layers):
    return median_seconds(lambda: [step(layer) for layer in layers]) / len(layers) * 1e6


@pytest.mark.parametrize("requests", [1, 64, 256])
@pytest.mark.parametrize("heads", [64, 8])
def test_kda_decode(tabulate, heads, requests):
    recurrent = find("fla-core", "fla.ops.kda.fused_recurrent:fused_recurrent_kda_fwd")
    layers, rows = cold_layers(heads, requests), rows_of([(1, 0)] * requests)
    mixed, forget, strength, _ = inputs = layers[0].inputs(requests)
    first, entries = layers[0], rows[1].long()
    convolved = (torch.cat([first.histories[entries], mixed[:, None]], dim=1) * first.taps.T).sum(1)
    vectors = torch.nn.functional.silu(convolved).to(BF16).flip(0).view(requests, 1, 3, heads, 128).unbind(2)
    theirs = [part.contiguous() for part in (*vectors, forget.flip(0).view_as(vectors[0]), strength.flip(0)[:, None])]

    def peer(layer, states=None, transposed=False):
        options = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        states = layer.states[1:] if states is None else states
        recurrent(*theirs, layer.log_rate, layer.bias, states, lower_bound=-5.0, state_v_first=transposed, **options)

    peer(first, expected := first.states[1:].clone())
    tuned_kda = kda.pick(tuned_backend())
    first.run(tuned_kda, inputs, rows)
    assert error(first.states[1:], expected) < 5e-3
    ours = microseconds(lambda layer: layer.run(tuned_kda, inputs, rows), layers)
    fla = min(microseconds(partial(peer, transposed=form), layers) for form in (False, True))
    floor = ceilings().microseconds(2 * heads * requests * STATE_BYTES)
    row = {"Heads": heads, "Requests": requests, "Ours": f"{ours:.1f}", "fla-core": f"{fla:.1f}"}
    tabulate("KDA decode, microseconds a layer", row | {"Ratio": f"{fla / ours:.2f}", "Floor": f"{floor:.1f}"})


@pytest.mark.parametrize("requests", [1, 64])
def test_kda_verify_and_replay(tabulate, requests):
    layers, rows = [Layer(8, 1 + requests) for _ in FLASH.recurrent_layers], rows_of([(6, 0)] * requests)
    inputs = layers[0].inputs(6 * requests)
    for layer in layers:
        layer.records = torch.zeros(6 * requests, 8 * 513, dtype=BF16)
    names = "records", "histories", "states", "taps", "log_rate", "bias"
    columns = [[getattr(layer, name) for layer in layers] for name in names]
    directory = torch.tensor(kernels.layer_directory(*columns))
    tuned_kda = kda.pick(tuned_backend())
    accepted = rows_of([(4, 2)] * requests)
    commit = partial(replay.pick(tuned_backend()), KdaLayers(*columns), directory, -5.0, accepted)

    def verify():
        return [layer.run(tuned_kda, inputs, rows, layer.records) for layer in layers]

    check_round(layers, inputs, verify, commit)
    row = {"Requests": requests}
    row["Verifying 6 rows"] = f"{median_seconds(verify) * 1e6:,.0f}"
    row["Replaying 4"] = f"{median_seconds(commit) * 1e6:,.0f}"
    tabulate("KDA in a round, microseconds for 34 layers of 8 heads", row)


def check_round(layers, inputs, verify, commit):
    """In every layer, the last request's six readings and its state after four rows, against float64."""
    entry = 1  # the last request's
    window = [part[-6:] for part in inputs]
    for layer, found in zip(layers, verify(), strict=True):
        readings, _, _ = layer.expect(window, entry)
        assert error(found[-6:], readings) < 4e-3

    expected = [layer.expect([part[:4] for part in window], entry) for layer in layers]
    commit()
    for layer, (_, history, state) in zip(layers, expected, strict=True):
        assert torch.equal(layer.histories[entry].double(), history)
        assert error(layer.states[entry], state) < 1e-5


@pytest.mark.parametrize("heads", [64, 8])
def test_kda_prefill(tabulate, monkeypatch, heads, tokens=4096):
    tuned_kda = kda.pick(tuned_backend())
    layer = Layer(heads, 2)
    run = partial(layer.run, tuned_kda, layer.inputs(tokens), rows_of([(tokens, 0)]))
    row = {"Heads": heads}
    for form, max_serial in {"Chunked": kernels.MAX_SERIAL, "Row by row": tokens}.items():
        monkeypatch.setattr(kernels, "MAX_SERIAL", max_serial)
        check(tuned_kda, heads, [(tokens, 0)], bounds=(1.2e-2, 1e-2))  # as for any long run
        row[form] = f"{median_seconds(run) * 1e6:,.0f}"
    tabulate(f"KDA prefill of {tokens:,} tokens, microseconds a layer", row)


@pytest.mark.parametrize("shape", [(1, 1, 768), (16, 1, 768), (16, 4, 768), (16, 4, 2051), (8, 512, 512)], ids=str)
def test_the_shortcut(tabulate, shape):
    """The whole indexer, from hidden states to slots. Rounds are launched for their bucket of 2,051 tokens."""
    work, layers = Workload(*shape, indexers=0, bucket=2051 if shape[1] < 64 else None), FLASH.cached_layers
    x, latent = (torch.randn(work.rows, width, dtype=BF16) for width in (FLASH.hidden, FLASH.mla.query_rank))
    ledger, scratch = Ledger(x.device), torch.empty(2**24)
    allocator = CacheAllocator(ledger, CacheTypes(BF16, BF16, FP8), CacheSizes(work.pages, shape[0]), scratch)
    index = allocator.allocate((layer, FLASH.indexer.caches[0]) for layer in layers).index
    rings = {layer: allocate_state(ledger, (8, 256), torch.float32, shape[0], 0) for layer in layers}
    for tensor in (*index.values(), *(ring.live for ring in rings.values())):
        tensor.zero_()
    pools, times, selections = KvCache({}, index, scratch, open_pools=rings), [], []
    for shortcut in (False, True):
        weights = Weights(RandomTensors(FLASH, x.device), ledger, BF16)
        variant = Variant(
            backend=tuned_backend(), fused=True, shortcut=shortcut, hadamard=False, ue8m0=False, two_streams=True
        )
        indexers = [
            PooledIndexer(Build(FLASH, weights, variant), FLASH.indexer, FLASH.mla.query_rank, layer)
            for layer in layers
        ]
        weights.load()
        selections.append(indexers[0](x, latent, None, work.batch, pools))
        times.append(microseconds(lambda indexer: indexer(x, latent, None, work.batch, pools), indexers))
    assert torch.equal(*selections)
    row = {"Cell": f"{shape[0]}\N{MULTIPLICATION SIGN}{shape[1]} at {shape[2]:,}", "Scoring": f"{times[0]:.1f}"}
    row |= {"Shortcut": f"{times[1]:.1f}", "Ratio": f"{times[0] / times[1]:.2f}"}
    tabulate("The pooled indexer, microseconds a layer", row)
