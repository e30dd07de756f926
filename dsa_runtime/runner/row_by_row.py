"""Batch invariance on the references: torch orders a sum by its tensors' shapes, so each call gets a single row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from dsa_runtime.batch import Batch, Forward
from dsa_runtime.sampling.sampler import SamplerOps


def _by_row(function: Callable[..., Any], row_arguments: int) -> Callable[..., Any]:
    """Call a function once for each row of its first arguments. They are copied, since alignment can matter too."""

    def run(*arguments: Any) -> Any:
        rows = zip(*(tensor.split(1) for tensor in arguments[:row_arguments]), strict=True)
        results = [function(*(part.clone() for part in row), *arguments[row_arguments:]) for row in rows]
        return tree_map(lambda *parts: torch.cat(parts), *results)

    return run


def forward_by_row(forward: Forward, batch: Batch) -> Tensor:
    """A forward pass of one row at a time, which works since a row sees only earlier ones. Padding gets zeros."""
    live_rows = (batch.slots >= 0).nonzero()[:, 0]
    if not len(live_rows):
        return forward(batch)
    states = torch.cat([forward(_single_row(batch, row)) for row in live_rows.tolist()])
    return states.new_zeros(len(batch.tokens), states.shape[1]).index_copy_(0, live_rows, states)


def forward_by_row_in_step(forward: Forward, batch: Batch) -> Tensor:
    """The same for data-parallel groups, which must all make as many passes. So padding is run too."""
    return torch.cat([forward(_single_row(batch, row)) for row in range(len(batch.tokens))])


def _single_row(batch: Batch, row: int) -> Batch:
    """Its fields are copies, since alignment can matter too."""
    fields = ["tokens", "positions", "requests", "slots", "prefix_lens"]
    if batch.ancestors is not None:
        fields.append("ancestors")
    values = {field: getattr(batch, field)[row : row + 1].clone() for field in fields}
    row_starts = batch.row_starts.new_tensor([0, 1])
    return replace(batch, row_starts=row_starts, max_query_len=1, parts=(), **values)


def sampler_ops_by_row(ops: SamplerOps) -> SamplerOps:
    """The same ops, computing and sampling one row's logits at a time."""
    return ops._replace(logits=_by_row(ops.logits, 1), sample=_by_row(ops.sample, 3), logprob=_by_row(ops.logprob, 2))
