"""A rank's process groups. They are its engine's own, so torch's default group stays the user's."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dsa_runtime.parallel import nccl
from dsa_runtime.parallel.collectives import Group, Skipped
from dsa_runtime.parallel.fused import FusedAllReduce
from dsa_runtime.parallel.layout import Layout
from dsa_runtime.parallel.store_group import StoreGroup

LOOPBACK = "127.0.0.1"
ABORT_SECONDS = 10  # that NCCL gets to give its memory back after a loss


class Groups:
    """A rank's groups. Each is None where there is no one to talk to.

    They can be aborted from another thread, even while they join.
    """

    def __init__(self) -> None:
        self.tensor: Group | None = None
        self.cp: Group | None = None  # context-parallel
        self.dp: Group | None = None  # one rank of each data-parallel group
        self.world: StoreGroup | None = None
        self.host: StoreGroup | None = None  # the ranks on this rank's host
        self.fused: FusedAllReduce | None = None
        self.nccl_left_alone: str | None = None  # why NCCL's settings were not changed, if it runs and they were not
        self._aborted = threading.Event()
        self._aborts: list[threading.Thread] = []

    @classmethod
    def skipped(cls, layout: Layout) -> "Groups":
        """Those of a rank that runs alone."""
        groups = cls()
        groups.tensor = Skipped(layout.tp) if layout.tp > 1 else None
        groups.cp = Skipped(layout.cp) if layout.cp > 1 else None
        groups.dp = Skipped(layout.dp) if layout.dp > 1 else None
        return groups

    def __iter__(self) -> Iterator[Group]:
        return (group for group in (self.tensor, self.cp, self.dp) if group is not None)

    def join(self, store: dist.Store, layout: Layout, device: torch.device, timeout_s: float) -> None:
        """Make the groups. All ranks call it together, on GPUs inside `nccl.connecting`."""
        self.world = world = StoreGroup(store, range(layout.ranks), layout.rank, timeout_s, self._aborted)
        hosts = world.all_gather(_host_name())
        self.host = world.subgroup("host", [rank for rank, host in enumerate(hosts) if host == hosts[layout.rank]])
        one_host = self.host.size == world.size
        timeout = timedelta(seconds=timeout_s)

        def new_group(ranks: StoreGroup) -> Group:
            if device.type != "cuda":
                backend = gloo_backend(ranks.store, ranks.rank, ranks.size, timeout, one_host)
                return Group(backend, ranks.rank, ranks.size)
            backend, graph_backend = (
                nccl.new_communicator(dist.PrefixStore(use, ranks.store), ranks.rank, ranks.size, device, timeout)
                for use in ("uncaptured", "captured")
            )
            return Group(backend, ranks.rank, ranks.size, graph_backend)

        if layout.tp > 1:
            self.tensor = new_group(world.subgroup("tensor", layout.tensor_ranks))
        if layout.cp > 1:
            self.cp = new_group(world.subgroup("context", layout.counterparts))
        if layout.dp > 1:
            self.dp = new_group(world.subgroup("data", layout.counterparts))

    def count_calls(self) -> int:
        """The collectives that have been issued, which shows whether this rank still moves."""
        return sum(group.calls for group in self)

    def abort(self) -> None:
        """Release the kernels that wait for a lost rank. NCCL then waits for the graphs to be freed, but we do not."""
        self._aborted.set()
        if (fused := self.fused) is not None:
            fused.kernel.abort()
        for group in self:
            group.aborted = True
            for backend in group.backends:
                thread = threading.Thread(target=backend.abort, daemon=True)
                thread.start()
                self._aborts.append(thread)

    def shut_down(self) -> None:
        """Graphs that hold a collective must be freed first, or NCCL waits for them."""
        if self._aborted.is_set():
            # A thread that came back from C++ while the interpreter exits would end the process in std::terminate.
            deadline = time.monotonic() + ABORT_SECONDS
            for thread in self._aborts:
                thread.join(max(deadline - time.monotonic(), 0))
            return
        for group in self:
            group.shut_down()


def _host_name() -> str:
    """The boot id tells apart machines of one name, and the network namespace containers on one machine."""
    name = socket.gethostname()
    with suppress(OSError):  # a sandbox may hide these
        name += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return name


def gloo_backend(store: dist.Store, rank: int, size: int, timeout: timedelta, one_host: bool) -> Any:
    if not one_host:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._timeout, options._devices = timeout, [dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)]
    return dist.ProcessGroupGloo(store, rank, size, options)
