"""Holds a side's output to the references before it is timed. The peers round more on the way, and get more room."""

import torch

from dsa_runtime.ops.attention import attend
from dsa_runtime.ops.indexer import prologue
from dsa_runtime.ops.selection import select
from tests.benchmarks.workload import GLM, Ours
from tests.tensors import error


def some_rows(count):
    return torch.linspace(0, count - 1, min(count, 8)).long()


def checked_prologue(side):
    work, weights = side.work, side.weights[0]
    cache, batch = work.index_caches[0].clone(), work.batch
    queries, gates = side.prologue(0)
    key_side = work.x, weights.key_gates, weights.gain, weights.shift, work.rope, batch.positions, batch.slots, cache
    query_side = *work.latent, weights.query.weight, weights.query.scale
    expected = prologue.reference(*key_side, 0, True, False, False, *query_side, False)
    bound = 1e-2 if isinstance(side, Ours) else 3e-2
    assert error(queries.float() * gates[..., None], expected[0].float() * expected[1][..., None]) < bound
    assert error(*(work.index_keys(written) for written in (work.index_caches[0], cache))) < bound
    return queries, gates


def checked_select(side, queries, gates):
    batch, rows, found = side.work.batch, some_rows(len(queries)), side.select(0, queries, gates)
    sight = side.work.index_caches[0], batch.page_table, batch.requests[rows], batch.prefix[rows], None
    expected = select.reference(
        queries[rows], gates[rows], *sight, torch.empty(2**22), batch.context, 1, GLM.index_topk
    )
    # The tensor cores' rounding moves a few scores across the cut.
    for own, wanted in zip(found[rows], expected, strict=True):
        assert torch.isin(wanted, own).float().mean() > (0.995 if isinstance(side, Ours) else 0.97)
    return found


def checked_attend(side, cache, selection):
    rows, queries = some_rows(len(selection)), side.work.queries
    expected = attend.reference(*queries[rows].float().split([512, 64], 2), cache, selection[rows], GLM.softmax_scale)
    found = side.attend(cache, selection)[rows, : queries.shape[1]]
    assert error(found, expected) < (6e-3 if isinstance(side, Ours) else 1e-2)
