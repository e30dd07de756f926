"""A rank's process groups. They are its engine's own, so torch's default group stays the user's."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dsa_runtime.parallel.collectives import Group, Skipped
from dsa_runtime.parallel.layout import Layout

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Groups:
    """None where there is no one to talk to."""

    tensor: Group | None = None
    context: Group | None = None
    fetch: Group | None = None  # the context ranks again, since fetches run beside their other collectives

    def __iter__(self) -> Iterator[Group]:
        return (group for group in (self.tensor, self.context, self.fetch) if group is not None)

    def abort(self) -> None:
        """Releases the kernels that wait for a lost rank. NCCL then waits for the graphs to be freed, but we do not."""
        for group in self:
            threading.Thread(target=group.backend.abort, daemon=True).start()

    def shut_down(self) -> None:
        """Graphs that hold a collective must be freed first, or NCCL waits for them."""
        for group in self:
            group.backend.shutdown()


def _members(layout: Layout) -> dict[str, range]:
    within = layout.rank % layout.tp
    context = range(within, layout.ranks, layout.tp)
    found = {"tensor": range(layout.rank - within, layout.rank - within + layout.tp), "context": context}
    found |= {"fetch": context} if layout.layer_split else {}
    return {name: members for name, members in found.items() if len(members) > 1}


def skipped_groups(layout: Layout) -> Groups:
    return Groups(**{name: Skipped(len(members)) for name, members in _members(layout).items()})


def join_groups(store: dist.Store, layout: Layout, device: torch.device, timeout: timedelta, local: bool) -> Groups:
    """All ranks call it together. `local` says that they share a host."""
    groups = {}
    for name, members in _members(layout).items():
        own, rank = dist.PrefixStore(f"{name} {members.start}", store), members.index(layout.rank)
        groups[name] = Group(new_backend(own, rank, len(members), device, timeout, local), rank, len(members))
    return Groups(**groups)


def new_backend(store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta, local: bool) -> Any:
    if device.type == "cuda":
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        backend = dist.ProcessGroupNCCL(store, rank, size, options)
        backend.eager_connect_single_device(device)  # now, while every rank is known to be alive
        return backend
    if not local:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._timeout, options._devices = timeout, [dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)]
    return dist.ProcessGroupGloo(store, rank, size, options)
