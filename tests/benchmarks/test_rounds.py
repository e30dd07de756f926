"""Whole rounds, through the engine and on the host's clock. profiles/README.md gives the method."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.graphs.streams import trace
from tests.checkpoints import random_prompts
from tests.demo import before_a_loop, held_out_prompts, tokens_per_round
from tests.stepping import step

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("spec", ["none", "mtp", "tree"])
def test_embedded_model(benchmark, tabulate, spec, temperature, requests):
    overrides = [f"spec={spec}", f"scheduler.max_requests={requests}", "scheduler.chunk_tokens=16384"]
    with Engine.from_overrides([*overrides, "cache.prefix=false"]) as engine:
        prompts, generations = held_out_prompts(engine, 16, 1024), []
        params = [SamplingParams(max_tokens=128, temperature=temperature, seed=seed) for seed in range(16)]
        lengths = [len(before_a_loop(output.token_ids)) for output in engine.generate(prompts, params)]
        jobs = cycle([(p, replace(own, max_tokens=n)) for p, own, n in zip(prompts, params, lengths, strict=True)])

        def prefill():
            generations.extend(engine.submit(*job) for job in islice(jobs, requests))
            step(engine)
            torch.cuda.synchronize()

        def decode():
            for generation in generations[-requests:]:
                generation.result()

        benchmark.pedantic(decode, setup=prefill, rounds=3 * 16 // requests)
        outputs = [generation.result() for generation in generations]
    if benchmark.stats:
        tokens, rounds = sum(len(out.token_ids) - 1 for out in outputs), sum(out.rounds for out in outputs)
        row = {"Drafter": spec, "Temperature": temperature, "Requests at once": requests}
        row |= {"Tokens a round": f"{tokens / rounds:.2f}", "Tokens/s": f"{tokens / benchmark.stats['total']:,.0f}"}
        tabulate("The embedded model, decoding", row)


@pytest.mark.parametrize("spec", ["mtp", "tree"])
def test_acceptance(tabulate, spec):
    with Engine.from_overrides([f"spec={spec}", "scheduler.max_requests=16"]) as engine:
        row = {"Drafter": engine.stats()["path"]["spec"], "Tokens a round": f"{tokens_per_round(engine, 256, 512):.2f}"}
    tabulate("The embedded model's greedy yield on 256 held-out prompts", row)


def idle_share(events):
    """Of the time from the first round's first kernel to the last round's, the share in which no kernel ran.

    A kernel that was launched early counts from then on, but its predecessor is running meanwhile.
    """
    kernels = sorted((event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"])
    busy, reached = 0.0, kernels[0]["ts"]
    for kernel in kernels:
        end = kernel["ts"] + kernel["dur"]
        busy, reached = busy + max(end - max(kernel["ts"], reached), 0), max(reached, end)
    return 1 - busy / (reached - kernels[0]["ts"])


@pytest.mark.parametrize("spec", ["spec=none", *(f"spec.steps={steps}" for steps in (1, 2, 3, 5, 7)), "spec=tree"])
def test_true_widths(benchmark, tabulate, spec):
    model = ["model=glm-5.2", "model.weights=random", "model.layers=7", "cache.dtype=fp8", "cache.tokens=32768"]
    params = SamplingParams(max_tokens=1000, ignore_eos=True)
    with Engine.from_overrides([*model, "scheduler.max_requests=1", spec]) as engine:
        engine.submit(*random_prompts(16384), params)
        while not engine.stats()["decode_steps"]:
            step(engine)
        benchmark.pedantic(partial(step, engine), iterations=10, rounds=7, warmup_rounds=1)
        events = trace(lambda: [step(engine) for _ in range(20)])
        calls, stats = Counter(event["name"] for event in events), engine.stats()
    launches = calls["cudaGraphLaunch"] - calls["_transfer_kernel"]  # a new page is mapped between rounds
    assert stats["running"] == 1, "the request ended while its rounds were timed"
    assert launches == 20
    assert idle_share(events) < 0.05
    if benchmark.stats:
        row = {"Drafter": stats["path"]["spec"], "Round, ms": f"{benchmark.stats['median'] * 1e3:.2f}"}
        row |= {"Graph launches a round": f"{launches / 20:g}", "Streams": stats["streams"]["round"]}
        tabulate("GLM-5.2's widths: 7 layers, random weights", row | {"GPU idle": f"{idle_share(events):.1%}"})
