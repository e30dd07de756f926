"""Which ranks keep which layers' caches. `layer_split.py` has the one other answer."""

from dsa_runtime.batch import Batch
from dsa_runtime.cache.allocation import CacheAllocator
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.cache.replicated import ReplicatedKvCache, RowPlaces
from dsa_runtime.memory.sizing import coarse_context_buckets, context_buckets, processed_context_buckets
from dsa_runtime.parallel.collectives import Group
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.scheduler.output import SchedulerOutput


class CachePlacement:
    """Every rank keeps every layer's caches.

    A forward pass has a *size*, by which its graph is chosen. Here that is the longest context of its rows.
    """

    can_rehearse = True  # a round of made-up requests costs what a real one does

    def __init__(self, config: RunnerConfig, allocator: CacheAllocator) -> None:
        self.kv_cache = allocator.allocate(config.share.cache_specs)
        self.round_sizes = context_buckets(config.shapes, allocator.sizes.pages)
        self.processed_round_sizes = processed_context_buckets(config.shapes, allocator.sizes.pages)
        self.coarse_sizes = coarse_context_buckets(config.shapes, allocator.sizes.pages)

    def begin_step(self, step: SchedulerOutput) -> None:
        """Take note of a step before any of it runs."""

    def prepare_pass(self, step: SchedulerOutput) -> int:
        """Get ready for the step's pass, and return its size."""
        return step.longest_context

    def begin_pass(self, batch: Batch, size: int, group: Group) -> tuple[Batch, KvCache]:
        """Under context parallelism: the whole batch, and the cache that a pass over this rank's rows of it uses."""
        cache = self.kv_cache
        places = RowPlaces.of(batch.slots, group.size)
        return batch, ReplicatedKvCache(cache.latent, cache.index, cache.scratch, group, places)
