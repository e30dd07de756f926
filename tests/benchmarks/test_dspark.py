"""DSpark beside the other drafters, through the engine and on the host's clock. profiles/README.md gives the method."""

import time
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


@pytest.mark.parametrize("name", DRAFTERS)
def test_the_embedded_model(tabulate, name):
    speeds, yields = {"Drafter": name}, {"Drafter": name}
    with Engine.from_overrides(with_limits(DRAFTERS[name])) as engine:
        prompts = held_out_prompts(engine, BATCHES[-1], 512)
        params = [SamplingParams(max_tokens=96, temperature=0.8 * (n % 2), seed=n) for n in range(len(prompts))]
        lengths = [len(before_a_loop(output.token_ids)) for output in engine.generate(prompts, params)]
        jobs = [(p, replace(own, max_tokens=n)) for p, own, n in zip(prompts, params, lengths, strict=True)]
        for batch in BATCHES:
            speed, each = map(median, zip(*(decode(engine, jobs, batch) for _ in range(5)), strict=True))
            speeds[f"{batch} at once"], yields[f"{batch} at once"] = f"{speed:,.0f}", f"{each:.2f}"
        assert engine.stats()["launches_per_round"] == 1 and engine.stats()["streams"]["round"] <= 2
    tabulate("The embedded model, tokens a second in decoding", speeds)
    tabulate("The embedded model, tokens a round", yields)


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
