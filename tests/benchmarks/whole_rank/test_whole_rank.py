"""One full-depth GLM-5.2 rank of eight on the wall clock, beside SGLang's if that is installed.

Our engine needs an H200, and SGLang an H100 or H200.
Weights are random, the cache is FP8, and there are no collectives. One engine at a time has the card. The engine
"plugin" is SGLang with our ops inside it. Its gain on short prompts is judged in test_plugin_in_turns.py.
"""

import random
from functools import partial
from importlib import import_module
from itertools import pairwise

import numpy as np
import pytest

from tests.benchmarks.whole_rank.load import (
    LONG,
    MAX_REQUESTS,
    SAMPLED,
    Arrival,
    prompt,
    seconds_of,
    seconds_to_first_token,
)
from tests.gpu.test_prefill import random_requests

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu, pytest.mark.timeout(0)]

REPEATS = {16: 15, 100: 15, 500: 15, 2048: 3, 8192: 3, LONG: 1}  # by a prompt's length. Short ones vary with the host
MIXED_LOADS = 3
ENGINES = {"ours": "ours", "SGLang": "peer", "plugin": "peer_with_plugin"}


class Running:
    def __init__(self, name, spec, folder, overrides):
        self.name, self.spec = name, spec
        module = import_module(f"tests.benchmarks.whole_rank.{ENGINES[name]}")
        start = partial(module.Rank, overrides=overrides) if overrides else module.Rank
        self.start_up_seconds, self.rank = seconds_of(start, spec, folder)
        self.long_prompt = prompt(LONG)
        self.short_prompts = [prompt(2100) for _ in range(MAX_REQUESTS)]

    def first_token_seconds(self, tokens):
        return seconds_to_first_token(self.rank, tokens)

    def round_seconds(self, prompts, sampling):
        """The difference between a short and a long run on cached prompts, which leaves out all but the rounds."""
        short, few = seconds_of(self.rank.full_rounds, prompts, 8, sampling)
        long, many = seconds_of(self.rank.full_rounds, prompts, 72, sampling)
        return (long - short) / (many - few)


@pytest.fixture(scope="module", params=[f"{name} {spec}" for spec in ("none", "mtp") for name in ENGINES])
def engine(request, tmp_path_factory):
    name, spec = request.param.split()
    if name != "ours":
        request.getfixturevalue("needs_sglang")
    overrides = request.config.getoption("rank").split()
    running = Running(name, spec, tmp_path_factory.mktemp("rank"), overrides)
    yield running
    running.rank.close()


@pytest.fixture
def cell(engine, compared):
    """cell(name, measure, rounds) reports the median of some calls of `measure`, which returns seconds."""
    return lambda name, measure, rounds=3: compared(f"{name}, spec={engine.spec}", engine.name, measure, rounds)


def test_start_up(engine, cell):
    cell("Start-up", lambda: engine.start_up_seconds, rounds=1)


def test_first_uses(engine, tabulate):
    """Right after start-up, each of 200 requests runs alone, and then again with other tokens."""
    if engine.name != "ours":
        pytest.skip("it is about our start-up")
    ratios = []
    for tokens, params in random_requests(200, longest=5000, most_new_tokens=3):
        first, repeat = (seconds_of(engine.rank.run, prompt(len(tokens)), params)[0] for _ in range(2))
        ratios.append(first / repeat)
        if first > 1.2 * repeat:
            print(f"{first * 1e3:.1f} ms and then {repeat * 1e3:.1f} for {len(tokens)} tokens and {params}")
    row = {"Drafter": engine.spec, "Late compilations": engine.rank.late_compilations()}
    row |= {"Median": f"{np.median(ratios):.2f}", "Worst": f"{max(ratios):.2f}", "Target": 1.5}
    tabulate("A first use's time over its repeat's, for 200 requests of random lengths and settings", row)


@pytest.mark.parametrize("length", REPEATS)
def test_a_first_token(engine, cell, length):
    engine.first_token_seconds(engine.long_prompt if length == LONG else prompt(length))  # which may compile
    cell(f"First token of {length:,}", lambda: engine.first_token_seconds(prompt(length)), REPEATS[length])


def test_a_short_turn(engine, cell):
    def turn():
        return engine.first_token_seconds(engine.long_prompt + prompt(300))

    turn(), turn()  # the first may fill the cache, and the second may compile
    cell("First token of 300 after 32K cached", turn, rounds=15)


@pytest.mark.parametrize(
    ("requests", "sampling"), [(1, "greedy"), (1, "sampled"), (4, "sampled"), (16, "sampled"), (64, "sampled")]
)
def test_a_round(engine, cell, requests, sampling):
    prompts = [engine.long_prompt] if requests == 1 else engine.short_prompts[:requests]
    settings = SAMPLED if sampling == "sampled" else {}
    for _ in range(2):
        engine.rank.generate(prompts, 8, settings)
    name = f"Round, {requests} at {len(prompts[0]) // 1024}K, {sampling}"
    cell(name, lambda: engine.round_seconds(prompts, settings))


def test_a_batch(engine, cell):
    def batch():
        return seconds_of(engine.rank.generate, [prompt(4096) for _ in range(32)], 128, SAMPLED)[0]

    cell("32 requests of 4K in and 128 out", batch, rounds=1)


def mixed_load(engine, streams=16, turns=40, stream_tokens=400):
    """Streams decode, while five short turns a second arrive on a cached prefix, and one long prompt.

    Returns seconds by figure.
    """
    cached = [prompt(2100) for _ in range(streams)]
    engine.rank.generate([*cached, engine.long_prompt], 1, {})
    decoding = [Arrival(0, tokens, stream_tokens) for tokens in cached]
    lengths = random.Random(0).choices(range(50, 400), k=turns)
    short = [Arrival(0.5 + turn / 5, engine.long_prompt + prompt(length), 8) for turn, length in enumerate(lengths)]
    long = Arrival(2.1, prompt(LONG), 8)
    *received, of_long = engine.rank.stream([*decoding, *short, long])

    waits = [times[0] - turn.seconds for turn, times in zip(short, received[streams:], strict=True)]
    pauses = [later - earlier for times in received[:streams] for earlier, later in pairwise(times)]
    return {
        "first token of a turn, p50": np.percentile(waits, 50),
        "first token of a turn, p99": np.percentile(waits, 99),
        "between a stream's tokens, p50": np.percentile(pauses, 50),
        "between a stream's tokens, p99": np.percentile(pauses, 99),
        "between a stream's tokens, longest": max(pauses),  # no percentile shows that the streams starved once
        "first token of 32K": of_long[0] - long.seconds,
    }


def test_a_mixed_load(engine, side_by_side):
    mixed_load(engine)  # whose batches of waiting turns may compile
    runs = [mixed_load(engine) for _ in range(MIXED_LOADS)]
    for figure in runs[0]:
        seconds = [run[figure] for run in runs]
        print(f"\n{figure} in each run: {', '.join(f'{each * 1e3:,.1f}' for each in seconds)} ms")
        side_by_side(f"Mixed load: {figure}, spec={engine.spec}", engine.name, np.median(seconds))
