"""Does the engine gain what the chain predicts? Both are timed on the CUDA kernels and on the Triton ones."""

import time
from functools import partial
from statistics import median

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.kernels.hopper import norm, thin
from tests.benchmarks.timing import best_seconds
from tests.benchmarks.workload import GLM, Ours, Workload, chain

pytestmark = pytest.mark.gpu

LAYERS, CONTEXT, BATCHES = 7, 32768, (8, 1)


def step_seconds():
    model = ["model=glm-5.2", "model.weights=random", f"model.layers={LAYERS}", "cache.dtype=fp8", "spec=none"]
    model += ["parallel.tp=8", "parallel.alone=true"]
    limits = [f"cache.tokens={BATCHES[0] * CONTEXT}", f"scheduler.max_requests={BATCHES[0]}"]
    prompts = torch.randint(100_000, (BATCHES[0], CONTEXT - 400), generator=torch.Generator().manual_seed(0))
    with Engine.from_overrides([*model, *limits]) as engine:
        running = [engine.submit(prompt, SamplingParams(max_tokens=400, ignore_eos=True)) for prompt in prompts]
        next(iter(running[-1]))

        def ten_steps():
            started = time.perf_counter()
            for _ in range(10):
                engine._step()
            return (time.perf_counter() - started) / 10

        for requests in BATCHES:
            for generation in running[requests:]:
                generation.abort()
            yield median(ten_steps() for _ in range(9))
            assert engine.stats()["running"] == requests


def chain_seconds(requests):
    """Of the model's first layers, over enough copies of them that L2 is cold."""
    copies, owners = 8, GLM.owns_indexer[:LAYERS]
    with torch.device("cuda"):
        work = Workload(requests, 1, CONTEXT, copies * sum(owners))
        return best_seconds(partial(chain, Ours(work), work.latent_caches(copies * LAYERS), copies * owners)) / copies


def test_the_step_gains_what_the_chain_predicts(tabulate, triton_alone, monkeypatch):
    def microseconds():
        return torch.tensor([list(step_seconds()), [chain_seconds(requests) for requests in BATCHES]]) * 1e6

    cuda, is_hopper = microseconds(), thin.is_hopper
    triton_alone()
    for module in (thin, norm):  # only the DSA stages change
        monkeypatch.setattr(module, "is_hopper", is_hopper)
    triton = microseconds()
    for requests, (step, part), (slow_step, slow_part) in zip(BATCHES, cuda.T, triton.T, strict=True):
        row = {"Step": step, "In Triton": slow_step, "Gain": slow_step - step, "The chain's gain": slow_part - part}
        row = {"Requests": requests} | {name: f"{value:,.0f}" for name, value in row.items()}
        tabulate("A step at 32K, microseconds: 7 layers of rank 0 of 8 alone, random weights, no drafter", row)
