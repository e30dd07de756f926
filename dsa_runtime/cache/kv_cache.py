"""All that a rank keeps of its requests' tokens. A slot means the same token in every layer's paged cache."""

from collections.abc import Callable, Container
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeVar

import torch
from torch import Tensor

from dsa_runtime.cache.states import Recurrence, State
from dsa_runtime.memory.layout import index_parts

CacheName = Literal["latent", "index"]
Result = TypeVar("Result")


def planes_of(name: CacheName, cache: Tensor, pooled: bool = False) -> list[Tensor]:
    """A cache's *planes*: views [pages, 64, bytes] that together hold all that it keeps of a token.

    Pooled keys belong to no one token, so their plane serves only to copy whole pages.
    """
    if name == "index" and pooled:
        return [cache.view(torch.uint8)[:, None]]
    parts = index_parts(cache) if name == "index" else (cache,)
    return [torch.atleast_3d(part).view(torch.uint8) for part in parts if part is not None]


@dataclass(frozen=True)
class KvCache:
    """The caches by layer.

    The model calls `written` and `during`, which matter only under context parallelism. `fused_attention` and
    `unquantized_attention` never run there, and call neither.
    """

    latent: dict[int, Tensor]
    index: dict[int, Tensor]  # for the layers that own an indexer
    scratch: Tensor  # for index scores, which all layers use in turn
    _: KW_ONLY
    recurrent: dict[int, Recurrence] = field(default_factory=dict)
    open_pools: dict[int, State] = field(default_factory=dict)  # the keys that a pooled indexer has yet to pool
    # By a drafter's own layers, if it is a model of its own: [pages, 64, the heads' keys and then their values].
    draft: dict[int, Tensor] = field(default_factory=dict)
    sliding_draft: dict[int, Tensor] = field(default_factory=dict)  # in the sliding window's pages

    def paged(self) -> list[Tensor]:
        """Every tensor that is divided into pages."""
        return [*self.latent.values(), *self.index.values(), *self.draft.values(), *self.sliding_draft.values()]

    def states(self) -> list[State]:
        """All that a request has besides its pages. A snapshot saves all of these together."""
        states = []
        for recurrence in self.recurrent.values():
            states += [recurrence.state, recurrence.history]
        return states + list(self.open_pools.values())

    def planes(self, layers: Container[int]) -> list[Tensor]:
        """Those of some layers' latent and index caches."""
        planes = []
        for layer, cache in self.latent.items():
            if layer in layers:
                planes += planes_of("latent", cache)
        for layer, cache in self.index.items():
            if layer in layers:
                planes += planes_of("index", cache, pooled=layer in self.open_pools)
        return planes

    def full_planes(self) -> list[Tensor]:
        """Those of all caches that keep every token, and so share their page numbers."""
        return [cache.view(torch.uint8) for cache in self.draft.values()] + self.planes(self.latent)

    def sliding_planes(self) -> list[Tensor]:
        return [cache.view(torch.uint8) for cache in self.sliding_draft.values()]

    def written(self, name: CacheName, layer: int) -> None:
        """A layer has stored its rows' keys, and is about to read."""

    def during(self, layer: int, work: Callable[[], Result]) -> Result:
        """Run a layer's attention. `work` holds no collective, so one may run beside it."""
        return work()
