"""The captured mixed round and the warm-up, on the tuned kernels."""

import random
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.graphs.streams import count_streams, trace
from tests.checkpoints import random_prompts
from tests.speculation.test_mixed_round import arrivals
from tests.stepping import step

pytestmark = pytest.mark.gpu

SMALL = "scheduler.max_requests=5", "cache.tokens=4096"
MIXED = "graphs.prompt_tokens=256"
every_drafter = pytest.mark.parametrize("spec", ["spec=none", "spec=mtp", "spec=tree", "spec=dspark"])


def bits(outputs):
    return [(output.token_ids, output.logprobs) for output in outputs]


@every_drafter
def test_with_deterministic_the_bits_are_those_of_two_passes(spec):
    [text] = random_prompts(200)
    with Engine.from_overrides([*SMALL, "deterministic=true", "spec=none"]) as engine:
        expected = bits(arrivals(engine, text))
    with Engine.from_overrides([*SMALL, "deterministic=true", spec, MIXED]) as engine:
        for cache in engine._core.runner.kv_cache.paged():
            cache.view(torch.uint8).fill_(255)
        assert bits(arrivals(engine, text)) == expected


@every_drafter
def test_a_mixed_round_is_one_launch(spec):
    with Engine.from_overrides([*SMALL, spec, MIXED, "scheduler.chunk_tokens=8"]) as engine:
        engine.submit([5], SamplingParams(max_tokens=60, ignore_eos=True))
        engine.submit(list(range(60)), SamplingParams(max_tokens=1))  # no new page falls due in its next chunks
        step(engine)
        step(engine)
        events = trace(lambda: [step(engine) for _ in range(3)])
        assert Counter(event["name"] for event in events if "Launch" in event["name"]) == {"cudaGraphLaunch": 3}
        assert count_streams(partial(step, engine)) == engine.stats()["streams"]["mixed round"] == 2


def serve_random_requests(overrides):
    chance = random.Random(0)
    with Engine.from_overrides([*overrides, "warm_up=true"]) as engine:
        generations = []
        for seed in range(200):
            params = SamplingParams(
                max_tokens=chance.randint(1, 8),
                temperature=chance.choice([0, 1]),
                top_p=chance.choice([1, 0.95]),
                presence_penalty=chance.choice([0, 0, 0, 1]),
                prompt_logprobs=chance.random() < 0.1,
                seed=seed,
            )
            generations.append(engine.submit(chance.choices(range(2000), k=int(12_000 ** chance.random())), params))
            for _ in range(chance.randrange(4)):
                step(engine)
        assert all(generation.result().token_ids for generation in generations)
        assert engine.stats()["late_compilations"] == 0


@pytest.mark.whole_gpu
@pytest.mark.parametrize("model", ["glm-5.2", "glm-5.3-flash"])
def test_nothing_compiles_after_the_warm_up(model):
    """In a new process, where no other test has loaded a kernel."""
    rank = "model.weights=random", "model.layers=4", "parallel.tp=8", "parallel.alone=true", "cache.tokens=262144"
    overrides = f"model={model}", *rank, "graphs.prompt_tokens=1024"
    subprocess.run([sys.executable, "-m", "tests.gpu.test_prefill", *overrides], check=True)


if __name__ == "__main__":
    serve_random_requests(sys.argv[1:])
