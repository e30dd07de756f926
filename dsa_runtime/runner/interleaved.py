"""Context parallelism: a pass whose rows are dealt out to the context ranks in turn."""

from collections.abc import Callable
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.cache.shared import Sharing
from dsa_runtime.memory.paging import cdiv


class Interleaved:
    """Later rows see more keys, so taking every nth gives each rank the same work. All get all the final states."""

    def __init__(self, model: Callable[[Batch, KvCache], Tensor], sharing: Sharing) -> None:
        self.model, self.sharing, self.group = model, sharing, sharing.group

    def __call__(self, batch: Batch) -> Tensor:
        rank, size, rows = self.group.rank, self.group.size, len(batch.tokens)

        def own(field: Tensor, padding: int = 0) -> Tensor:
            return F.pad(field, (0, -rows % size), value=padding)[rank::size].clone()

        batch, kv_cache = self.sharing.begin(batch)
        batch = replace(
            batch,
            tokens=own(batch.tokens),
            positions=own(batch.positions),
            requests=own(batch.requests),
            slots=own(batch.slots, -1),
            prefix_lens=own(batch.prefix_lens),
            ancestors=None if batch.ancestors is None else own(batch.ancestors),
            row_starts=(batch.row_starts - rank + size - 1) // size,
            max_query_len=cdiv(batch.max_query_len, size),
        )
        by_rank = self.group.gather(self.model(batch, kv_cache)).unflatten(0, (size, -1))
        return by_rank.transpose(0, 1).flatten(0, 1)[:rows]
