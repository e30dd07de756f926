"""Made-up requests, for timing rounds before any real one has come. Padding would cost far less than they do."""

import torch

from dsa_runtime.cache.allocation import CacheSizes
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.sampling.request_table import RequestTable

SMALL_BYTES = 0x30, 0x3C  # any mix of these is a small, finite number in FP8, BF16 and float32


class Rehearsal:
    """Fills the request table with made-up requests.

    Making it overwrites the KV cache, since NaN or equal keys would send all rows to the same keys and experts.
    """

    def __init__(self, table: RequestTable, kv_cache: KvCache, sizes: CacheSizes) -> None:
        self.table = table
        self.sizes = sizes
        self.generator = torch.Generator(table.device).manual_seed(0)
        for cache in kv_cache.paged():
            cache.view(torch.uint8).random_(*SMALL_BYTES, generator=self.generator)

    def fill(self, requests: int, max_seq_len: int) -> None:
        """Give the first entries requests that are as long as `max_seq_len` and the cache allow."""
        table = self.table
        entries = slice(1, 1 + requests)
        length = min(max_seq_len, self.sizes.pages // requests * PAGE)
        pages_each = cdiv(length, PAGE)

        pages = torch.arange(requests * pages_each, device=table.device).view(requests, pages_each)
        table.pages[entries, :pages_each] = 1 + pages
        if sliding_pages := self.sizes.sliding_pages:
            first_pages = torch.arange(requests, device=table.device)[:, None] * (sliding_pages // requests)
            table.sliding_pages[entries, :pages_each] = 1 + (first_pages + pages[0]) % sliding_pages

        table.lengths[entries] = max(length - self.sizes.window_rows, 0)
        table.running[entries] = 1
        table.limits[entries] = length + 1
        table.last_tokens[entries].random_(table.vocab, generator=self.generator)
