"""The caches under context parallelism, where a rank computes some rows' keys and needs them all."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import Cache, KvCache, planes_of
from dsa_runtime.memory.paging import PAGE, RESERVED_SLOT
from dsa_runtime.parallel.collectives import Group

SPARE_SLOT = RESERVED_SLOT + 1  # on the page that is nobody's, for padding rows
Places = tuple[Tensor, Tensor]  # pages and offsets, both [ranks, rows of each]


def places(slots: Tensor, ranks: int) -> Places:
    padded = F.pad(slots, (0, -len(slots) % ranks), value=-1)
    dealt = torch.where(padded < 0, SPARE_SLOT, padded).long().view(-1, ranks).T.contiguous()
    return dealt // PAGE, dealt % PAGE


def store_rows(planes: Sequence[Tensor], at: Places, rows: Tensor) -> None:
    for plane, part in zip(planes, rows.split([plane.shape[2] for plane in planes], dim=2), strict=True):
        plane[at] = part


@dataclass(frozen=True)
class ReplicatedKvCache(KvCache):
    """For one pass. Keys travel as the cache's bytes, so every rank holds the same ones."""

    group: Group
    at: Places

    def written(self, cache: Cache, layer: int) -> None:
        self._exchange(cache, layer)

    def _exchange(self, cache: Cache, layer: int) -> Tensor:
        planes, (pages, offsets), rank = planes_of(cache, getattr(self, cache)[layer]), self.at, self.group.rank
        own = torch.cat([plane[pages[rank], offsets[rank]] for plane in planes], dim=1)
        store_rows(planes, self.at, rows := self.group.gather(own).unflatten(0, pages.shape))
        return rows


class Sharing:
    """Every rank keeps every layer's caches."""

    def __init__(self, kv_cache: KvCache, group: Group) -> None:
        self.kv_cache, self.group = kv_cache, group

    def begin(self, batch: Batch) -> tuple[Batch, KvCache]:
        """The whole batch, and the pools that a pass over this rank's rows of it uses."""
        kept = self.kv_cache
        return batch, ReplicatedKvCache(
            kept.latent, kept.index, kept.scratch, self.group, places(batch.slots, self.group.size)
        )
