"""The host tier on a GPU: pinned memory, the copy stream, and its order against the steps."""

from dataclasses import replace

import pytest
import torch

from dsa_runtime import Engine
from dsa_runtime.graphs.streams import trace
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.files import DEMO
from tests.cache.families import PARAMS, SOURCE, empty_the_device, held_units
from tests.ranks import start_workers_on_one_gpu

pytestmark = pytest.mark.gpu

HOST = "cache.tokens=1024", "cache.host_tokens=16384", "scheduler.max_requests=4"
FLASH = "model=glm-5.3-flash model.weights=random model.layers=4 spec=none"


@pytest.fixture(scope="module")
def prompt():
    return Tokenizer(DEMO).encode(SOURCE)[:600]


def check_bit_for_bit(engine, prompt):
    """A hit on the device and one on the host run the same kernels on the same bytes."""
    _, from_device = (engine.generate([prompt], PARAMS)[0] for _ in range(2))
    engine.generate([(prompt[::-1] * 2)[:1000]], replace(PARAMS, max_tokens=1))  # over the other ranks' pages
    empty_the_device(engine._core)
    assert engine.generate([prompt], PARAMS) == [from_device]
    assert engine.stats()["prefix_cache"]["host"]["loads"] == 1
    assert held_units(engine._core) == 0


@pytest.mark.parametrize(
    "overrides", ["spec=none", "spec=mtp cache.dtype=fp8", "spec=tree", "spec=dspark spec.rows=4", FLASH]
)
def test_a_restored_prefix_is_the_cached_one(prompt, overrides):
    with Engine.from_overrides([*HOST, *overrides.split()]) as engine:
        assert engine._core.runner.host_copier.memory.words.is_pinned()
        check_bit_for_bit(engine, prompt)
        assert engine.stats()["streams"]["round"] <= 2


@pytest.mark.parametrize("layout", ["parallel.tp=2", "parallel.cp=2 parallel.layer_split=true"])
def test_ranks_share_the_pinned_memory(prompt, monkeypatch, layout):
    start_workers_on_one_gpu(monkeypatch)
    with Engine.from_overrides([*HOST, *layout.split(), "parallel.all_reduce=nccl"]) as engine:
        check_bit_for_bit(engine, prompt)


def test_copies_beside_steps_change_no_bit(prompt):
    """The pool is far too small, so pages are stored, evicted, loaded and reused while other requests decode."""
    prompts = [[first, *prompt[:length]] for length in (200, 330, 400) for first in range(1, 7)] * 3
    params = replace(PARAMS, max_tokens=90)
    with Engine.from_overrides(["deterministic=true", "spec=none", "cache.prefix=false"]) as control:
        wanted = control.generate(prompts, params)
    with Engine.from_overrides([*HOST, "deterministic=true", "spec=none"]) as engine:
        found = engine.generate(prompts, params)
        assert engine.stats()["prefix_cache"]["host"]["loads"] > 10
    assert [(o.token_ids, o.logprobs) for o in found] == [(o.token_ids, o.logprobs) for o in wanted]


def test_records_travel_on_a_stream_that_no_graph_uses(prompt):
    with Engine.from_overrides(HOST) as engine:
        record_bytes = engine._core.host_layout.record_bytes("full")
        events = trace(lambda: engine.generate([prompt], PARAMS))
    launches = {event["args"]["correlation"] for event in events if "GraphLaunch" in event["name"]}
    kernels = [event["args"] for event in events if event.get("cat") == "kernel"]
    copies = [event for event in events if event.get("cat") == "gpu_memcpy" and event["args"]["bytes"] == record_bytes]
    assert len(copies) >= 10 and all("Pinned" in event["name"] for event in copies)
    [stream] = {event["args"]["stream"] for event in copies}
    assert stream not in {kernel["stream"] for kernel in kernels if kernel["correlation"] in launches}


def test_closing_unpins_the_memory():
    with Engine.from_overrides(HOST) as engine:
        words = engine._core.runner.host_copier.memory.words
    torch.cuda.synchronize()
    assert not words.is_pinned()
