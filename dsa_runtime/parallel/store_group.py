"""Small exchanges between ranks' hosts at start-up. They go through the store, and need no GPU."""

import json
import threading
import time
from collections.abc import Sequence
from itertools import count
from typing import Any

import torch.distributed as dist

from dsa_runtime.errors import DsaError

POLL_SECONDS = 0.002


class StoreGroup:
    """All its ranks make the same calls, in the same order."""

    def __init__(
        self, store: dist.Store, members: Sequence[int], rank: int, timeout_s: float, aborted: threading.Event
    ) -> None:
        """`members` and `rank` are ranks of the engine. A wait ends in an error once `aborted` is set."""
        self.members, self.size = list(members), len(members)
        self.rank = self.members.index(rank)
        self.store = store
        self._timeout_s, self._aborted = timeout_s, aborted
        self._calls = count()

    def subgroup(self, name: str, members: Sequence[int]) -> "StoreGroup":
        store = dist.PrefixStore(f"{name} {members[0]}", self.store)
        return StoreGroup(store, members, self.members[self.rank], self._timeout_s, self._aborted)

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, through JSON."""
        call = next(self._calls)
        keys = [f"call {call} of rank {member}" for member in self.members]
        self.store.set(keys[self.rank], json.dumps(value))
        deadline = time.monotonic() + self._timeout_s
        for member, key in zip(self.members, keys, strict=True):
            while not self.store.check([key]):
                if self._aborted.wait(POLL_SECONDS):
                    raise RuntimeError("The wait for the other ranks was aborted.")
                if time.monotonic() > deadline:
                    raise DsaError(f"Rank {member} did not answer within parallel.timeout_s={self._timeout_s:g}.")
        return [json.loads(found) for found in self.store.multi_get(keys)]

    def barrier(self) -> None:
        self.all_gather(None)

    def first_complaint(self, complaint: str | None) -> str | None:
        """The lowest rank's complaint, if any has one. All ranks can then act alike."""
        return next(filter(None, self.all_gather(complaint)), None)
