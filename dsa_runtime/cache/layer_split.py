"""The layer split: a rank keeps some layers' caches, and fetches the others' as a pass goes.

A layer's owner packs the pages that the batch uses into a buffer, and broadcasts that. All ranks then run the layer on
the packed pages, under a page table that is renumbered to match, so nothing is ever unpacked.

A fetch runs beside the attention of the layer before, where there is no other collective. NCCL may deadlock unless all
of a GPU's collectives run in one order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import Cache, KvCache, PoolFormat, Result, planes_of
from dsa_runtime.cache.shared import Places, ReplicatedKvCache, Sharing, places, store_rows
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.graphs.region import upload
from dsa_runtime.graphs.streams import overlap
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.memory.sizing import FETCH_BUFFERS, FETCHED
from dsa_runtime.parallel.collectives import Group
from dsa_runtime.parallel.layout import Layout


@dataclass(frozen=True)
class _FetchedKvCache(ReplicatedKvCache):
    kept: KvCache
    homes: Places  # in `kept`
    fetch: Callable[[int], None]
    two_streams: bool

    def written(self, cache: Cache, layer: int) -> None:
        rows = self._exchange(cache, layer)
        if (own := getattr(self.kept, cache).get(layer)) is not None:
            store_rows(planes_of(cache, own), self.homes, rows)

    def during(self, layer: int, work: Callable[[], Result]) -> Result:
        if layer + 1 not in self.latent:
            return work()
        return overlap(work, partial(self.fetch, layer + 1), self.two_streams)[0]


class LayerSplit(Sharing):
    def __init__(
        self, ledger: Ledger, kv_cache: KvCache, form: PoolFormat, layout: Layout, group: Group, two_streams: bool
    ) -> None:
        super().__init__(kv_cache, group)
        shapes = form.shapes
        self.owners, self.two_streams = layout.owners(shapes), two_streams
        buffers = form.allocate(ledger, dict.fromkeys(range(FETCH_BUFFERS), True), kv_cache.scratch, FETCHED)
        for buffer in (*buffers.latent.values(), *buffers.index.values()):
            buffer.zero_()  # for a rank alone, which reads what no one has sent
        latent = {layer: buffers.latent[layer % FETCH_BUFFERS] for layer in range(shapes.layers)}
        index = {layer: buffers.index[layer % FETCH_BUFFERS] for layer in latent if shapes.owns_indexer[layer]}
        self.packed = KvCache(latent, index, kv_cache.scratch)
        self.occupied = ledger.zeros("region buffers", (len(latent[0]) - 1,), torch.int32)

    def occupy(self, pages: Sequence[int]) -> Tensor:
        """Note the pages of the next pass. A region reads them from `occupied`, up to its bucket."""
        self.occupied.zero_()
        return self.occupied[: len(pages)].copy_(upload(pages, torch.int32, self.occupied.device))

    def begin(self, batch: Batch) -> tuple[Batch, KvCache]:
        pages = batch.occupied
        assert pages is not None
        renumbered = pages.new_zeros(1 + len(self.occupied))
        renumbered[pages] = torch.arange(1, 1 + len(pages), dtype=pages.dtype, device=pages.device) * (pages > 0)
        slots = torch.where(batch.slots < 0, -1, renumbered[batch.slots // PAGE] * PAGE + batch.slots % PAGE)
        fetch, size, packed = partial(self._fetch, pages), self.group.size, self.packed
        fetch(0)
        kv_cache = _FetchedKvCache(
            packed.latent, packed.index, packed.scratch, self.group, places(slots, size), self.kv_cache,
            places(batch.slots, size), fetch, self.two_streams,
        )  # fmt: skip
        return replace(batch, slots=slots, page_table=renumbered[batch.page_table]), kv_cache

    def _fetch(self, pages: Tensor, layer: int) -> None:
        with stage("fetch"):
            if layer not in self.kv_cache.latent:
                # A graph's branch that begins with NCCL's kernel replays on a stream of its own. One that begins with
                # any other kernel shares the second stream, and page 0 is nobody's.
                self.packed.latent[layer][0].view(torch.uint8).fill_(0)
            for kept, packed in ((self.kv_cache.latent, self.packed.latent), (self.kv_cache.index, self.packed.index)):
                if layer in packed:
                    buffer = packed[layer][1 : 1 + len(pages)]
                    if layer in kept:
                        torch.index_select(kept[layer], 0, pages, out=buffer)
                    self.group.broadcast(buffer, self.owners[layer])
