"""An engine on a thread of its own, whose requests an event loop can await."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Sequence

from dsa_runtime.scheduler.request import Delta, Request
from dsa_runtime.tools.stepper import Stepper

log = logging.getLogger(__name__)

IDLE_SECONDS = 1.0  # between two looks at the other ranks


class Job:
    """The requests of one call. The engine only appends to them, so a slow reader holds up no one."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests, self.changed = requests, asyncio.Event()

    async def deltas(self) -> AsyncIterator[tuple[int, int, list[Delta]]]:
        """A request's number, the deltas that it has given before, and its new ones. It raises a request's error."""
        seen = dict.fromkeys(range(len(self.requests)), 0)
        while seen:
            await self.changed.wait()
            self.changed.clear()
            for number, first in list(seen.items()):
                if new := (request := self.requests[number]).deltas[first:]:
                    seen[number] += len(new)
                    if new[-1].finish_reason:
                        del seen[number]
                        if request.error is not None:
                            raise request.error
                    yield number, first, new


class Pump(Stepper):
    """Between `begin` and `end`, call it only from the loop."""

    failure: Exception | None = None

    def begin(self) -> None:
        self.jobs: dict[Job, int] = {}  # those that run or wait, with their deltas so far
        self._loop, self._work, self._ending = asyncio.get_running_loop(), threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ending = True
        self._work.set()
        self._thread.join()

    @property
    def load(self) -> int:
        return sum(len(job.requests) for job in self.jobs)

    def add(self, requests: list[Request]) -> Job:
        self.jobs[job := Job(requests)] = 0
        self._enqueue(requests)
        self._work.set()
        return job

    def drop(self, job: Job) -> None:
        """Abort what is left of it."""
        if unfinished := [request for request in job.requests if not request.finish_reason]:
            self._aborts.extend(unfinished)
            self._work.set()

    def drop_all(self) -> None:
        for job in self.jobs:
            self.drop(job)

    def _run(self) -> None:
        while not self._ending:
            self._work.wait(IDLE_SECONDS)
            self._work.clear()
            try:
                if self.failure is None:
                    self._steps()
            except Exception as error:  # the device's state is unknown now, so it is not used again
                log.exception("The engine has failed.")
                self.failure = error
            if self.failure is not None:
                self._reset(self.failure)
                self._loop.call_soon_threadsafe(self._announce)

    def _steps(self) -> None:
        assert self._ranks is not None
        self._ranks.check()
        while not self._ending and (self._arrivals or self._scheduler.waiting or self._scheduler.running):
            self._step()
            self._loop.call_soon_threadsafe(self._announce)

    def _announce(self) -> None:
        """Once a step for all jobs, since each call from another thread costs the loop a system call."""
        for job, known in list(self.jobs.items()):
            ended = all(request.finish_reason for request in job.requests)
            self.jobs[job] = count = sum(len(request.deltas) for request in job.requests)
            if count > known:
                job.changed.set()
            if ended:
                del self.jobs[job]
