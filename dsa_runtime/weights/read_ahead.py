"""Brings a checkpoint's shards into the page cache ahead of their use, in large sequential reads.

Every rank maps every shard, and left alone it would fault its slices in a few pages at a time. Here each rank of a host
reads a part of each shard. The ranks then move from shard to shard together, so the page cache needs room for only a
few, and none is read twice.

A page cache that has room keeps the whole checkpoint, for the next start. One that has not would evict the shards that
are yet to be used before those that have been, so there each is dropped after its use.
"""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from dsa_runtime.memory.paging import cdiv
from dsa_runtime.parallel.store_group import StoreGroup
from dsa_runtime.weights.shards import BadShard

READ_BYTES = 16 * 2**20
READERS = 8  # on a host, at least: one alone keeps neither an NVMe array nor a network file system busy
SHARDS_AHEAD = 2
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, in cgroups v2 and v1
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def read_ahead(shards: Sequence[Path], host: StoreGroup | None) -> Iterator[Path]:
    """Yields each shard once it is in the page cache. All ranks of `host` go through the same shards."""
    rank, ranks = (0, 1) if host is None else (host.rank, host.size)
    threads = cdiv(READERS, ranks)
    parts = range(rank * threads, (rank + 1) * threads)
    readers = ThreadPoolExecutor(threads, "read ahead")
    reads = deque[list[Future[None]]]()
    upcoming = deque(shards)
    drops = rank == 0 and sum(shard.stat().st_size for shard in shards if shard.exists()) > page_cache_room()

    def start_next() -> None:
        if upcoming:
            shard = upcoming.popleft()
            reads.append([readers.submit(_read_part, shard, part, ranks * threads) for part in parts])

    try:
        for _ in range(SHARDS_AHEAD):
            start_next()
        for number, shard in enumerate(shards):
            for read in reads.popleft():
                read.result()
            if host is not None:
                host.barrier()  # all have read their parts of this shard, and are done with the one before
            if drops and number >= 2:  # the one before is still mapped, and so would stay
                _drop(shards[number - 2])
            start_next()
            yield shard
    finally:
        readers.shutdown(wait=False, cancel_futures=True)


def page_cache_room() -> int:
    """The bytes that the page cache can hold: the host's available memory, or a cgroup's limit if that is less."""
    kibibytes = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    return min([int(kibibytes[0]) * 1024, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroup and of those above it, which containers, Slurm and systemd set."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if name := LIMIT_FILES.get(controller):
            for group in (Path(path), *Path(path).parents):
                file = CGROUPS / controller / str(group).lstrip("/") / name
                if os.access(file, os.R_OK) and (limit := file.read_text().strip()) != "max":
                    yield int(limit)


def _drop(shard: Path) -> None:
    with shard.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_part(shard: Path, part: int, parts: int) -> None:
    try:
        with shard.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            part_bytes = cdiv(size, parts * READ_BYTES) * READ_BYTES
            offsets = range(part * part_bytes, min((part + 1) * part_bytes, size), READ_BYTES)
            discarded = bytearray(READ_BYTES if offsets else 0)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            for offset in offsets:
                os.preadv(file.fileno(), [discarded], offset)
    except OSError as error:
        raise BadShard(f"Cannot read the shard {shard}: {error.strerror}.") from error
