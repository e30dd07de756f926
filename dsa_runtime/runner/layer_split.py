"""The layer split: a rank keeps some layers' caches, and fetches the others' as a pass goes.

A layer's owner packs the pages that the batch uses into a buffer, and broadcasts that. All ranks then run the layer on
the packed pages, under a page table that is renumbered to match, so nothing is ever unpacked.

A fetch runs beside the attention of the layer before, where there is no other collective. NCCL may deadlock unless all
of a GPU's collectives run in one order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.allocation import CacheAllocator
from dsa_runtime.cache.kv_cache import CacheName, KvCache, Result, planes_of
from dsa_runtime.cache.replicated import ReplicatedKvCache, RowPlaces
from dsa_runtime.config.caches import IndexCacheSpec, LatentCacheSpec
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.graphs.region import upload
from dsa_runtime.graphs.streams import overlap
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.memory.sizing import buckets_up_to
from dsa_runtime.parallel.collectives import Group
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.placement import CachePlacement
from dsa_runtime.scheduler.output import SchedulerOutput

FETCH_BUFFERS = 2  # one for the layer that runs, and one for the next
LEAST_COARSE_SIZE = 2048


@dataclass(frozen=True)
class _FetchedKvCache(ReplicatedKvCache):
    """The packed pages during one pass. New keys also go to the cache of the layer's owner."""

    kept: KvCache
    kept_places: RowPlaces
    fetch: Callable[[int], None]
    two_streams: bool

    def written(self, name: CacheName, layer: int) -> None:
        rows = self.exchange(name, layer)
        if (cache := getattr(self.kept, name).get(layer)) is not None:
            self.kept_places.store(planes_of(name, cache), rows)

    def during(self, layer: int, work: Callable[[], Result]) -> Result:
        if layer + 1 not in self.latent:
            return work()
        return overlap(work, partial(self.fetch, layer + 1), self.two_streams)[0]


class LayerSplit(CachePlacement):
    """Each rank of a context-parallel group keeps a range of layers. All keep a drafter's, which a round reads often.

    A pass's size is the tokens in all the pages that it uses. It sends its whole bucket, so a plain round's buckets
    are fine.
    """

    can_rehearse = False  # its cost depends on the pages that real requests occupy

    def __init__(self, config: RunnerConfig, allocator: CacheAllocator) -> None:
        layers = config.shapes.layers
        pages = allocator.sizes.pages
        self.owners = layer_owners(layers, config.layout.cp)
        self.two_streams = config.execution.has_second_stream
        self.round_sizes = buckets_up_to(pages * PAGE, (PAGE << power for power in range(31)))
        self.coarse_sizes = buckets_up_to(pages * PAGE, (LEAST_COARSE_SIZE * 4**power for power in range(10)))
        self.processed_round_sizes = self.coarse_sizes

        cp_rank = config.layout.rank // config.layout.tp
        specs = config.share.cache_specs
        split_specs = [
            (layer, spec)
            for layer, spec in specs
            if layer < layers and isinstance(spec, LatentCacheSpec | IndexCacheSpec)
        ]
        elsewhere = {(layer, spec) for layer, spec in split_specs if self.owners[layer] != cp_rank}
        self.kv_cache = allocator.allocate(pair for pair in specs if pair not in elsewhere)

        kinds = list(dict.fromkeys(spec for _, spec in split_specs))
        buffers = allocator.allocate(((n, spec) for n in range(FETCH_BUFFERS) for spec in kinds), "fetched cache")
        for buffer in buffers.paged():
            buffer.zero_()  # for a rank alone, which reads what no one has sent
        self.packed = KvCache({}, {}, allocator.scratch)
        for layer, spec in split_specs:
            name = "latent" if isinstance(spec, LatentCacheSpec) else "index"
            getattr(self.packed, name)[layer] = getattr(buffers, name)[layer % FETCH_BUFFERS]

        self._pass_pages = allocator.ledger.zeros("region buffers", (pages,), torch.int32)  # and then zeros
        self._pages_by_entry = defaultdict[int, list[int]](list)

    def begin_step(self, step: SchedulerOutput) -> None:
        for request in step.new_requests:
            self._pages_by_entry[request.entry] = []
        for row, number, page in step.mappings:
            self._pages_by_entry[row][number:] = [page]

    def prepare_pass(self, step: SchedulerOutput) -> int:
        of_round = [self._pages_by_entry[entry] for entry in step.decode]
        of_chunks = [self._pages_by_entry[chunk.entry][: cdiv(chunk.end, PAGE)] for chunk in step.prefill]
        return self._use_pages(of_round + of_chunks)

    def begin_pass(self, batch: Batch, size: int, group: Group) -> tuple[Batch, KvCache]:
        pages = self._pass_pages[: size // PAGE]
        packed_numbers = pages.new_zeros(1 + len(self._pass_pages))
        packed_numbers[pages] = torch.arange(1, 1 + len(pages), dtype=pages.dtype, device=pages.device) * (pages > 0)
        slots = torch.where(batch.slots < 0, -1, packed_numbers[batch.slots // PAGE] * PAGE + batch.slots % PAGE)

        fetch = partial(self._fetch, group, pages)
        fetch(0)
        cache = _FetchedKvCache(
            latent=self.packed.latent,
            index=self.packed.index,
            scratch=self.packed.scratch,
            group=group,
            places=RowPlaces.of(slots, group.size),
            kept=self.kv_cache,
            kept_places=RowPlaces.of(batch.slots, group.size),
            fetch=fetch,
            two_streams=self.two_streams,
        )
        return replace(batch, slots=slots, page_table=packed_numbers[batch.page_table]), cache

    def _use_pages(self, by_request: Iterable[list[int]]) -> int:
        pages = sorted(set[int]().union(*by_request))
        self._pass_pages.zero_()
        self._pass_pages[: len(pages)].copy_(upload(pages, torch.int32, self._pass_pages.device))
        return len(pages) * PAGE

    def _fetch(self, group: Group, pages: Tensor, layer: int) -> None:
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
                    group.broadcast(buffer, self.owners[layer])


def layer_owners(layers: int, ranks: int) -> list[int]:
    """For each layer, the rank that keeps its caches. The first ranks take any extra layers."""
    return [rank for rank in range(ranks) for _ in range(cdiv(layers - rank, ranks))]
