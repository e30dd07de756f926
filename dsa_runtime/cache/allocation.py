"""From a model's cache specs to tensors. It is the one place that knows how much each kind of cache takes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import assert_never

import torch
from torch import Tensor

from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.cache.states import Recurrence, State, allocate_state
from dsa_runtime.config.caches import (
    CacheSpec,
    DraftCacheSpec,
    IndexCacheSpec,
    KdaStateSpec,
    LatentCacheSpec,
    OpenPoolSpec,
)
from dsa_runtime.memory.layout import index_page, latent_page
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import PAGE


@dataclass(frozen=True)
class CacheTypes:
    """The types in which caches are stored."""

    model: torch.dtype
    latent: torch.dtype
    index: torch.dtype
    int8_snapshots: bool = False


@dataclass(frozen=True)
class CacheSizes:
    """How much the caches hold. Page 0, entry 0 and snapshot 0 are reserved, and come on top."""

    pages: int
    requests: int
    window_rows: int = 1  # of one request in a round
    snapshots: int = 0
    sliding_pages: int = 0


@dataclass(frozen=True)
class CacheAllocator:
    """Makes KV caches. Nothing is cleared, since no reader depends on unwritten memory."""

    ledger: Ledger
    types: CacheTypes
    sizes: CacheSizes
    scratch: Tensor
    page_bytes: Counter[str] = field(default_factory=Counter)  # by owner, what each further page would take

    def allocate(self, specs: Iterable[tuple[int, CacheSpec]], owner: str | None = None) -> KvCache:
        """`specs` come with their layers. With an `owner`, the ledger books all pages under that name."""
        cache = KvCache({}, {}, self.scratch)
        for layer, spec in specs:
            match spec:
                case LatentCacheSpec():
                    page = latent_page(spec.latent, spec.rope, self.types.latent)
                    cache.latent[layer] = self._full_pages(owner or "latent cache", *page)
                case IndexCacheSpec():
                    page = index_page(spec.dim, self.types.index, PAGE // spec.pool)
                    cache.index[layer] = self._full_pages(owner or "index cache", *page)
                case OpenPoolSpec():
                    ring = spec.pool + self.sizes.window_rows, 2 * spec.dim
                    cache.open_pools[layer] = self._state(ring, torch.float32)
                case KdaStateSpec():
                    cache.recurrent[layer] = self._recurrence(spec)
                case DraftCacheSpec():
                    page = (PAGE, spec.token_values), self.types.model
                    if spec.sliding_window is None:
                        cache.draft[layer] = self._full_pages("drafter cache", *page)
                    else:
                        cache.sliding_draft[layer] = self._sliding_pages("drafter window", *page)
                case _:
                    assert_never(spec)
        return cache

    def _full_pages(self, owner: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.page_bytes[owner] += prod(shape) * dtype.itemsize
        return self.ledger.empty(owner, (1 + self.sizes.pages, *shape), dtype)

    def _sliding_pages(self, owner: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.ledger.empty(owner, (1 + self.sizes.sliding_pages, *shape), dtype)

    def _state(self, shape: Sequence[int], dtype: torch.dtype, int8: bool = False) -> State:
        return allocate_state(self.ledger, shape, dtype, self.sizes.requests, self.sizes.snapshots, int8)

    def _recurrence(self, spec: KdaStateSpec) -> Recurrence:
        has_drafts = self.sizes.window_rows > 1
        recorded_rows = self.sizes.requests * self.sizes.window_rows if has_drafts else 0
        return Recurrence(
            state=self._state((spec.heads, spec.dim, spec.dim), torch.float32, self.types.int8_snapshots),
            history=self._state((spec.taps - 1, 3 * spec.heads * spec.dim), self.types.model),
            records=self.ledger.empty("speculative records", (recorded_rows, spec.inputs), self.types.model),
        )
