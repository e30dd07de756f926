"""The paged caches. A slot means the same token in every layer's latent and index cache."""

from collections.abc import Callable, Container, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeVar

import torch
from torch import Tensor

from dsa_runtime.cache.states import Recurrence, State
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.memory.layout import index_page, index_parts, latent_page
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import PAGE

Cache = Literal["latent", "index"]
Result = TypeVar("Result")


def planes_of(cache: Cache, pool: Tensor, pooled: bool = False) -> list[Tensor]:
    """Views [pages, 64, bytes] that together hold all that a pool keeps of a token.

    Pooled keys belong to no one token, so their plane serves only to copy whole pages.
    """
    if cache == "index" and pooled:
        return [pool.view(torch.uint8)[:, None]]
    parts = index_parts(pool) if cache == "index" else (pool,)
    return [torch.atleast_3d(part).view(torch.uint8) for part in parts if part is not None]


@dataclass(frozen=True)
class KvCache:
    """The model calls `written` and `during`, which matter only where ranks share the caches."""

    latent: dict[int, Tensor]  # by layer
    index: dict[int, Tensor]  # by layer, for those that own an indexer
    scratch: Tensor  # index scores, which all layers use in turn
    _: KW_ONLY
    recurrent: dict[int, Recurrence] = field(default_factory=dict)
    open_pools: dict[int, State] = field(default_factory=dict)

    def states(self) -> list[State]:
        """All that a request has besides its pages, which is checkpointed together."""
        return [
            *(part for own in self.recurrent.values() for part in (own.state, own.history)),
            *self.open_pools.values(),
        ]

    def planes(self, layers: Container[int]) -> list[Tensor]:
        caches: tuple[tuple[Cache, dict[int, Tensor]], ...] = ("latent", self.latent), ("index", self.index)
        return [
            plane
            for name, pools in caches
            for n in pools
            if n in layers
            for plane in planes_of(name, pools[n], n in self.open_pools)
        ]

    def written(self, cache: Cache, layer: int) -> None:
        """A layer has stored its rows' keys, and is about to read."""

    def during(self, layer: int, work: Callable[[], Result]) -> Result:
        """Run a layer's attention. `work` holds no collective, so one may run beside it."""
        return work()


@dataclass(frozen=True)
class PoolFormat:
    shapes: Shapes
    pages: int  # usable ones, behind the reserved page 0
    latent_dtype: torch.dtype
    index_dtype: torch.dtype

    def allocate(
        self, ledger: Ledger, layers: Mapping[int, bool], scratch: Tensor, owner: str | None = None
    ) -> KvCache:
        """For these `cached_layers`. Nothing is cleared: no reader depends on unwritten memory."""

        def pool(name: str, page: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return ledger.empty(owner or name, (1 + self.pages, *page), dtype)

        s = self.shapes
        latent, index = (
            latent_page(s.latent, s.rope, self.latent_dtype),
            index_page(s.index_dim, self.index_dtype, PAGE // s.index_pool),
        )
        return KvCache(
            latent={layer: pool("latent cache", *latent) for layer in layers},
            index={layer: pool("index cache", *index) for layer, owns in layers.items() if owns},
            scratch=scratch,
        )
