"""How the scheduler learns that the host tier's copies have ended: every rank must have finished them."""

import time
from collections import deque
from concurrent.futures import Future

from dsa_runtime.engine.executor import Executor
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.scheduler.host_tier import HostTier

GLANCE_SECONDS = 2e-4  # between two looks at the copies, while nothing else can run


class CopyWatcher:
    """The steps whose copies are under way, oldest first."""

    def __init__(self) -> None:
        self._under_way: deque[Future[None]] = deque()  # rank 0's
        self._finished_steps = 0

    def add(self, pending: PendingStep) -> None:
        if pending.copies is not None:
            self._under_way.append(pending.copies)

    def forget(self) -> None:
        """After a reset, the host tier's new books know nothing of the copies under way."""
        self._finished_steps += len(self._under_way)
        self._under_way.clear()

    def report_finished(self, executor: Executor, host: HostTier) -> None:
        """Tell the host tier's books of the copies that have ended. It raises the error of one that has failed."""
        while not executor.have_others_copied(self._finished_steps):  # forgotten ones may still write to any page
            time.sleep(GLANCE_SECONDS)
        while self._under_way and self._under_way[0].done() and executor.have_others_copied(self._finished_steps + 1):
            self._under_way.popleft().result()
            self._finished_steps += 1
            host.finish_oldest_copies()
