"""The prefix tree's host time, which should not grow with the tree. Keys are arrays already."""

import time
from statistics import median

import numpy as np
import pytest

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import Full
from dsa_runtime.cache.radix import RadixTree, keys_of

PROMPT, CHUNK = 32768, 4096


@pytest.mark.parametrize("millions", [1, 10])
def test_match_insert_and_evict(benchmark, tabulate, millions):
    """A full tree of 32K prompts that share their first chunk and were published chunk by chunk."""
    full, chance = Full(PageAllocator(millions * 10**6 // 64)), np.random.default_rng(0)
    tree, prompts, seconds = RadixTree([full]), [], {"Insert": [], "Evict": [], "Keys": []}

    def timed(kind, work, *arguments):
        started, result = time.perf_counter(), work(*arguments)
        seconds[kind].append(time.perf_counter() - started)
        return result

    while tree.evictions[full] < 30 * PROMPT // 64:
        prompts.append(keys := np.concatenate([np.arange(CHUNK), chance.integers(150_000, size=PROMPT - CHUNK)]))
        pages = tree.match(None, keys).units[full]
        full.allocator.hold(pages.values())
        pages |= dict(enumerate(timed("Evict", tree.take, full, PROMPT // 64 - len(pages)), start=len(pages)))
        for end in range(CHUNK, PROMPT + 1, CHUNK):
            timed("Insert", tree.insert, None, keys[:end], {full: pages})
        full.allocator.release(pages.values())
    for prompt in prompts[-9:]:
        timed("Keys", keys_of, prompt.tolist(), True)
    assert benchmark(tree.match, None, prompts[-5]).length == PROMPT
    if benchmark.stats:
        figures = {"Match 32K": benchmark.stats["median"], "Insert 4K": median(seconds["Insert"][-200:])}
        figures["Evict 28K"] = median(seconds["Evict"][-25:])
        figures["Tokens to keys, 32K"] = median(seconds["Keys"])
        row = {"Tokens in the tree": f"{millions}M"} | {name: f"{value * 1e6:.0f}" for name, value in figures.items()}
        tabulate("The prefix tree, microseconds", row)


def test_match_a_popular_prompt(benchmark, tabulate):
    """A thousand requests have parted from it at random points, and those of the last few are still cached."""
    full, chance = Full(PageAllocator(600)), np.random.default_rng(0)
    tree, prompt = RadixTree([full]), chance.integers(150_000, size=PROMPT)
    for point in chance.integers(PROMPT, size=1000):
        for keys in (np.concatenate([prompt[:point], chance.integers(150_000, size=50)]), prompt):
            hit = tree.match(None, keys)
            pages = list(hit.units[full].values())[: hit.length // 64]
            full.allocator.hold(pages)
            pages += tree.take(full, -(-len(keys) // 64) - len(pages))
            tree.insert(None, keys, {full: dict(enumerate(pages))})
            full.allocator.release(pages)
    assert benchmark(tree.match, None, prompt).length == PROMPT
    if benchmark.stats:
        row = {
            "Nodes on its path": len(tree._walk(None, prompt)),
            "Match 32K": f"{benchmark.stats['median'] * 1e6:.0f}",
        }
        tabulate("A prompt from which 1,000 requests have branched, microseconds", row)
