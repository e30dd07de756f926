"""Context parallelism: a forward pass whose rows are dealt out to the ranks in turn."""

from collections.abc import Callable
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.parallel.collectives import Group
from dsa_runtime.runner.placement import CachePlacement


def context_parallel_forward(
    model: Callable[[Batch, KvCache], Tensor], placement: CachePlacement, group: Group, size: int, batch: Batch
) -> Tensor:
    """The final states of all rows, on every rank. Later rows see more keys, so every nth gives each the same work."""
    rows = len(batch.tokens)

    def deal(field: Tensor, padding: int = 0) -> Tensor:
        return F.pad(field, (0, -rows % group.size), value=padding)[group.rank :: group.size].clone()

    batch, kv_cache = placement.begin_pass(batch, size, group)
    dealt = replace(
        batch,
        tokens=deal(batch.tokens),
        positions=deal(batch.positions),
        requests=deal(batch.requests),
        slots=deal(batch.slots, padding=-1),
        prefix_lens=deal(batch.prefix_lens),
        ancestors=None if batch.ancestors is None else deal(batch.ancestors),
        row_starts=(batch.row_starts - group.rank + group.size - 1) // group.size,
        max_query_len=cdiv(batch.max_query_len, group.size),
        parts=(),
    )
    by_rank = group.gather(model(dealt, kv_cache)).unflatten(0, (group.size, -1))
    return by_rank.transpose(0, 1).flatten(0, 1)[:rows]
