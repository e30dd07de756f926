"""The one form that every forward pass takes."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """A flat list of rows. Prefill chunks, decode steps and speculative windows differ only in these values.

    A row sees the first `prefix_lens` cache entries of its request, and the entry j after those for every bit j of its
    `ancestors`. A row without any sees itself as its prefix's end. A padding row has slot -1 and sees nothing.
    """

    tokens: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows], for RoPE
    requests: Tensor  # int32 [rows], the row of `page_table`
    slots: Tensor  # int32 [rows], where the row's own keys go
    prefix_lens: Tensor  # int32 [rows]
    ancestors: Tensor | None  # int64 [rows]; None says that each row sees just its prefix
    row_starts: Tensor  # int32 [requests + 1]; each request's rows are adjacent
    page_table: Tensor  # int32 [table entries, pages]
    # Bounds that the host knows without asking the device. Ops size their launches by them.
    max_seq_len: int  # no row sees further than this many entries
    max_query_len: int  # no request has more rows than this
    committed: bool = True  # no row can still be rejected, so recurrent state may advance with them
    occupied: Tensor | None = None  # int32, for the layer split: the pages that the rows see, then zeros

    def take(self, rows: Tensor) -> "Batch":
        """Some rows, at most one of each request, as they are once their ancestors are committed."""
        positions, slots = self.positions[rows], self.slots[rows]
        starts = torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device)
        return Batch(
            self.tokens[rows], positions, self.requests[rows], slots, (positions + 1) * (slots >= 0), None, starts,
            self.page_table, self.max_seq_len, 1,
        )  # fmt: skip
