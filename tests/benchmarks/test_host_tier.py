"""The host tier under one full-depth GLM-5.2 rank of eight. It needs an H200's memory, and 10 GB of the host's."""

import time
from statistics import median

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.cache.radix import keys_of
from tests.benchmarks.test_rank import LABEL, RANK
from tests.cache.families import empty_the_device
from tests.checkpoints import random_prompts
from tests.stepping import prefill, step

pytestmark = pytest.mark.gpu

PROMPT = 32768
STEPS = 200
SIZES = "cache.tokens=73728", "cache.host_tokens=163840", "scheduler.max_requests=2", "spec=none"
FIRST_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def engine():
    with Engine.from_overrides([*RANK, *SIZES]) as engine:
        yield engine


def seconds_of(work):
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def host_to_device_bandwidth():
    """Of one long copy from torch's own pinned memory."""
    source = torch.empty(2**30, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")
    return source.nbytes / min(seconds_of(lambda: target.copy_(source)) for _ in range(5))


def against(target, is_met):
    return target if is_met else f"{target} (missed)"


def test_time_to_first_token(engine, tabulate):
    """The bandwidth counts all that a hit on the host takes longer than one on the device, scheduling included."""
    [prompt] = random_prompts(PROMPT + 1)
    runs = {"cold": [], "host": [], "device": []}
    for _ in range(4):
        engine.flush_cache()
        for kind, seconds in runs.items():
            if kind == "host":
                empty_the_device(engine._core)
            seconds.append(seconds_of(lambda: engine.generate([prompt], FIRST_TOKEN)))
    assert engine.stats()["prefix_cache"]["host"]["loaded_pages"] == 4 * PROMPT // 64

    cold, host, device = (median(seconds[1:]) for seconds in runs.values())  # the first runs compile
    bandwidth = PROMPT // 64 * engine._core.host_layout.record_bytes("full") / (host - device)
    ceiling = host_to_device_bandwidth()
    row = {"Cold, ms": f"{cold * 1e3:.0f}", "On the host, ms": f"{host * 1e3:.1f}"}
    row |= {"On the device, ms": f"{device * 1e3:.1f}", "Cold / host": f"{cold / host:.1f}"}
    row |= {"Target": against("15", cold >= 15 * host), "GB/s": f"{bandwidth / 1e9:.1f} of {ceiling / 1e9:.1f}"}
    row |= {"Target share": against("70%", bandwidth >= 0.7 * ceiling)}
    tabulate(f"Time to first token with 32K cached: {LABEL}", row)


def test_decoding_while_pages_move_out(engine, tabulate):
    """The worst case: a 32K prefix is stored again as soon as its last store has ended, so the bus is never idle."""
    stored, decoded = random_prompts(PROMPT, PROMPT - 1)
    decoded[0] = stored[0] + 1
    engine.flush_cache()
    engine.generate([stored], FIRST_TOKEN)
    cache = engine._core.scheduler.cache
    keys = keys_of(stored, looks_ahead=False)

    def run(is_storing):
        for _ in range(STEPS):
            if is_storing and not cache.is_copying:
                pages = cache.host.components["full"]
                pages.allocator.release(cache.tree.take(pages, pages.allocator.capacity))
                cache.host.store(None, keys, cache.tree.match(None, keys).units, with_end=True)
            step(engine)

    def timed(is_storing):
        while cache.is_copying:
            step(engine)
        return seconds_of(lambda: run(is_storing)) / STEPS

    with engine.submit(decoded, SamplingParams(max_tokens=10 * STEPS, ignore_eos=True)) as generation:
        prefill(engine, [generation])
        run(is_storing=False)
        pages_before = cache.host.counts["stored_pages"]
        pairs = [(timed(is_storing=False), timed(is_storing=True)) for _ in range(3)]
        assert not generation._collector.finish_reason
    alone, beside = map(median, zip(*pairs, strict=True))
    moved = (cache.host.counts["stored_pages"] - pages_before) * engine._core.host_layout.record_bytes("full")
    row = {"Step, ms": f"{alone * 1e3:.2f}", "Beside stores, ms": f"{beside * 1e3:.2f}"}
    row |= {"Stored, GB/s": f"{moved / (3 * STEPS * beside) / 1e9:.1f}", "Slower by": f"{beside / alone - 1:.1%}"}
    row |= {"Target": against("5%", beside <= 1.05 * alone)}
    tabulate(f"One request at 32K while pages move out: {LABEL}", row)
