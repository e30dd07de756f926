"""The drafts that a row follows. Penalties count them and grammars read them, although none is accepted yet.

Both forms give an int32 matrix [rows, any], where a row has its drafts in order and -1 in the other places.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.batch import Batch


class Drafts(NamedTuple):
    """What a drafter has guessed so far in a round. Making one launches nothing."""

    tokens: Sequence[Tensor] = ()  # for each step so far, [requests, the step's drafts]
    lineages: Tensor | None = None  # a tree's [requests, rows], with a bit for each draft that a row follows

    def by_row(self, requests: Tensor) -> Tensor:
        """For rows of these requests. In a chain each request has one, which follows all of its drafts."""
        if not self.tokens:
            return requests.new_empty(len(requests), 0)
        tokens = torch.cat(list(self.tokens), dim=1)
        if self.lineages is None:
            return tokens
        follows = self.lineages[..., None] >> torch.arange(tokens.shape[1], device=tokens.device) & 1 == 1
        return torch.where(follows, tokens[:, None], -1).flatten(0, 1)


def window_drafts(batch: Batch) -> Tensor:
    """For the rows of verify windows, which end in their own token. A window's first row is no draft."""
    rows = torch.arange(len(batch.tokens), dtype=torch.int32, device=batch.tokens.device)
    first_rows = batch.row_starts[torch.searchsorted(batch.row_starts, rows, right=True) - 1, None]
    places = torch.arange(1, batch.max_query_len, device=rows.device)  # within a window
    if batch.ancestors is None:
        follows = first_rows + places <= rows[:, None]
    else:
        follows = batch.ancestors[:, None] >> places & 1 == 1
    return torch.where(follows, batch.tokens[(first_rows + places).clamp_max(len(rows) - 1)], -1)
