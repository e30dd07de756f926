"""One rank's copies between its caches and the host tier. They run on a stream of their own, outside all graphs.

A store packs units into a staging buffer on the device, from which the copy engine takes whole records. A load goes
the other way. So the bus carries long runs, and the kernels that compete with a step are short.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.cache.records import WORD, Packer, Placed, place, sections_of
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.graphs.region import upload
from dsa_runtime.graphs.streams import CopyStream
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.parallel.store_group import StoreGroup
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.host_memory import HostLayout, HostMemory
from dsa_runtime.scheduler.output import HostCopy

STAGING_OWNER = "host tier staging"  # in the ledger
STAGING_BYTES = 256 * 2**20  # each time that it is filled, every cache tensor takes one kernel
MOST_STAGED_PAGES = 256  # so that a small model takes less
# A step's results go to the host by the same copy engine as the stores, and wait for all that is queued there. So
# stores are queued in *bursts* of at most this size, which takes 80 microseconds.
BURST_BYTES = 4 * 2**20

Pair = tuple[Tensor, Tensor]  # words in the staging buffer, and their place on the host


def allocate_staging(ledger: Ledger, layout: HostLayout) -> Tensor:
    """The staging buffer, which holds at least one record of any component."""
    wanted = min(STAGING_BYTES, MOST_STAGED_PAGES * layout.record_bytes("full"))
    size = max(wanted, *map(layout.record_bytes, layout.units))
    return ledger.empty(STAGING_OWNER, (size // WORD.itemsize,), WORD)


class HostCopier:
    """Every rank loads all that it has of a record, but of the ranks on a host that have the same, one stores it.

    So a rank may load a record only once all ranks have finished storing it. The scheduler sees to that.
    """

    def __init__(
        self, config: RunnerConfig, layout: HostLayout, kv_cache: KvCache, ledger: Ledger, host: StoreGroup | None
    ) -> None:
        """All ranks of the `host` make theirs together."""
        self.device = ledger.device
        self._group = config.layout.group
        self.memory = HostMemory(layout, self.device, host)
        self._staging = allocate_staging(ledger, layout)
        self._stream = CopyStream(self.device)
        self._unpin = weakref.finalize(self, self.memory.unpin)  # even if it is never closed

        tensor_ranks = config.layout.tp
        own = sections_of(kv_cache, config.share)
        placed = {
            name: place(own[name], layout.sections[name], config.layout.rank % tensor_ranks, tensor_ranks)
            for name in layout.units
        }
        self._loaders = {name: Packer(sections) for name, sections in placed.items()}
        to_store = _not_on_earlier_ranks(placed, self._group, host)
        self._storers = {name: Packer(sections) for name, sections in to_store.items()}
        # While no unit is in use: this loads the kernels, and shows any failure before the weights are read.
        self.launch([HostCopy(name, is_load, [1], [1]) for name in layout.units for is_load in (False, True)]).result()

    def launch(self, copies: Sequence[HostCopy]) -> Future[None]:
        """Queue one step's copies, to begin after all that the current stream has been given so far."""
        return self._stream.submit(partial(self._copy_all, copies))

    def wait(self) -> None:
        """Wait for this rank's copies so far. It raises none of their errors."""
        self._stream.wait()

    def close(self) -> None:
        self._stream.close()
        self._unpin()

    def _copy_all(self, copies: Sequence[HostCopy]) -> None:
        with stage("host copies"):
            for copy in copies:
                self._copy(copy)

    def _copy(self, copy: HostCopy) -> None:
        packer = self._loaders[copy.component] if copy.is_load else self._storers[copy.component]
        if not packer.words:
            return
        records = self.memory.records[copy.component][self._group]
        device_units = upload(copy.device_units, torch.int64, self.device)
        at_once = len(self._staging) // packer.words
        for first in range(0, len(device_units), at_once):
            units = device_units[first : first + at_once]
            staged = self._staging[: len(units) * packer.words].view(len(units), packer.words)
            rows = zip(staged, copy.host_units[first : first + at_once], strict=True)
            runs = [(row[run.staged], records[unit - 1, run.record]) for row, unit in rows for run in packer.runs]
            if copy.is_load:
                for on_device, on_host in runs:
                    on_device.copy_(on_host, non_blocking=True)
                packer.unpack(staged, units)
            else:
                packer.pack(units, staged)
                for burst in bursts(runs, BURST_BYTES // WORD.itemsize):
                    for on_device, on_host in burst:
                        on_host.copy_(on_device, non_blocking=True)
                    self._stream.drain()


def bursts(runs: Iterable[Pair], most_words: int) -> Iterator[list[Pair]]:
    """The runs in their order, in lists of at most so many words. A longer run is cut."""
    burst: list[Pair] = []
    words = 0
    for on_device, on_host in runs:
        for piece, place_on_host in zip(on_device.split(most_words), on_host.split(most_words), strict=True):
            if words + len(piece) > most_words:
                yield burst
                burst = []
                words = 0
            burst.append((piece, place_on_host))
            words += len(piece)
    yield burst


def _not_on_earlier_ranks(
    placed: Mapping[str, list[Placed]], group: int, host: StoreGroup | None
) -> dict[str, list[Placed]]:
    """Those of a rank's sections that it is the first of its data-parallel group on its host to have."""
    if host is None:
        return dict(placed)
    own_starts = {name: [start for _, start in sections] for name, sections in placed.items()}
    by_rank = host.all_gather((group, own_starts))
    earlier_ranks = [starts for their_group, starts in by_rank[: host.rank] if their_group == group]
    return {
        name: [section for section in sections if not any(section.start in starts[name] for starts in earlier_ranks)]
        for name, sections in placed.items()
    }
