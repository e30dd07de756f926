"""What a round asks of a drafter."""

from dataclasses import replace
from typing import Protocol

from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.sampling.request_table import RequestTable


class Drafter(Protocol):
    """Both methods run inside the round's graph, so neither reads a device value on the host."""

    def draft(self, entries: Tensor, context: int) -> Batch:
        """The rows to verify. A request's first is its last token, parents precede children, and siblings differ."""

    def absorb(self, batch: Batch, states: Tensor, following: Tensor, last_rows: Tensor) -> None:
        """Learn of rows that the model has run, from their states and the token that follows each.

        The round does not look into the states: a model that serves a drafter with earlier layers' can add columns.
        Rows with slot -1 were rejected. `last_rows` are those from which the next round drafts.
        """


class NoDrafter:
    """Plain decoding is the round with no drafts."""

    def __init__(self, table: RequestTable) -> None:
        self.table = table

    def draft(self, entries: Tensor, context: int) -> Batch:
        return replace(self.table.new_rows(entries, self.table.last_tokens[entries, None], context), committed=True)

    def absorb(self, batch: Batch, states: Tensor, following: Tensor, last_rows: Tensor) -> None:
        """There is nothing to keep."""
