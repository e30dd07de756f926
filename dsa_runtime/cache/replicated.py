"""The KV cache under context parallelism, where a rank computes some rows' keys and needs them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.cache.kv_cache import CacheName, KvCache, planes_of
from dsa_runtime.memory.paging import PAGE, RESERVED_SLOT
from dsa_runtime.parallel.collectives import Group

SPARE_SLOT = RESERVED_SLOT + 1  # on the page that is nobody's, for padding rows


class RowPlaces(NamedTuple):
    """Where a batch's rows go in the cache, once they are dealt out to the ranks: both [ranks, rows of each]."""

    pages: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, slots: Tensor, ranks: int) -> "RowPlaces":
        padded = F.pad(slots, (0, -len(slots) % ranks), value=-1)
        dealt = torch.where(padded < 0, SPARE_SLOT, padded).long().view(-1, ranks).T.contiguous()
        return cls(dealt // PAGE, dealt % PAGE)

    def store(self, planes: Sequence[Tensor], rows: Tensor) -> None:
        """`rows` [ranks, rows of each, bytes] has the planes' bytes side by side."""
        parts = rows.split([plane.shape[2] for plane in planes], dim=2)
        for plane, part in zip(planes, parts, strict=True):
            plane[self.pages, self.offsets] = part


@dataclass(frozen=True)
class ReplicatedKvCache(KvCache):
    """The KV cache during one pass. Keys travel as the cache's bytes, so every rank holds the same ones."""

    group: Group
    places: RowPlaces

    def written(self, name: CacheName, layer: int) -> None:
        self.exchange(name, layer)

    def exchange(self, name: CacheName, layer: int) -> Tensor:
        """Give every rank the keys that each has just written. Returns them, as `RowPlaces.store` takes them."""
        planes = planes_of(name, getattr(self, name)[layer])
        pages = self.places.pages[self.group.rank]
        offsets = self.places.offsets[self.group.rank]
        written = torch.cat([plane[pages, offsets] for plane in planes], dim=1)
        rows = self.group.gather(written).unflatten(0, self.places.pages.shape)
        self.places.store(planes, rows)
        return rows
