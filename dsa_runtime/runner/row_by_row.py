"""Batch invariance on the references: torch orders a sum by its tensors' shapes, so each call gets a single row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from dsa_runtime.batch import Batch
from dsa_runtime.sampling.request_table import RequestTable
from dsa_runtime.sampling.sampler import Sampler


def _by_row(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """For a function whose first `count` arguments have rows. They are copied, since alignment can matter too."""

    def run(*arguments: Any) -> Any:
        rows = zip(*(tensor.split(1) for tensor in arguments[:count]), strict=True)
        results = [function(*(part.clone() for part in row), *arguments[count:]) for row in rows]
        return tree_map(lambda *parts: torch.cat(parts), *results)

    return run


def forward_by_row(forward: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    """A row sees only earlier rows of its batch, so they can run in turn. Padding gets zeros."""
    names = ["tokens", "positions", "requests", "slots", "prefix_lens"] + ["ancestors"] * (batch.ancestors is not None)
    lone = replace(batch, row_starts=batch.row_starts.new_tensor([0, 1]), max_query_len=1)
    live = (batch.slots >= 0).nonzero()[:, 0]
    if not len(live):
        return forward(batch)

    def one(*fields: Any) -> Tensor:
        return forward(replace(lone, **dict(zip(names, fields, strict=True))))

    states = _by_row(one, len(names))(*(getattr(batch, name)[live] for name in names))
    return states.new_zeros(len(batch.tokens), states.shape[1]).index_copy_(0, live, states)


class RowSampler(Sampler):
    def __init__(self, logits: Callable[[Tensor], Tensor], table: RequestTable) -> None:
        super().__init__(_by_row(logits, 1), table, tuned=False, invariant=True)
        self._sample, self._logprob = _by_row(self._sample, 3), _by_row(self._logprob, 2)
