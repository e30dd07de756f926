"""Made-up requests, for timing rounds before any real one has come. Padding would cost far less than they do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.sampling.request_table import RequestTable

SMALL_BYTES = 0x30, 0x3C  # any mix of these is a small, finite number in FP8, BF16 and float32


class Rehearsal:
    def __init__(self, table: RequestTable, pools: Sequence[Tensor], pages: int, window_pages: int, rows: int) -> None:
        """It overwrites the pools, since NaN or equal keys would send all rows to the same keys and experts."""
        self.table, self.pages, self.window_pages, self.rows = table, pages, window_pages, rows
        self.chance = torch.Generator(table.device).manual_seed(0)
        for pool in pools:
            pool.view(torch.uint8).random_(*SMALL_BYTES, generator=self.chance)

    def __call__(self, count: int, context: int) -> None:
        """Fill the first entries with requests that are as long as the context and the pool allow."""
        table, entries = self.table, slice(1, 1 + count)
        end = min(context, self.pages // count * PAGE)
        pages = torch.arange(count * cdiv(end, PAGE), device=table.device).view(count, -1)
        table.pages[entries, : pages.shape[1]] = 1 + pages
        if self.window_pages:
            apart = torch.arange(count, device=table.device)[:, None] * (self.window_pages // count)
            table.window_pages[entries, : pages.shape[1]] = 1 + (apart + pages[0]) % self.window_pages
        table.lengths[entries], table.running[entries], table.limits[entries] = max(end - self.rows, 0), 1, end + 1
        table.last_tokens[entries].random_(table.vocab, generator=self.chance)
