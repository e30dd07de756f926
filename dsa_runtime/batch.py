"""The one form that every forward pass takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """A flat list of rows. Prefill chunks, decode steps and verify windows differ only in these values.

    A row sees the first `prefix_lens` tokens of its request's cache, and the jth slot after those for every bit j of
    its `ancestors`. A row without any sees itself as its prefix's end. A padding row has slot -1 and sees nothing.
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
    max_seq_len: int  # no row sees further than this many slots
    max_query_len: int  # no request has more rows than this
    committed: bool = True  # no row can still be rejected, so recurrent state may advance with them
    # In a mixed round: the verify windows and the prompt chunks, whose rows in this order are this batch's.
    parts: tuple["Batch", ...] = ()

    def take(self, rows: Tensor) -> "Batch":
        """Some rows, at most one of each request, as they are once their ancestors are committed."""
        positions = self.positions.index_select(0, rows)
        slots = self.slots.index_select(0, rows)
        row_starts = torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device)
        return Batch(
            tokens=self.tokens.index_select(0, rows),
            positions=positions,
            requests=self.requests.index_select(0, rows),
            slots=slots,
            prefix_lens=(positions + 1) * (slots >= 0),
            ancestors=None,
            row_starts=row_starts,
            page_table=self.page_table,
            max_seq_len=self.max_seq_len,
            max_query_len=1,
        )

    def followed_by(self, other: "Batch") -> "Batch":
        """These rows, and then those of other requests, which have no `ancestors`."""
        return replace(
            self,
            tokens=torch.cat([self.tokens, other.tokens]),
            positions=torch.cat([self.positions, other.positions]),
            requests=torch.cat([self.requests, other.requests]),
            slots=torch.cat([self.slots, other.slots]),
            prefix_lens=torch.cat([self.prefix_lens, other.prefix_lens]),
            ancestors=None if self.ancestors is None else F.pad(self.ancestors, (0, len(other.tokens))),
            row_starts=torch.cat([self.row_starts, other.row_starts[1:] + len(self.tokens)]),
            max_query_len=max(self.max_query_len, other.max_query_len),
        )

    def mixed_with(self, prompts: "Batch") -> "Batch":
        """Verify windows and then prompt chunks, for one pass of the model."""
        return replace(self.followed_by(prompts), parts=(self, prompts))

    def by_part(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """`function(part, *rows)` for each of `parts`, on its rows of the tensors, or else for the whole batch."""
        if not self.parts:
            return function(self, *tensors)
        lengths = [len(part.tokens) for part in self.parts]
        rows_by_part = zip(self.parts, *(tensor.split(lengths) for tensor in tensors), strict=True)
        return torch.cat([function(*arguments) for arguments in rows_by_part])

    def with_padding(self, is_padding: Tensor) -> "Batch":
        """The same batch, in which some rows have become padding."""
        slots = self.slots.masked_fill(is_padding, -1)
        return replace(self, slots=slots, prefix_lens=self.prefix_lens.masked_fill(is_padding, 0))


Forward = Callable[[Batch], Tensor]  # a pass of the model over its KV cache, which gives each row's final state
