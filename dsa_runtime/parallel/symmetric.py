"""A buffer on each of a host's GPUs that all of them can write, from torch's symmetric memory."""

import re
import time
import uuid
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from dsa_runtime.parallel.store_group import POLL_SECONDS, StoreGroup

# torch would also set up multicast, which fails on some hosts, and which the fused all-reduce does not use.
VARIABLES = {"TORCH_SYMM_MEM_DISABLE_MULTICAST": "1"}
PATIENCE_SECONDS = 30
PEER_IS_LATE = "another rank did not share its buffer"


class SymmetricBuffers(NamedTuple):
    addresses: list[int]  # by rank, as this rank's GPU sees them
    local: Tensor
    handle: Any  # keeps the other ranks' buffers mapped


class _RenumberedStore(dist.Store):
    """Counts the exchanges of one rendezvous from zero.

    torch puts a running number into its keys, and keeps one counter for the whole process. So the rank 0 of a second
    engine, whose workers are new, would wait for keys that they never set.
    """

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store = store
        self._numbers: dict[str, int] = {}

    def _key(self, key: str) -> str:
        return re.sub(r"\d+", lambda found: str(self._numbers.setdefault(found[0], len(self._numbers))), key, count=1)

    def set(self, key: str, value: Any) -> None:
        self._store.set(self._key(key), value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(self._key(key))

    def add(self, key: str, value: int) -> int:
        return self._store.add(self._key(key), value)

    def check(self, keys: list[str]) -> bool:
        return self._store.check([self._key(key) for key in keys])

    def wait(self, keys: list[str], *timeout: timedelta) -> None:
        """The ranks begin together, so one that is this late has failed, and will say why."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise RuntimeError(PEER_IS_LATE)
            time.sleep(POLL_SECONDS)


def allocate(words: int, fill: int, device: torch.device) -> Tensor:
    """This rank's int32 buffer. It involves no other rank."""
    local = c10d._SymmetricMemory.empty_strided_p2p((words,), (1,), torch.int32, device)
    local.fill_(fill)
    torch.cuda.synchronize(device)
    return local


def rendezvous(local: Tensor, ranks: StoreGroup) -> SymmetricBuffers:
    """All of `ranks` call it together. torch finds them by a process group's name, so they get one for the while."""
    store = _RenumberedStore(dist.PrefixStore("symmetric memory", ranks.store))
    name = f"dsa_runtime {uuid.uuid4()}"
    group = dist.ProcessGroup(store, ranks.rank, ranks.size)
    c10d._register_process_group(name, group)  # type: ignore[arg-type]
    try:
        handle = c10d._SymmetricMemory.rendezvous(local, name)
    finally:
        c10d._unregister_process_group(name)  # type: ignore[arg-type]
    return SymmetricBuffers(list(handle.buffer_ptrs), local, handle)
