"""A front end for the server: it steps an engine's core on a thread of its own, for an event loop to await."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Sequence

from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.output_processor import OutputCollector, OutputProcessor
from dsa_runtime.scheduler.messages import Delta, EngineCoreRequest, RequestUpdate

log = logging.getLogger(__name__)

IDLE_SECONDS = 1.0  # between two looks at the other ranks


class Job:
    """The requests of one call. Their results pile up in the collectors, so a slow reader holds up no one."""

    def __init__(self, collectors: Sequence[OutputCollector]) -> None:
        self.collectors = collectors
        self.changed = asyncio.Event()

    @property
    def is_finished(self) -> bool:
        return all(collector.finish_reason for collector in self.collectors)

    async def deltas(self) -> AsyncIterator[tuple[int, int, list[Delta]]]:
        """A request's number, the deltas that it has given before, and its new ones. It raises a request's error."""
        seen = dict.fromkeys(range(len(self.collectors)), 0)  # by the requests that have more to give
        while seen:
            await self.changed.wait()
            self.changed.clear()
            for number, first in list(seen.items()):
                collector = self.collectors[number]
                new = collector.deltas[first:]
                if not new:
                    continue
                seen[number] += len(new)
                if new[-1].finish_reason:
                    del seen[number]
                    if collector.error is not None:
                        raise collector.error
                yield number, first, new


class AsyncEngine:
    """An engine for an event loop, from which alone it is called.

    Its thread takes requests from the core's queues, and sends back immutable updates. The results are the loop's.
    """

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.failure: Exception | None = None  # once set, no step runs again
        self.jobs: set[Job] = set()  # those that run or wait
        self._jobs_by_request: dict[int, Job] = {}
        self._outputs = OutputProcessor()
        self._has_work = threading.Event()
        self._stopping = False

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._has_work.set()
        self._thread.join()

    @property
    def load(self) -> int:
        """The requests of all open jobs."""
        return sum(len(job.collectors) for job in self.jobs)

    def add(self, requests: Sequence[EngineCoreRequest]) -> Job:
        job = Job([self._outputs.track(request) for request in requests])
        self.jobs.add(job)
        for request in requests:
            self._jobs_by_request[request.id] = job
            self.core.add_request(request)
        self._has_work.set()
        return job

    def abort(self, job: Job) -> None:
        """Abort what is left of a job."""
        for collector in job.collectors:
            if not collector.finish_reason:
                self.core.abort_request(collector.request.id)
                self._has_work.set()

    def abort_all(self) -> None:
        for job in self.jobs:
            self.abort(job)

    def _run(self) -> None:
        """The engine's thread."""
        while not self._stopping:
            self._has_work.wait(IDLE_SECONDS)
            self._has_work.clear()
            try:
                if self.failure is None:
                    self._run_steps()
            except Exception as error:  # the device's state is unknown now, so it is not used again
                log.exception("The engine has failed.")
                self.failure = error
            if self.failure is not None:
                self._send(self.core.reset(self.failure))

    def _run_steps(self) -> None:
        self.core.executor.check_health()
        while not self._stopping and self.core.has_work:
            self._send(self.core.step())

    def _send(self, updates: list[RequestUpdate]) -> None:
        """Once a step for all jobs, since each call from another thread costs the loop a system call."""
        if updates:
            self._loop.call_soon_threadsafe(self._deliver, updates)

    def _deliver(self, updates: list[RequestUpdate]) -> None:
        self._outputs.process(updates)
        for update in updates:
            job = self._jobs_by_request[update.request_id]
            job.changed.set()
            if update.deltas[-1].finish_reason:
                del self._jobs_by_request[update.request_id]
                if job.is_finished:
                    self.jobs.discard(job)
