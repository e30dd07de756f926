"""Time to first token with and without a hit, through the engine and on the host's clock."""

import time
from collections import Counter
from statistics import median

import pytest

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.graphs.streams import trace
from tests.checkpoints import random_prompts

pytestmark = pytest.mark.gpu

PROMPT, NEW = 32768, 64


def test_time_to_first_token(tabulate):
    model = ["model=glm-5.2", "model.weights=random", "model.layers=7", "cache.dtype=fp8", "cache.tokens=65536"]
    [prompt], first = random_prompts(PROMPT), SamplingParams(max_tokens=1)
    with Engine.from_overrides([*model, "scheduler.max_requests=1"]) as engine:

        def run(ending):
            tokens, started = [*prompt[:-NEW], *[ending] * NEW], time.perf_counter()
            [output] = engine.generate([tokens], first)
            return time.perf_counter() - started, output.cached_tokens

        cold, warm = [], []
        for _ in range(4):
            engine.flush_cache()
            cold.append(run(1000))
            warm.append(run(1001))
        events = trace(lambda: run(1002))
    # The MTP layer's last row depends on the first new token, which also leaves a page to copy.
    assert {cached for _, cached in cold} == {0} and {cached for _, cached in warm} == {PROMPT - NEW - 1}
    calls = Counter(event["name"] for event in events)
    assert (calls["cudaGraphLaunch"], calls["_transfer_kernel"]) == (1, 1)
    [transfer] = (event["dur"] for event in events if event["name"] == "_transfer_kernel")
    slow, fast = (median(seconds for seconds, _ in runs[1:]) for runs in (cold, warm))  # the first runs compile
    row = {"Cold, ms": f"{slow * 1e3:.0f}", "Warm, ms": f"{fast * 1e3:.1f}", "Cold / warm": f"{slow / fast:.1f}"}
    row |= {"Transfer launches": calls["_transfer_kernel"], "Transfer, \N{MICRO SIGN}s": f"{transfer:.1f}"}
    tabulate("Time to first token: 32K tokens, cached but for the last 64", row)
