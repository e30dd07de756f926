"""The DSA stages and their chain, beside the peers. profiles/README.md gives the method."""

from functools import partial

import pytest
import torch

from dsa_runtime.engine.runner import context_buckets
from tests.benchmarks.peers import Peers
from tests.benchmarks.workload import GLM, Ours, Workload
from tests.tensors import I32, error, latent_cache

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]

K = 1024
COLD_BYTES = 200e6  # four times an H100's L2
both_arms = pytest.mark.parametrize("arm", ["ours", "peers"])


def sides(arm, work):
    """The arm in each form that is worth timing."""
    if arm == "peers":
        return [Peers(work, group) for group in ((1, 2) if work.batch.window == 6 else (1,))]
    return [Ours(work, fused=arm != "split", shortcut=arm == "ours" and work.batch.context <= GLM.index_topk)]


def label(requests, window, context):
    return f"{requests}\N{MULTIPLICATION SIGN}{window} at {f'{context // K}K' if context < K * K else '1M'}"


@pytest.mark.parametrize(("requests", "window", "fp8"), [(1, 1, True), (2, 6, True), (1, 128, False)])
def test_both_sides_do_the_same_work(requests, window, fp8):
    work = Workload(requests, window, 32 * K, indexers=1)
    [cache], ours, peers = work.latent_caches(1, fp8), Ours(work), sides("peers", work)[-1]
    mine, theirs = (side.select(0, *side.prologue(0)) for side in (ours, peers))
    # The peers round keys and gates to BF16 on the way, which moves some scores across the cut.
    assert min(torch.isin(a, b).float().mean() for a, b in zip(mine, theirs, strict=True)) > 0.97
    assert error(ours.attend(cache, mine), peers.attend(cache, mine)[:, :8]) < 1e-2


@pytest.mark.parametrize("arm", ["ours", "split", "peers"])
@pytest.mark.parametrize(
    ("requests", "window", "context"), [(1, 1, 32 * K), (1, 6, 32 * K), (16, 6, 32 * K), (1, 6, 33 * K)]
)
def test_chain(timed, requests, window, context, arm):
    # Just past 32K the engine replays its graph for 128K, which the peers are spared.
    bucket = min(size for size in context_buckets(GLM.index_topk, GLM.max_positions) if size >= context)
    work = Workload(requests, window, context, bucket=None if arm == "peers" else bucket)
    caches = work.latent_caches(GLM.layers)

    def chain(side):
        indexer = 0
        for cache, owns_indexer in zip(caches, GLM.owns_indexer, strict=True):
            if owns_indexer:
                selection = side.select(indexer, *side.prologue(indexer))
                indexer += 1
            side.attend(cache, selection)

    timed(("DSA chain", label(requests, window, context)), arm, [partial(chain, side) for side in sides(arm, work)])


@pytest.mark.parametrize("arm", ["ours", "split", "peers"])
@pytest.mark.parametrize("tokens", [1, 6, 32, 96, 4096])
def test_prologue(timed, tokens, arm):
    work = Workload(1, tokens, 4096)
    side, layers = sides(arm, work)[0], range(work.indexers)
    timed(
        ("Prologue", f"{tokens:,} token{'s' * (tokens > 1)}"), arm, [lambda: repeat(side.prologue, layers)], len(layers)
    )


SELECT_CELLS = [
    *((1, 1, context) for context in (K, 8 * K, 32 * K, 128 * K, K * K)),
    *((1, 6, context) for context in (32 * K, 128 * K)),
    *((16, 1, 32 * K), (16, 6, 32 * K), (64, 1, 32 * K), (16, 6, K), (128, 1, 8 * K)),
    *((1, 4096, context) for context in (32 * K, 128 * K)),
]


@pytest.mark.parametrize(
    ("requests", "window", "context", "arm"),
    [(*cell, arm) for cell in SELECT_CELLS for arm in ("ours", "peers", "scoring")[: 2 + (cell[2] <= GLM.index_topk)]],
)
def test_select(timed, requests, window, context, arm):
    layers = 2 if window > 64 else min(max(round(COLD_BYTES / (requests * context * 132)), 4), 64)
    work = Workload(requests, window, context, layers)
    queries, gates = Ours(work).prologue(0)
    steps = [partial(side.select, queries=queries, gates=gates) for side in sides(arm, work)]
    cell = "Select", label(requests, window, context) + ", prefill" * (window > 64)
    timed(cell, arm, [partial(repeat, step, range(layers)) for step in steps], layers)


@both_arms
@pytest.mark.parametrize(("rows", "heads"), [(1, 8), (6, 8), (32, 8), (96, 8), (128, 8), (6, 64), (96, 64)])
def test_attend(timed, rows, heads, arm):
    [side], cache = sides(arm, Workload(rows, 1, 64, indexers=0, heads=heads)), latent_cache(2**15)
    selections = torch.randint(2**21, (96, rows, GLM.index_topk), dtype=I32)
    cell = f"Attend, {heads} heads", f"{rows} row{'s' * (rows > 1)}"
    timed(cell, arm, [partial(repeat, partial(side.attend, cache), selections)], len(selections))


@both_arms
@pytest.mark.parametrize("heads", [8, 64])
def test_attend_prefill(timed, heads, arm):
    work = Workload(1, 4096, 32 * K, indexers=0, heads=heads)
    [side], [cache] = sides(arm, work), work.latent_caches(1, fp8=False)
    selection = torch.rand(4096, 32 * K).topk(GLM.index_topk).indices.sort().values.int()
    cell = f"Attend, {heads} heads", "4,096 rows, prefill, BF16 cache"
    timed(cell, arm, [partial(repeat, partial(side.attend, cache), [selection] * 2)], 2)


def repeat(step, arguments):
    for argument in arguments:
        step(argument)
