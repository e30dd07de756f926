"""Holds a side's output to the references before it is timed. The peers round more on the way, and get more room."""

import torch

from dsa_runtime.kernels.arguments import Bounds, CacheTarget, Rope, VisibleKeys
from dsa_runtime.memory.layout import index_parts
from dsa_runtime.memory.paging import RESERVED_SLOT
from dsa_runtime.ops.attention import attend
from dsa_runtime.ops.indexer import prologue
from dsa_runtime.ops.selection import score_keys, select
from tests.benchmarks.timing import capture
from tests.benchmarks.workload import GLM, Ours, chain
from tests.tensors import error


def some_rows(count):
    return torch.linspace(0, count - 1, min(count, 8)).long()


def checked_prologue(side):
    work, weights = side.work, side.weights[0]
    cache, batch = work.index_caches[0].clone(), work.batch
    queries, gates = side.prologue(0)
    expected = prologue.reference(
        work.x,
        weights.key_weights,
        Rope(work.rope, batch.positions),
        CacheTarget(batch.slots, cache, RESERVED_SLOT),
        weights.interleaved,
        weights.encoding,
        weights.query_projection(work.latent),
        False,
    )
    bound = 1e-2 if isinstance(side, Ours) else 3e-2
    assert error(queries.float() * gates[..., None], expected[0].float() * expected[1][..., None]) < bound
    assert error(*(work.index_keys(written) for written in (work.index_caches[0], cache))) < bound
    return queries, gates


def checked_select(side, queries, gates):
    batch, rows, found = side.work.batch, some_rows(len(queries)), side.select(0, queries, gates)
    visible = VisibleKeys(batch.page_table, batch.requests[rows], batch.prefix_lens[rows], None)
    cache = side.work.index_caches[0]
    bounds = Bounds(batch.max_seq_len, 1)
    expected = select.reference(
        queries[rows], gates[rows], cache, visible, torch.empty(2**22), bounds, GLM.indexer.top_k
    )
    for row, own, wanted in zip(rows, found[rows], expected, strict=True):
        assert torch.isin(wanted[wanted >= 0], own).float().mean() > (0.995 if isinstance(side, Ours) else 0.97)
        if isinstance(side, Ours):
            _check_order_and_cut(side.work, row, queries[row, None], gates[row, None], own)
    return found


def _check_order_and_cut(work, row, queries, gates, slots):
    """The tensor cores' rounding may move a score across the cut, but only one that is close to it."""
    length, pages = int(work.batch.prefix_lens[row]), work.batch.page_table[work.batch.requests[row]].long()
    count, number = min(length, GLM.indexer.top_k), torch.full((work.pages,), -(2**20))
    number[pages] = torch.arange(len(pages))
    positions = number[slots[:count] // 64] * 64 + slots[:count] % 64
    assert (slots[count:] == -1).all() and (positions.diff() > 0).all() and 0 <= positions[0] <= positions[-1] < length
    keys, scales = (part[pages].flatten(0, 1)[:length] for part in index_parts(work.index_caches[0]))
    [scores] = score_keys(queries, gates, keys.float(), scales)
    assert scores[positions].min() >= scores.topk(count).values[-1] - 2e-2 * scores.std()


def check_chain(side, caches):
    """Early launches and the graph's reuse of memory must change no layer's output."""
    outputs = []
    graph = capture(lambda: outputs.append(chain(side, caches, keep=True)))
    graph.replay()
    expected = chain(side, caches, keep=True, after=torch.cuda.synchronize)
    assert all(map(torch.equal, outputs[-1], expected))


def checked_attend(side, cache, selection):
    rows, queries = some_rows(len(selection)), side.work.queries
    expected = attend.reference(
        *queries[rows].float().split([512, 64], 2), cache, selection[rows], GLM.mla.softmax_scale
    )
    found = side.attend(cache, selection)[rows, : queries.shape[1]]
    assert error(found, expected) < (6e-3 if isinstance(side, Ours) else 1e-2)
