"""The host tier's memory: one block of records for each host, which all of its ranks map."""

import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from dsa_runtime.cache.allocation import CacheAllocator, CacheSizes
from dsa_runtime.cache.records import WORD, Section, sections_of
from dsa_runtime.errors import DsaError
from dsa_runtime.memory.ledger import Ledger, format_bytes
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.parallel.store_group import StoreGroup
from dsa_runtime.runner.capacity import Capacity, host_units
from dsa_runtime.runner.config import RunnerConfig

PORTABLE = 1  # cudaHostRegisterPortable


@dataclass(frozen=True)
class HostLayout:
    """The host tier's records, by component. Units are numbered from 1, so unit n is record n - 1."""

    groups: int  # of data parallelism; each has records of its own
    units: Mapping[str, int]  # of one group
    sections: Mapping[str, list[Section]]  # of the whole model, on the meta device

    @classmethod
    def of(cls, config: RunnerConfig, capacity: Capacity) -> Self:
        ledger = Ledger(torch.device("meta"))
        sizes = CacheSizes(pages=1, requests=1, window_rows=config.speculative.rows)
        allocator = CacheAllocator(ledger, config.execution.cache_types, sizes, torch.empty(0, device=ledger.device))
        whole = allocator.allocate(config.shapes.cache_specs)
        return cls(
            config.settings.parallel.running_groups, host_units(config, capacity), sections_of(whole, config.shapes)
        )

    @property
    def tokens(self) -> int:
        return self.units["full"] * PAGE

    @property
    def bytes_by_component(self) -> dict[str, int]:
        return {name: self.groups * count * self.record_bytes(name) for name, count in self.units.items()}

    @property
    def bytes(self) -> int:
        return sum(self.bytes_by_component.values())

    def record_bytes(self, component: str) -> int:
        return sum(section.words for section in self.sections[component]) * WORD.itemsize

    def describe(self) -> str:
        tokens = f"{self.tokens:,} tokens"
        if self.groups > 1:
            tokens += " for each group,"
        return f"{tokens} in {format_bytes(self.bytes)} of each host's memory"


class HostMemory:
    """A file in memory that has no name, so that it goes with the last rank however that ends.

    A rank with a GPU pins it, since only then do copies run beside the kernels.
    """

    def __init__(self, layout: HostLayout, device: torch.device, host: StoreGroup | None) -> None:
        """All ranks of the `host` make theirs together."""
        self.layout = layout
        self.words = torch.frombuffer(_map_shared(layout.bytes, host), dtype=WORD)
        sizes = [size // WORD.itemsize for size in layout.bytes_by_component.values()]
        self.records: dict[str, Tensor] = {
            name: words.view(layout.groups, count, -1)
            for (name, count), words in zip(layout.units.items(), self.words.split(sizes), strict=True)
        }
        self.record_bytes = {name: layout.record_bytes(name) for name in layout.units}
        self._is_pinned = False
        if device.type == "cuda":
            self._pin(device)

    def address(self, component: str, group: int, unit: int) -> int:
        record = group * self.layout.units[component] + unit - 1
        return self.records[component].data_ptr() + record * self.record_bytes[component]

    def unpin(self) -> None:
        """No copy may be under way."""
        if self._is_pinned:
            self._is_pinned = False
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self.words.data_ptr()))

    def _pin(self, device: torch.device) -> None:
        # torch's own pinned memory cannot be shared among processes, and is rounded up to a power of two.
        with torch.cuda.device(device):
            status = torch.cuda.cudart().cudaHostRegister(self.words.data_ptr(), self.words.nbytes, PORTABLE)
        if int(status) != 0:
            raise DsaError(
                f"CUDA could not pin the host tier's {format_bytes(self.words.nbytes)} (error {int(status)}). Lower "
                "cache.host_tokens."
            )
        self._is_pinned = True


def available_host_bytes() -> int:
    """What Linux could give out without swapping."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


def require_host_room(layout: HostLayout) -> None:
    available = available_host_bytes()
    if layout.bytes > available:
        raise DsaError(
            f"The host tier of {layout.tokens:,} tokens needs {format_bytes(layout.bytes)}, and this host has "
            f"{format_bytes(available)} free. Lower cache.host_tokens."
        )


def _map_shared(size: int, host: StoreGroup | None) -> mmap.mmap:
    """The host's first rank makes the file, and the others open it through that process."""
    with open(os.memfd_create("dsa-runtime host tier"), "r+b") as own:
        if host is None or host.rank == 0:
            os.posix_fallocate(own.fileno(), 0, size)
        if host is None:
            return mmap.mmap(own.fileno(), size)
        first_path = host.all_gather(f"/proc/{os.getpid()}/fd/{own.fileno()}")[0]
        with open(first_path, "r+b") as shared:
            memory = mmap.mmap(shared.fileno(), size)
        host.barrier()  # before the first rank closes its file
        return memory
