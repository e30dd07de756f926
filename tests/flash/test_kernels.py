"""The engine on the tuned kernels."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.graphs.streams import trace
from dsa_runtime.kernels import kda
from tests.checkpoints import random_prompts
from tests.flash.test_model import SCORED
from tests.gpu.test_streams import FORKING
from tests.marks import slow
from tests.models.test_against_transformers import distances
from tests.stepping import step
from tests.tensors import on_gpu

TUNED = "model.dtype=bfloat16", "kernels=tuned", "scheduler.max_requests=4"
PARAMS = SamplingParams(max_tokens=30, temperature=1, seed=0, logprobs=True, prompt_logprobs=True)


@pytest.mark.parametrize(
    ("overrides", "lengths", "params"),
    [
        slow("spec=none", [5], replace(SCORED, max_tokens=2)),
        on_gpu("spec=none scheduler.chunk_tokens=50", [1, 58, 131], PARAMS),
        on_gpu("spec=mtp cache.dtype=fp8", [3, 701, 60], PARAMS),
        on_gpu("spec=mtp indexer.fused=false indexer.hadamard=true compile=true", [90, 2], PARAMS),
    ],
    ids=["interpreted", "chunks", "drafts", "compiled"],
)
def test_against_transformers(wide_flash, overrides, lengths, params):
    prompts = random_prompts(*lengths)
    with wide_flash.engine(*TUNED, *overrides.split()) as engine:
        pools = engine._core.runner.kv_cache
        for tensor in (*pools.latent.values(), *pools.index.values(), *(state.live for state in pools.states())):
            tensor.view(torch.uint8).fill_(255)
        for prompt, output in zip(prompts, engine.generate(prompts, params), strict=True):
            errors = distances(wide_flash, prompt, output)
            assert errors[: len(prompt)].mean() < 0.04 and errors[len(prompt) - 1 :].mean() < 0.04


@pytest.mark.parametrize(("lengths", "tokens"), [slow([1, 5], 2), on_gpu([3, 58, 700, 131, 600], 30)])
def test_mixed_rounds_against_transformers(wide_flash, monkeypatch, lengths, tokens):
    """Each prompt joins while the earlier ones decode. The longest take the chunked recurrence, inside the graph."""
    captured, chunked_readings = [], kda.chunked_readings

    def watched(*arguments):
        captured.append(torch.cuda.is_current_stream_capturing())
        return chunked_readings(*arguments)

    monkeypatch.setattr(kda, "chunked_readings", watched)
    prompts, params = random_prompts(*lengths), replace(PARAMS, max_tokens=tokens, prompt_logprobs=False)
    settings = "spec=mtp", "spec.steps=1", "scheduler.max_requests=5", f"scheduler.chunk_tokens={max(lengths)}"
    with wide_flash.engine(*TUNED, *settings) as engine:
        for state in engine._core.runner.kv_cache.states():
            state.live.view(torch.uint8).fill_(255)
        generations = []
        for prompt in prompts:
            generations.append(engine.submit(prompt, params))
            step(engine)
        outputs = [generation.result() for generation in generations]
    assert any(captured) == (max(lengths) > kda.MAX_SERIAL)
    for prompt, output in zip(prompts, outputs, strict=True):
        rows = range(len(prompt) - 1, len(prompt) - 1 + len(output.token_ids))
        expected = wide_flash.logprobs(prompt + output.token_ids)[rows, output.token_ids]
        assert (torch.tensor(output.logprobs) - expected).abs().mean() < 0.04


@pytest.mark.gpu
def test_a_follow_up_turn_resumes_from_the_replayed_state(wide_flash):
    [prompt] = random_prompts(100)
    with wide_flash.engine(*TUNED, "spec=mtp") as engine:
        [first] = engine.generate([prompt], replace(PARAMS, temperature=1000))  # the noise decides, so drafts are right
        turn = prompt + first.token_ids + [5, 6]
        [second] = engine.generate([turn], replace(PARAMS, prompt_logprobs=False, max_tokens=4))
    assert first.rounds < 15 and second.cached_tokens >= 128
    assert distances(wide_flash, prompt, first)[99:].mean() < 0.04
    expected = wide_flash.logprobs(turn + second.token_ids)[range(len(turn) - 1, len(turn) + 3), second.token_ids]
    assert (torch.tensor(second.logprobs) - expected).abs().mean() < 0.04


@pytest.mark.gpu
def test_the_shortcut_is_bit_identical_in_a_graph(wide_flash):
    outputs = []
    for shortcut in ("true", "false"):
        with wide_flash.engine(*TUNED, f"indexer.shortcut={shortcut}") as engine:
            outputs.append(engine.generate(random_prompts(50), PARAMS))
    assert outputs[0] == outputs[1]


@pytest.mark.gpu
def test_doctor_finds_no_fault(wide_flash, run_json):
    checks = run_json("doctor", f"model.path={wide_flash.folder}", *TUNED, "cache.tokens=2048")[1]["checks"]
    assert [check for check in checks if check["status"] == "fail"] == []
    assert {"kernels", "stream bound"} < {check["name"] for check in checks if check["status"] == "pass"}


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("spec", ["spec=none", "spec=mtp"])
def test_at_true_widths_a_round_is_one_launch_and_nothing_waits(spec):
    model = "model=glm-5.3-flash", "model.weights=random", "model.layers=4", "cache.tokens=8192"
    with Engine.from_overrides([*model, "scheduler.max_requests=2", spec]) as engine:
        assert engine.stats()["streams"] == dict.fromkeys(FORKING, 2) | {"transfer": 1}
        params, prompts = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=True), random_prompts(2561, 1)
        expected, launch = engine.generate(prompts, params), engine._core.runner.launch

        def guarded(plan):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return launch(plan)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        engine._core.runner.launch = guarded
        engine.flush_cache()
        generations = [engine.submit(prompt, params) for prompt in prompts]
        for _ in range(4):
            step(engine)
        events = trace(lambda: [step(engine) for _ in range(3)])
        assert Counter(event["name"] for event in events if "Launch" in event["name"]) == {"cudaGraphLaunch": 3}
        assert [generation.result() for generation in generations] == expected


def test_none_of_flas_kernels_has_a_choice_left_to_time():
    """Timing would end the capture in which start-up first calls them."""
    script = """
import sys
from dsa_runtime.kernels.chunked import chunk_kda
chunk_kda()
forward = sys.modules["fla.ops.kda.chunk_fwd"]
modules = {value.__module__ for name, value in vars(forward).items() if name.startswith("chunk_") and callable(value)}
for module in modules - {"fla.ops.common.gate", "fla.ops.cp.chunk_delta_h"} | {"fla.ops.utils.cumsum"}:
    for name, kernel in vars(sys.modules[module]).items():
        while hasattr(kernel, "fn") and not hasattr(kernel, "configs"):
            kernel = kernel.fn
        if hasattr(kernel, "configs"):
            print(name, len(kernel.configs))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    choices = dict(line.split() for line in printed.splitlines())
    assert "chunk_local_cumsum_vector_kernel" in choices and set(choices.values()) == {"1"}, choices
