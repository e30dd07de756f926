"""The captured mixed round and start-up's compilation, on the tuned kernels."""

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
from tests.speculation.test_mixed_round import arrivals, one_at_a_time
from tests.stepping import step

pytestmark = pytest.mark.gpu

SMALL = "scheduler.max_requests=5", "cache.tokens=4096"
every_drafter = pytest.mark.parametrize("spec", ["spec=none", "spec=mtp", "spec=tree", "spec=dspark"])


def bits(outputs):
    return [(output.token_ids, output.logprobs) for output in outputs]


@every_drafter
def test_with_deterministic_the_bits_are_those_of_each_request_alone(spec):
    [text] = random_prompts(200)
    with Engine.from_overrides([*SMALL, "deterministic=true", "spec=none"]) as engine:
        expected = bits(one_at_a_time(engine, text))
    with Engine.from_overrides([*SMALL, "deterministic=true", spec]) as engine:
        for cache in engine._core.runner.kv_cache.paged():
            cache.view(torch.uint8).fill_(255)
        assert bits(arrivals(engine, text)) == expected


@every_drafter
@pytest.mark.parametrize("more", [{}, {"presence_penalty": 1}], ids=["plain", "processed"])
def test_a_mixed_round_is_one_launch(spec, more):
    with Engine.from_overrides([*SMALL, spec, "scheduler.chunk_tokens=8"]) as engine:
        engine.submit(list(range(130)), SamplingParams(max_tokens=100, ignore_eos=True, **more))
        for _ in range(18):  # past the shortcut, which needs no second stream
            step(engine)
        engine.submit(list(range(1, 61)), SamplingParams(max_tokens=1))  # no new page falls due in its next chunks
        step(engine)
        events = trace(lambda: [step(engine) for _ in range(2)])
        launches = Counter(event["name"] for event in events if "Launch" in event["name"])
        assert launches["cudaGraphLaunch"] == 2
        assert launches.total() == 2 + 2 * bool(more)  # a processed step also tells its graph that no mask will come
        assert count_streams(partial(step, engine)) == engine.stats()["streams"]["prefill"] == 2


def random_requests(count, longest, most_new_tokens):
    chance = random.Random(0)
    for seed in range(count):
        params = SamplingParams(
            max_tokens=chance.randint(1, most_new_tokens),
            temperature=chance.choice([0, 1]),
            top_p=chance.choice([1, 0.95]),
            top_k=chance.choice([0, 0, 40]),
            top_logprobs=chance.choice([0, 0, 0, 5]),
            presence_penalty=chance.choice([0, 0, 0, 1]),
            prompt_logprobs=chance.random() < 0.1,
            seed=seed,
        )
        yield chance.choices(range(2000), k=int(longest ** chance.random())), params


def serve_random_requests(overrides):
    with Engine.from_overrides(overrides) as engine:
        generations = []
        for number, (prompt, params) in enumerate(random_requests(200, longest=12_000, most_new_tokens=8)):
            generations.append(engine.submit(prompt, params))
            for _ in range(number % 4):
                step(engine)
        assert all(generation.result().token_ids for generation in generations)
        assert engine.stats()["late_compilations"] == 0


@pytest.mark.parametrize("model", ["glm-5.2", "glm-5.3-flash"])
def test_nothing_compiles_after_start_up(model):
    """In a new process, where no other test has loaded a kernel."""
    rank = "model.weights=random", "model.layers=4", "parallel.tp=8", "parallel.alone=true", "cache.tokens=262144"
    subprocess.run([sys.executable, "-m", "tests.gpu.test_prefill", f"model={model}", *rank], check=True)


if __name__ == "__main__":
    serve_random_requests(sys.argv[1:])
