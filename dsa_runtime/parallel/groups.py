"""A rank's process groups. They are its engine's own, so torch's default group stays the user's."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dsa_runtime.parallel import nccl
from dsa_runtime.parallel.collectives import Group, Skipped
from dsa_runtime.parallel.layout import Layout

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Groups:
    """None where there is no one to talk to."""

    tensor: Group | None = None
    context: Group | None = None
    nccl_left_alone: str | None = None  # why NCCL's settings were not changed, if it runs and they were not

    def __iter__(self) -> Iterator[Group]:
        return (group for group in (self.tensor, self.context) if group is not None)

    def abort(self) -> None:
        """Releases the kernels that wait for a lost rank. NCCL then waits for the graphs to be freed, but we do not."""
        for group in self:
            for backend in group.backends:
                threading.Thread(target=backend.abort, daemon=True).start()

    def shut_down(self) -> None:
        """Graphs that hold a collective must be freed first, or NCCL waits for them."""
        for group in self:
            for backend in group.backends:
                backend.shutdown()


def _members(layout: Layout) -> dict[str, range]:
    within = layout.rank % layout.tp
    context = range(within, layout.ranks, layout.tp)
    found = {"tensor": range(layout.rank - within, layout.rank - within + layout.tp), "context": context}
    return {name: members for name, members in found.items() if len(members) > 1}


def skipped_groups(layout: Layout) -> Groups:
    groups = {name: Skipped(len(members)) for name, members in _members(layout).items()}
    return Groups(groups.get("tensor"), groups.get("context"))


def join_groups(store: dist.Store, layout: Layout, device: torch.device, timeout: timedelta, local: bool) -> Groups:
    """All ranks call it together. `local` says that they share a host."""
    groups, on_gpu = {}, device.type == "cuda"
    left_alone = nccl.why_settings_are_the_users() if on_gpu else None
    for name, members in _members(layout).items():
        own, rank = dist.PrefixStore(f"{name} {members.start}", store), members.index(layout.rank)
        backend = new_backend(own, rank, len(members), device, timeout, local)
        for_graphs = dist.PrefixStore("graphs", own)
        graph_backend = new_backend(for_graphs, rank, len(members), device, timeout, local) if on_gpu else None
        groups[name] = Group(backend, rank, len(members), graph_backend)
    return Groups(groups.get("tensor"), groups.get("context"), left_alone)


def new_backend(store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta, local: bool) -> Any:
    if device.type == "cuda":
        return nccl.new_communicator(store, rank, size, device, timeout)
    if not local:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._timeout, options._devices = timeout, [dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)]
    return dist.ProcessGroupGloo(store, rank, size, options)
