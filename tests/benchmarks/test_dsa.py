"""The DSA stages and their chain, beside the peers. profiles/README.md gives the method."""

from functools import partial

import pytest
import torch

from dsa_runtime import ops
from dsa_runtime.kernels.arguments import Unions
from dsa_runtime.kernels.unions import choose_group_rows
from dsa_runtime.memory.sizing import context_buckets
from dsa_runtime.ops.exact_topk import exact_topk
from dsa_runtime.ops.unions import attend_unions, unite
from tests.benchmarks.checks import check_chain, checked_attend, checked_prologue, checked_select
from tests.benchmarks.peers import Peers
from tests.benchmarks.report import Cell, number
from tests.benchmarks.timing import ceilings, median_seconds
from tests.benchmarks.workload import GLM, Ours, Workload, chain
from tests.releases import using
from tests.tensors import I32, latent_cache

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device", "in_release")]

K = 1024
COLD_BYTES = 200e6  # four times an H100's L2
# By heads. Our schedule changes at 67 and at 100 rows of 64 heads.
MANY_HEADS_ROWS = {
    64: (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40, 48, 56, 64, 67, 80, 92, 96, 100, 112, 120, 128),
    128: (1, 4, 16, 32, 48, 64, 96, 128),
}
HEADLINE = [(1, 1, 32 * K), (1, 6, 32 * K), (16, 6, 32 * K)]


@pytest.fixture
def in_release(request):
    with using(request.node.callspec.params.get("arm")):
        yield


def sides(arm, work):
    """The arm in each form that is worth timing."""
    if arm == "ours":
        return [Ours(work, shortcut=work.batch.max_seq_len <= GLM.indexer.top_k)]
    return [Peers(work, group) for group in ((1, 2) if work.batch.max_query_len == 6 else (1,))]


def label(requests, window, context):
    return f"{requests}\N{MULTIPLICATION SIGN}{window} at {f'{context // K}K' if context < K * K else '1M'}"


def counted(count, noun):
    return f"{count:,} {noun}{'s' * (count > 1)}"


def repeat(step, arguments):
    for argument in arguments:
        step(argument)


def prologue_floor(rows):
    query_weights, key_weights = GLM.indexer.heads * 128 * GLM.mla.query_rank, (128 + GLM.indexer.heads) * GLM.hidden
    row_bytes = 2 * GLM.hidden + GLM.mla.query_rank + (GLM.indexer.heads + 1) * 132
    moved = query_weights + 2 * key_weights + rows * row_bytes
    return ceilings().microseconds(moved, fp8=2 * rows * query_weights, bf16=2 * rows * key_weights)


