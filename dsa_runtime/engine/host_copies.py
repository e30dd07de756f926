"""How a scheduler learns that the host tier's copies have ended: every rank of its group must have finished them."""

import time
from collections import deque
from concurrent.futures import Future

from dsa_runtime.engine.executor import Executor
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.scheduler.host_tier import HostTier

POLL_SECONDS = 2e-4  # between two looks at the copies, while nothing else can run


class CopyWatcher:
    """One data-parallel group's steps whose copies are under way, oldest first."""

    def __init__(self, group: int) -> None:
        self.group = group
        self._under_way: deque[Future[None] | None] = deque()  # rank 0's part of each, if it is in the group
        self._finished_steps = 0

    def add(self, pending: PendingStep) -> None:
        """Note a step in which the group has copies."""
        self._under_way.append(pending.copies if self.group == 0 else None)

    def forget(self) -> None:
        """After a reset, the new host tier knows nothing of the copies under way."""
        self._finished_steps += len(self._under_way)
        self._under_way.clear()

    def report_finished(self, executor: Executor, host: HostTier) -> None:
        """Tell the host tier of the copies that have ended. It raises the error of one that has failed."""
        while not executor.have_others_copied(self.group, self._finished_steps):
            time.sleep(POLL_SECONDS)  # forgotten copies may still write to any page
        while self._under_way and self._has_oldest_ended(executor):
            if (own := self._under_way.popleft()) is not None:
                own.result()
            self._finished_steps += 1
            host.finish_oldest_copies()

    def _has_oldest_ended(self, executor: Executor) -> bool:
        own = self._under_way[0]
        return (own is None or own.done()) and executor.have_others_copied(self.group, self._finished_steps + 1)
