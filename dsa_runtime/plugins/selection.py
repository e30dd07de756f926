"""`ops.select` for an engine's decode or verify batch, in which every request has equally many rows."""

from functools import cache

import torch
from torch import Tensor

from dsa_runtime import ops
from dsa_runtime.kernels.hopper.select import MAX_WIDTH
from dsa_runtime.kernels.select import scratch_words
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.ops.checks import backend_of

MAX_ROWS = 4096
MAX_WINDOW = 16


@cache
def requests_by_window(device: torch.device) -> Tensor:
    """int32 [MAX_WINDOW, MAX_ROWS]: each row's request, for windows of 1, 2 and so on. It spares every call a kernel.

    The first call must be outside a graph's capture, which the start-up comparison sees to.
    """
    rows = torch.arange(MAX_ROWS, dtype=torch.int32, device=device)
    return rows // rows[1 : MAX_WINDOW + 1, None]


def fits_windows(rows: int, window: int, page_table: Tensor) -> bool:
    """Whether `select_windows` takes such a batch."""
    return 0 < rows <= MAX_ROWS and 0 < window <= MAX_WINDOW and 0 < PAGE * page_table.shape[1] <= MAX_WIDTH


def select_windows(
    queries: Tensor,
    gates: Tensor,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    k: int,
    out: Tensor | None = None,
    as_positions: bool = False,
) -> Tensor:
    """Select for equal windows of rows, one for each row of `page_table`."""
    rows = len(queries)
    window = rows // len(page_table)
    requests = requests_by_window(cache.device)[window - 1, :rows]
    # The engine would hold the scores of all rows at once too, so its memory plan has room for them.
    scratch = gates.new_empty(rows * scratch_words(PAGE * page_table.shape[1], k, backend_of(cache)))
    inputs = queries, gates, cache, page_table, requests, lengths
    return ops.select(*inputs, k=k, window=window, as_positions=as_positions, out=out, scratch=scratch)