def select_floor(requests, window, context):
    scored = context > GLM.indexer.top_k
    pairs = scored * requests * window * (context - window // 2)
    moved = scored * requests * context * 132 + requests * window * 4 * GLM.indexer.top_k
    return ceilings().microseconds(moved, fp8=2 * pairs * GLM.indexer.heads * 128)


def attend_floor(cache, selection, heads):
    moved = len(selection.unique()) * cache[0, 0].nbytes + len(selection) * heads * 2 * (576 + 512)
    return ceilings().microseconds(moved, bf16=2 * selection.numel() * heads * (576 + 512))


@pytest.mark.parametrize(
    ("shape", "fp8"), [*((shape, fp8) for fp8 in (True, False) for shape in HEADLINE), ((1, 6, 33 * K), True)], ids=str
)
def test_chain(timed, shape, fp8, arm):
    # Just past 32K the engine replays its graph for 128K, which the peers are spared.
    bucket = min(size for size in context_buckets(GLM, GLM.max_positions) if size >= shape[2])
    work = Workload(*shape, bucket=bucket if arm == "ours" else None)
    caches, forms = work.latent_caches(GLM.layers, fp8), sides(arm, work)
    for side in forms:
        checked_attend(side, caches[0], selection := checked_select(side, *checked_prologue(side)))
    floor = work.indexers * (prologue_floor(work.rows) + select_floor(*shape))
    floor += GLM.layers * attend_floor(caches[0], selection, 8)
    cell = Cell(
        "DSA chain", label(*shape) + ", BF16 cache" * (not fp8), 1.5 if fp8 and shape in HEADLINE else None, floor
    )
    if arm == "ours":
        check_chain(forms[0], caches)
    timed(cell, arm, [partial(chain, side, caches) for side in forms])


@pytest.mark.parametrize("shape", HEADLINE, ids=str)
def test_chain_with_the_split_prologue(timed, shape):
    work = Workload(*shape)
    side, caches = Ours(work, fused=False), work.latent_caches(GLM.layers)
    checked_attend(side, caches[0], checked_select(side, *side.prologue(0)))
    timed(Cell("DSA chain", label(*shape)), "split", [partial(chain, side, caches)])


@pytest.mark.parametrize("tokens", [1, 6, 32, 96, 4096])
def test_prologue(timed, tokens, arm):
    work = Workload(1, tokens, 4096)
    side, layers = sides(arm, work)[0], range(work.indexers)
    checked_prologue(side)
    cell = Cell("Prologue", counted(tokens, "token"), 1.6 if tokens <= 32 else 1.0, prologue_floor(tokens))
    timed(cell, arm, [partial(repeat, side.prologue, layers)], len(layers))


def time_select(timed, shape, arm, make_sides):
    requests, window, context = shape
    layers = 2 if window > 64 else min(max(round(COLD_BYTES / (requests * context * 132)), 4), 192)
    work = Workload(*shape, layers)
    (queries, gates), forms = Ours(work).prologue(0), make_sides(work)
    for side in forms:
        checked_select(side, queries, gates)
    target = 1.3 if shape in HEADLINE else 2.0 if context <= GLM.indexer.top_k else 0.9 if window > 64 else 1.0
    cell = Cell("Select", label(*shape) + ", prefill" * (window > 64), target, select_floor(*shape))
    steps = [partial(side.select, queries=queries, gates=gates) for side in forms]
    timed(cell, arm, [partial(repeat, step, range(layers)) for step in steps], layers)


@pytest.mark.parametrize(
    "shape",
    [
        *((1, 1, context) for context in (K, 8 * K, 32 * K, 128 * K, K * K)),
        *((1, 6, context) for context in (32 * K, 128 * K)),
        *((16, 1, 32 * K), (16, 6, 32 * K), (64, 1, 32 * K), (16, 6, K), (128, 1, 8 * K)),
        *((1, 4096, context) for context in (32 * K, 128 * K)),
    ],
    ids=str,
)
def test_select(timed, shape, arm):
    time_select(timed, shape, arm, partial(sides, arm))


@pytest.mark.parametrize("shape", [(1, 1, K), (16, 6, K)], ids=str)
def test_select_without_the_shortcut(timed, shape):
    time_select(timed, shape, "scoring", lambda work: [Ours(work)])


@pytest.mark.parametrize("rows", [1, 6, 16, 32, 48, 64, 80, 96, 128])
def test_attend(timed, rows, arm):
    [side], cache = sides(arm, Workload(rows, 1, 64, indexers=0)), latent_cache(2**15)
    selections = torch.randint(2**21, (96, rows, GLM.indexer.top_k), dtype=I32)
    checked_attend(side, cache, selections[0])
    cell = Cell("Attend, 8 heads", counted(rows, "row"), 1.6, attend_floor(cache, selections[0], 8))
    timed(cell, arm, [partial(repeat, partial(side.attend, cache), selections)], len(selections))


def prefill_selection():
    return torch.rand(4096, 32 * K).topk(GLM.indexer.top_k).indices.sort().values.int()


def test_attend_prefill(timed, arm):
    work = Workload(1, 4096, 32 * K, indexers=0)
    [side], [cache] = sides(arm, work), work.latent_caches(1, fp8=False)
    selection = prefill_selection()
    checked_attend(side, cache, selection)
    cell = Cell("Attend, 8 heads", "4,096 rows, prefill, BF16 cache", 1.0, attend_floor(cache, selection, 8))
    timed(cell, arm, [partial(repeat, partial(side.attend, cache), [selection] * 2)], 2)


def beside_flash_mla(heads, caches, selections):
    """Microseconds a layer with each type of cache. The target is for our FP8 cache, over FlashMLA's faster type."""
    work = Workload(len(selections[0]), 1, 64, indexers=0, heads=heads)
    times = {}
    for name, side in ("Ours", Ours(work)), ("FlashMLA", Peers(work)):
        for kind, cache in caches.items():
            checked_attend(side, cache, selections[0])
            layers = partial(repeat, partial(side.attend, cache), selections)
            times[f"{name}, {kind}"] = median_seconds(layers, replays=5) / len(selections) * 1e6
    ratio = min(times["FlashMLA, FP8"], times["FlashMLA, BF16"]) / times["Ours, FP8"]
    row = {name: number(microseconds) for name, microseconds in times.items()}
    return row | {"Ratio": number(ratio, 2) + (", missed" if ratio < 1.1 else "")}


@pytest.mark.parametrize("heads", MANY_HEADS_ROWS)
def test_attend_with_many_heads(tabulate, heads):
    title = f"Attend with {heads} heads, microseconds"
    caches = {"FP8": latent_cache(2**15), "BF16": latent_cache(2**15, fp8=False)}
    for rows in MANY_HEADS_ROWS[heads]:
        layers = max(round(COLD_BYTES / (rows * GLM.indexer.top_k * caches["FP8"][0, 0].nbytes)), 8)
        selections = torch.randint(2**21, (layers, rows, GLM.indexer.top_k), dtype=I32)
        tabulate(title, {"Rows": rows} | beside_flash_mla(heads, caches, selections))
    tabulate(title, {"Rows": "4,096, prefill"} | beside_flash_mla(heads, caches, [prefill_selection()] * 2))


@pytest.mark.parametrize(
    "shape", [(1, 4096, 4 * K), (1, 4096, 8 * K), (1, 4096, 32 * K), (1, 512, 512), (64, 4, 3 * K)]
)
def test_attend_to_unions(timed, shape):
    """The rows' selections are unrelated."""
    work = Workload(*shape, indexers=1)
    side, [cache] = Ours(work, shortcut=shape[2] <= GLM.indexer.top_k), work.latent_caches(1)
    selection = side.select(0, *side.prologue(0))
    group_rows = choose_group_rows(8, max_query_len=shape[1])
    unions = Unions(*unite.pick(side.backend)(selection, 8, group_rows), group_rows)
    step = partial(attend_unions.pick(side.backend), *side.queries, cache, selection, unions)
    cell = Cell("Attend to unions, 8 heads", f"{shape[0]}\N{MULTIPLICATION SIGN}{shape[1]} at {shape[2]:,}")
    timed(cell, "ours", [partial(repeat, step, [GLM.mla.softmax_scale] * 4)], 4)


@pytest.mark.parametrize("shape", HEADLINE, ids=str)
def test_chain_with_64_heads(timed, shape, arm):
    work = Workload(*shape, heads=64)
    caches, forms = work.latent_caches(GLM.layers), sides(arm, work)
    for side in forms:
        checked_attend(side, caches[0], checked_select(side, *checked_prologue(side)))
    timed(Cell("DSA chain, 64 heads", label(*shape)), arm, [partial(chain, side, caches) for side in forms])


SCORES = {
    "normal": lambda shape: torch.randn(shape),
    "within 0.1%": lambda shape: 1 + 1e-3 * torch.rand(shape),
    "all equal": lambda shape: torch.ones(shape),
    "all zero": lambda shape: torch.zeros(shape),
    "half NaN": lambda shape: torch.randn(shape).where(torch.rand(shape) < 0.5, torch.nan),
    "all NaN": lambda shape: torch.full(shape, torch.nan),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("shape", [(1, 1, 128 * K), (16, 6, 32 * K)], ids=str)
def test_topk(timed, shape, kind, arm):
    """The scores are in L2, as they are after scoring."""
    work = Workload(*shape, indexers=0)
    scores, lengths = SCORES[kind]((work.rows, shape[2])), work.batch.prefix_lens
    if arm == "ours":
        step = partial(ops.topk, lengths=lengths, k=GLM.indexer.top_k)
        assert torch.equal(step(scores), exact_topk.reference(scores, lengths, GLM.indexer.top_k))
    elif "NaN" in kind:
        pytest.skip("the peers promise nothing for NaN")
    else:
        step = Peers(work).topk
    timed(Cell("Top-k alone", f"{label(*shape)}, {kind}"), arm, [partial(repeat, step, [scores] * 20)], 20)
