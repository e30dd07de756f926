"""The embedded model on the tuned path."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.graphs.streams import count_streams, trace
from tests.demo import held_out_loss, pick_keys_at_random
from tests.stepping import step
from tests.tensors import poisoned

pytestmark = pytest.mark.gpu

PROMPTS = ["def mean(values):", "import os\n" * 60, "class Stack:\n    def push(self, item):\n" * 20]
PARAMS = [
    SamplingParams(max_tokens=150, ignore_eos=True, top_logprobs=3, temperature=t, seed=1, top_p=0.9) for t in (0, 1, 1)
]


every_drafter = pytest.mark.parametrize("spec", ["spec=none", "spec=mtp", "spec=tree", "spec=dspark spec.rows=4"])


def demo(*overrides):
    return Engine.from_overrides(["scheduler.max_requests=4", "cache.prefix=false", *" ".join(overrides).split()])


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_held_out_loss(cache, monkeypatch, record_property):
    with demo(f"cache.dtype={cache}") as engine:
        assert (engine.stats()["path"]["kernels"], engine.stats()["path"]["graphs"]) == ("tuned", "captured")
        tuned = held_out_loss(engine, windows=16, length=4096)
    with demo("model.dtype=float32") as engine:
        exact = held_out_loss(engine, windows=16, length=4096)
        pick_keys_at_random(monkeypatch)
        random = held_out_loss(engine, windows=16, length=4096)
    record_property("losses", {"tuned": tuned, "float32": exact, "random keys": random})
    print(f"held-out loss, {cache} cache: tuned {tuned:.4f}, float32 {exact:.4f}, random keys {random:.4f}")
    assert abs(tuned - exact) < 0.005
    assert tuned < 0.8 * random


@pytest.mark.parametrize(
    "overrides",
    ["spec=none", "spec=mtp", "spec=tree", "spec=tree compile=true", "spec=tree cache.dtype=fp8 indexer.fused=false"],
)
def test_replayed_steps_agree_with_float32(overrides):
    check_against_float32(overrides)


def test_so_does_dspark_with_a_calibrated_budget():
    check_against_float32("spec=dspark")


def test_so_do_the_kernels_for_other_gpus(triton_alone):
    triton_alone()
    assert "Triton alone" in check_against_float32("spec=tree cache.dtype=fp8")


def check_against_float32(overrides):
    with demo(*overrides.split()) as engine:
        prompts = [engine._core.inputs.tokenizer.encode(prompt) for prompt in PROMPTS]
        outputs = engine.generate(prompts, PARAMS)
        kernels = engine.stats()["path"]["kernels"]
        assert engine.stats()["launches_per_round"] == 1
        assert overrides == "spec=none" or engine.stats()["tokens_per_round"] > 2
    with demo("model.dtype=float32") as engine:
        for prompt, output in zip(prompts, outputs, strict=True):
            [exact] = engine.generate([prompt + output.token_ids], SamplingParams(max_tokens=1, prompt_logprobs=True))
            errors = torch.tensor(exact.prompt_logprobs[len(prompt) - 1 :]) - torch.tensor(output.logprobs)
            assert errors.abs().mean() < 0.1
    return kernels


@every_drafter
@pytest.mark.parametrize("unpadded", [True, False], ids=["against a bucket of three", "with unions"])
def test_three_requests_in_a_poisoned_bucket_of_four_equal_the_uncaptured_run(spec, unpadded, monkeypatch):
    """A bucket of three moves the prompts' rows into other row groups, whose unions would round differently."""
    if unpadded:
        monkeypatch.setattr("dsa_runtime.kernels.unions.LEAST_ROWS", 2**30)
    with demo(spec, "graphs.enabled=false", f"scheduler.max_requests={3 if unpadded else 4}") as engine:
        expected = engine.generate(PROMPTS, PARAMS)
    with demo(spec) as engine:
        kv_cache = engine._core.runner.kv_cache
        for tensor in (*kv_cache.paged(), kv_cache.scratch):
            tensor.view(torch.uint8).fill_(255)
        assert engine.generate(PROMPTS, PARAMS) == expected


@every_drafter
def test_buffers_survive_between_replays(spec):
    with demo(spec) as engine:
        large, small = engine.generate(PROMPTS, PARAMS), engine.generate(PROMPTS[:1], PARAMS[:1])
        for prompts, params, expected in 2 * [(PROMPTS, PARAMS, large), (PROMPTS[:1], PARAMS[:1], small)]:
            torch.cuda.empty_cache()
            with torch.device("cuda"):
                junk = [poisoned((size,), torch.uint8) for size in (512, 2**14, 2**20, 2**25) for _ in range(16)]
            assert engine.generate(prompts, params) == expected
            assert all((tensor == 255).all() for tensor in junk)


@every_drafter
def test_a_hit_is_one_transfer_launch_and_reads_the_rows_that_were_written(spec):
    """Both engines prefill the same rows in the same chunks, so even their roundings agree."""
    prompt = list(range(1000, 1301))
    with demo(spec, "scheduler.chunk_tokens=300") as cold:
        [expected] = cold.generate([prompt], PARAMS[1])
    with demo(spec, "scheduler.chunk_tokens=300", "cache.prefix=true") as warm:
        warm.generate([prompt], PARAMS[0])
        generation = warm.submit(prompt, PARAMS[1])
        names = Counter(event["name"] for event in trace(partial(step, warm)))
        assert (names["cudaGraphLaunch"], names["_transfer_kernel"]) == (2, 1)  # and the mixed round
        assert generation.result() == replace(expected, cached_tokens=300)


def test_the_shortcut_is_bit_identical_in_a_graph():
    with demo() as short, demo("indexer.shortcut=false") as scored:
        assert short.generate(PROMPTS[:1], PARAMS[0]) == scored.generate(PROMPTS[:1], PARAMS[0])


@every_drafter
@pytest.mark.parametrize("streams", [1, 2])
def test_a_round_is_one_launch(spec, streams):
    with demo(spec, f"graphs.max_streams={streams}") as engine:
        engine.submit(list(range(193)), PARAMS[1])  # no new page falls due in the next rounds
        step(engine), step(engine)
        events = trace(lambda: [step(engine) for _ in range(3)])
        assert Counter(event["name"] for event in events if "Launch" in event["name"]) == {"cudaGraphLaunch": 3}
        assert count_streams(partial(step, engine)) == engine.stats()["streams"]["round"] == streams


def test_callers_on_other_streams_get_the_same_text():
    with demo() as engine:
        expected, generation = engine.generate(PROMPTS[:1], PARAMS[0]), engine.submit(PROMPTS[0], PARAMS[0])
        deltas = iter(generation)
        for _ in expected[0].token_ids:
            with torch.cuda.stream(torch.cuda.Stream()):
                next(deltas)
        assert [generation.result()] == expected


@every_drafter
def test_launching_never_waits_for_the_device(spec):
    with demo(spec, "scheduler.chunk_tokens=100") as engine:
        params = SamplingParams(max_tokens=70, prompt_logprobs=True, ignore_eos=True)
        expected, launch = engine.generate(PROMPTS, params), engine._core.runner.launch

        def guarded(plan):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return launch(plan)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        engine._core.runner.launch = guarded
        assert engine.generate(PROMPTS, params) == expected
