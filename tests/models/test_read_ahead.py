"""A host's ranks, here threads, bring a checkpoint's shards into the page cache."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

from dsa_runtime import DsaError
from dsa_runtime.parallel.store_group import StoreGroup
from dsa_runtime.weights import read_ahead as module
from dsa_runtime.weights.read_ahead import SHARDS_AHEAD, read_ahead

READ_BYTES = 64
SIZES = 5000, 1, 64 * 24, 0, 64 * 9 + 1, 777


@pytest.fixture
def shards(tmp_path):
    paths = [tmp_path / f"{number}.safetensors" for number in range(len(SIZES))]
    for path, size in zip(paths, SIZES, strict=True):
        path.write_bytes(bytes(size))
    return paths


@pytest.fixture
def reads(shards, monkeypatch):
    """By shard, the offsets of the bytes that each read has returned."""
    found, preadv = {str(path): [] for path in shards}, os.preadv

    def recorded(descriptor, buffers, offset):
        count = preadv(descriptor, buffers, offset)
        found[os.readlink(f"/proc/self/fd/{descriptor}")].append(range(offset, offset + count))
        return count

    monkeypatch.setattr(module, "READ_BYTES", READ_BYTES)
    monkeypatch.setattr(os, "preadv", recorded)
    return list(found.values())


def on_all_ranks(count, work):
    store = dist.HashStore()
    hosts = [StoreGroup(store, range(count), rank, 60, threading.Event()) for rank in range(count)]
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, hosts))


def offsets_of(ranges):
    return sorted(offset for read in ranges for offset in read)


@pytest.mark.parametrize("ranks", [1, 2, 3, 16])
def test_together_the_ranks_read_each_byte_once_before_any_uses_it(shards, reads, ranks):
    def load(host):
        return [(shard, offsets_of(reads[shards.index(shard)])) for shard in read_ahead(shards, host)]

    whole = [(shard, list(range(size))) for shard, size in zip(shards, SIZES, strict=True)]
    assert on_all_ranks(ranks, load) == [whole] * ranks
    assert [len(ranges) for ranges in reads] == [-(-size // READ_BYTES) for size in SIZES]


def test_later_shards_are_read_while_one_is_in_use(shards, reads):
    loading, deadline = read_ahead(shards, None), time.monotonic() + 60
    assert next(loading) == shards[0]
    while len(offsets_of(reads[SHARDS_AHEAD])) < SIZES[SHARDS_AHEAD]:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert not any(reads[SHARDS_AHEAD + 1 :])


def test_no_rank_runs_ahead_of_a_slow_one(shards, reads):
    """Otherwise the page cache could drop a shard before the slow rank comes to it."""
    uses = []

    def load(host):
        for shard in read_ahead(shards, host):
            time.sleep(0.02 * host.rank)
            uses.append(shard)

    on_all_ranks(2, load)
    assert uses == sorted(shards * 2)


@pytest.mark.parametrize(("limit", "dropped"), [("max", 0), (sum(SIZES), 0), (sum(SIZES) - 1, len(SIZES) - 2)])
@pytest.mark.parametrize(
    ("cgroup", "limit_file"),
    [
        ("0::/", "memory.max"),
        ("0::/jobs/mine/step", "jobs/memory.max"),
        ("4:memory:/docker/mine", "memory/memory.limit_in_bytes"),
    ],
    ids=["container", "nested", "v1"],
)
def test_used_shards_stay_cached_only_if_all_fit(shards, monkeypatch, tmp_path, cgroup, limit_file, limit, dropped):
    (tmp_path / "cgroup").write_text(f"5:cpu,cpuacct:/\n{cgroup}\n")
    (tmp_path / limit_file).parent.mkdir(exist_ok=True)
    (tmp_path / limit_file).write_text(f"{limit}\n")
    monkeypatch.setattr(module, "OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(module, "CGROUPS", tmp_path)
    drops = []

    def advise(descriptor, offset, length, advice):
        if advice == os.POSIX_FADV_DONTNEED:
            drops.append(Path(os.readlink(f"/proc/self/fd/{descriptor}")))

    monkeypatch.setattr(os, "posix_fadvise", advise)
    for shard in read_ahead(shards, None):
        assert shard not in drops
    assert drops == shards[:dropped]


def test_an_engine_reads_ahead(checkpoint, monkeypatch):
    read = set()
    monkeypatch.setattr(module, "_read_part", lambda shard, *_: read.add(shard))
    checkpoint().engine().close()
    assert read == set(checkpoint().folder.glob("*.safetensors"))


def test_a_shard_that_cannot_be_read_is_named(shards):
    shards[1].unlink()
    with pytest.raises(DsaError, match=r"Cannot read the shard .*1\.safetensors: No such file"):
        list(read_ahead(shards, None))
