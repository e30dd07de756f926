"""Deals the work of `attend_wide.cu` out to its blocks. `attend_schedule.cuh` is the kernel's side.

A *job* is up to 64 query vectors with their list of keys. A *stretch* is the range of those keys that one block takes.
"""

from functools import cache
from typing import NamedTuple

from dsa_runtime.memory.paging import cdiv

# By their size, how many clusters run at once on an H200. A cluster lies within one of the card's processing clusters
# (GPCs), so larger ones leave more of its 132 multiprocessors idle.
CLUSTERS_AT_ONCE = {2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 8: 15, 16: 7}

# What these take on an H200, in the time of one tile of keys.
FIRST_STRETCH_COST = 2.7  # a block's start and end
FURTHER_STRETCH_COST = 4.0  # the next queries, and the last results
CLUSTER_MERGE_COST = 2.0
LAUNCHED_MERGE_COST = 3.4
LEAST_BLOCK_TILES = 4  # with fewer, the partial results take longer than the tiles


class Schedule(NamedTuple):
    """The last jobs are dealt out whole, one to each block in each of `waves`.

    The first `split_jobs` are each cut into `parts` equal parts, and every block takes the next `block_parts` of all
    those. A cluster merges its own stretches. Otherwise their results are *partials*, which `attend_merge.cu` merges.
    """

    blocks: int
    jobs: int
    waves: int
    split_jobs: int = 0
    parts: int = 1
    block_parts: int = 1
    cluster: int = 1

    @property
    def partials(self) -> int:
        """How many numbers they take. A block's stretch of a job has the sum of their two numbers."""
        if self.cluster > 1 or not self.split_jobs:
            return 0
        return cdiv(self.split_jobs * self.parts, self.block_parts) + self.split_jobs - 1

    def arguments(self) -> tuple[int, ...]:
        return self.jobs, self.waves, self.split_jobs, self.parts, self.block_parts

    def cost(self, tiles: int) -> float:
        """The busiest block's time, if every job has so many tiles."""
        stretches = self.waves
        cost: float = self.waves * tiles
        if self.split_jobs:
            stretches += 2 if self.parts % self.block_parts else 1
            cost += cdiv(tiles * self.block_parts, self.parts)
            cost += LAUNCHED_MERGE_COST if self.partials else CLUSTER_MERGE_COST
        return cost + FIRST_STRETCH_COST + (stretches - 1) * FURTHER_STRETCH_COST


def in_waves(jobs: int, sms: int) -> Schedule:
    """Each job is whole, and a block on each multiprocessor takes one after another."""
    return Schedule(min(jobs, sms), jobs, waves=cdiv(jobs, sms))


def in_clusters(jobs: int, splits: int) -> Schedule:
    """Each job has `splits` blocks of its own."""
    if splits == 1:
        return Schedule(jobs, jobs, waves=1)
    return Schedule(jobs * splits, jobs, waves=0, split_jobs=jobs, parts=splits, cluster=splits)


def spread(jobs: int, tiles: int, sms: int, block_tiles: int) -> Schedule:
    """The jobs that would not fill a wave are split, so that a block takes `block_tiles` of their tiles."""
    waves, split_jobs = divmod(jobs, sms)
    blocks = sms if waves else cdiv(split_jobs * tiles, block_tiles)
    return Schedule(blocks, jobs, waves, split_jobs, tiles, block_tiles)


def cluster_splits(jobs: int, tiles: int, sms: int, largest_cluster: int) -> int:
    """The most blocks for each job with which all clusters run at once."""
    fitting = [size for size, clusters in CLUSTERS_AT_ONCE.items() if jobs <= clusters * sms // 132]
    return max((size for size in fitting if size <= min(tiles, largest_cluster)), default=1)


@cache
def fastest(jobs: int, tiles: int, sms: int, largest_cluster: int) -> Schedule:
    """For jobs of up to so many tiles."""
    choices = [in_waves(jobs, sms)]
    if (splits := cluster_splits(jobs, tiles, sms, largest_cluster)) > 1:
        choices.append(in_clusters(jobs, splits))
    if spare_jobs := jobs % sms:
        least = max(cdiv(spare_jobs * tiles, sms), LEAST_BLOCK_TILES)
        choices += [spread(jobs, tiles, sms, block_tiles) for block_tiles in range(least, tiles)]
    return min(choices, key=lambda schedule: schedule.cost(tiles))
