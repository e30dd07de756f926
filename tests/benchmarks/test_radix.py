"""The prefix tree's host time, which should not grow with the tree. Keys are arrays already."""

import time
from statistics import median

import numpy as np
import pytest

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import Full
from dsa_runtime.cache.radix import RadixTree

PROMPT, CHUNK = 32768, 4096


@pytest.mark.parametrize("millions", [1, 10])
def test_match_insert_and_evict(benchmark, tabulate, millions):
    """A full tree of 32K prompts that share their first chunk and were published chunk by chunk."""
    full, chance = Full(PageAllocator(millions * 10**6 // 64)), np.random.default_rng(0)
    tree, prompts, seconds = RadixTree([full]), [], {"Insert": [], "Evict": []}

    def timed(kind, work, *arguments):
        started, result = time.perf_counter(), work(*arguments)
        seconds[kind].append(time.perf_counter() - started)
        return result

    while tree.evictions[full] < 30 * PROMPT // 64:
        prompts.append(keys := np.concatenate([np.arange(CHUNK), chance.integers(150_000, size=PROMPT - CHUNK)]))
        pages = tree.match(None, keys).units[full]
        full.pool.hold(pages.values())
        pages |= dict(enumerate(timed("Evict", tree.take, full, PROMPT // 64 - len(pages)), start=len(pages)))
        for end in range(CHUNK, PROMPT + 1, CHUNK):
            timed("Insert", tree.insert, None, keys[:end], {full: pages})
        full.pool.release(pages.values())
    assert benchmark(tree.match, None, prompts[-5]).length == PROMPT
    if benchmark.stats:
        figures = {"Match 32K": benchmark.stats["median"], "Insert 4K": median(seconds["Insert"][-200:])}
        figures["Evict 28K"] = median(seconds["Evict"][-25:])
        row = {"Tokens in the tree": f"{millions}M"} | {name: f"{value * 1e6:.0f}" for name, value in figures.items()}
        tabulate("The prefix tree, microseconds", row)
