"""DSpark beside the other drafters, through the engine and on the host's clock. profiles/README.md gives the method."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from tests.checkpoints import random_prompts
from tests.demo import before_a_loop, held_out_prompts
from tests.stepping import driven, prefill

pytestmark = pytest.mark.gpu

BATCHES = 1, 8, 32, 64
TURNS = 7
SPEEDS_TITLE = "The embedded model, tokens a second in decoding"
DRAFTERS = {
    "none": "spec=none",
    "mtp": "spec=mtp",
    "DSpark, full windows": "spec=dspark spec.windows=full",
    "DSpark, by confidence": "spec=dspark",
}
RANK = "model=glm-5.2 model.weights=random model.layers=7 parallel.tp=8 parallel.alone=true cache.dtype=fp8"


def with_limits(overrides):
    return [*overrides.split(), f"scheduler.max_requests={BATCHES[-1]}", "cache.prefix=false"]


def seconds_of(work):
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def decode(engine, jobs, batch):
    """Tokens a second and a round, without the prefills."""
    seconds, outputs = 0, []
    for first in range(0, len(jobs), batch):
        running = [engine.submit(*job) for job in jobs[first : first + batch]]
        prefill(engine, running)
        seconds += seconds_of(partial(outputs.extend, (generation.result() for generation in running)))
    tokens = sum(len(output.token_ids) - 1 for output in outputs)
    return tokens / seconds, tokens / sum(output.rounds for output in outputs)


def jobs_for(engine):
    """Held-out prompts with their settings, which end each text before its first loop."""
    prompts = held_out_prompts(engine, BATCHES[-1], 512)
    params = [SamplingParams(max_tokens=96, temperature=0.8 * (n % 2), seed=n) for n in range(len(prompts))]
    lengths = [len(before_a_loop(output.token_ids)) for output in engine.generate(prompts, params)]
    return [(p, replace(own, max_tokens=n)) for p, own, n in zip(prompts, params, lengths, strict=True)]


@pytest.fixture
def engines():
    overrides = {name: with_limits(f"{drafter} cache.tokens=65536") for name, drafter in DRAFTERS.items()}
    with ExitStack() as stack:
        yield {name: stack.enter_context(Engine.from_overrides(overrides[name])) for name in DRAFTERS}


def test_the_embedded_model(engines, report):
    """The drafters take turns, since the host's speed drifts and is the limit here."""
    jobs = jobs_for(engines["none"])
    speeds = {name: {} for name in engines}  # by drafter, then by batch
    yields = {name: {} for name in engines}
    for batch in BATCHES:
        some_jobs = jobs[: 16 * batch]
        turns = [{name: decode(engine, some_jobs, batch) for name, engine in engines.items()} for _ in range(TURNS)]
        for name in engines:
            speeds[name][batch] = median(turn[name][0] for turn in turns)
            yields[name][batch] = median(turn[name][1] for turn in turns)

    def row(name, figures, form):
        return {"Drafter": name} | {f"{batch} at once": format(figures[batch], form) for batch in BATCHES}

    for name, engine in engines.items():
        assert engine.stats()["launches_per_round"] == 1 and engine.stats()["streams"]["round"] <= 2
        report(SPEEDS_TITLE, row(name, speeds[name], ",.0f"))
        report("The embedded model, tokens a round", row(name, yields[name], ".2f"))
    kept = {batch: speeds["DSpark, by confidence"][batch] / speeds["DSpark, full windows"][batch] for batch in BATCHES}
    report(SPEEDS_TITLE, row("By confidence over full windows (the target is 0.97)", kept, ".3f"))


@pytest.mark.parametrize("name", ["none", "mtp", "DSpark, by confidence"])
def test_true_widths(tabulate, name):
    with driven(with_limits(f"{RANK} {DRAFTERS[name]} cache.tokens={BATCHES[-1] * 8192}")) as engine:
        prompts, widths = (
            random_prompts(*[4096] * BATCHES[-1], vocab=100_000),
            engine.core.config.speculative.widths or (0,),
        )
        requests = engine.add_cold(prompts, SamplingParams(max_tokens=4000, ignore_eos=True))
        engine.prefill(requests)
        times = {width: {} for width in widths}
        for batch in reversed(BATCHES):
            engine.abort(requests[batch:])
            for width in widths:
                if width:
                    engine.width = width
                times[width][batch] = (
                    median(seconds_of(lambda: [engine.step() for _ in range(10)]) for _ in range(3)) * 100
                )
            assert not any(request.finish_reason for request in requests[:batch]), "some ended while they were timed"
        assert engine.core.stats()["launches_per_round"] == 1 and engine.core.stats()["streams"]["round"] <= 2
    for width, own in times.items():
        row = {"Drafter": "DSpark" if width else name, "Rows a request": width or engine.core.config.speculative.rows}
        row |= {f"{batch} at once": f"{own[batch]:.2f}" for batch in BATCHES}
        tabulate("A round at 4K, ms: GLM-5.2's widths, 7 layers of rank 0 of 8 alone, random weights", row)
