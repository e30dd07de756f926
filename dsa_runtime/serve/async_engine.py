"""A front end for the server: it steps an engine's core on a thread of its own, for an event loop to await."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.output_processor import OutputCollector, OutputProcessor
from dsa_runtime.engine.workers import RankLost
from dsa_runtime.scheduler.messages import Delta, EngineCoreRequest, RequestUpdate
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.serve.request_metrics import RequestMetrics

log = logging.getLogger(__name__)

IDLE_SECONDS = 1.0  # between two looks at the other ranks
STALL_SECONDS = 45  # after which a step counts as stalled
STOP_SECONDS = 5  # that the last step gets to end, once no call waits for it

Result = TypeVar("Result")


class Job:
    """The requests of one call. Their results pile up in the collectors, so a slow reader holds up no one."""

    def __init__(self, collectors: Sequence[OutputCollector]) -> None:
        self.collectors = collectors
        self.changed = asyncio.Event()
        self.has_begun = asyncio.Event()  # set once each request has its first token, or has ended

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
        self.model_name = core.config.settings.serve.name or core.config.source.name
        self.metrics = RequestMetrics(self.model_name)
        self.failure: Exception | None = None  # once set, no step runs again
        self.jobs: set[Job] = set()  # those that run or wait
        self._open_requests: dict[int, tuple[Job, OutputCollector]] = {}  # by id
        self._outputs = OutputProcessor()
        self._has_work = threading.Event()
        self._tasks: deque[tuple[Callable[[], Any], asyncio.Future[Any]]] = deque()  # to run between two steps
        self._expected_requests = 0
        self._step_began: float | None = None  # None between steps
        self._is_abandoned = False
        self._stopping = False

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the engine's thread. One that is stuck in a step is left behind, and `is_running` then stays true."""
        self._stopping = True
        self._has_work.set()
        self._thread.join(STOP_SECONDS)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_stalled(self) -> bool:
        """Whether the current step has taken `STALL_SECONDS`. It may yet end: it could be compiling a kernel."""
        began = self._step_began
        return began is not None and time.perf_counter() - began > STALL_SECONDS

    @property
    def load(self) -> int:
        """The requests of all open jobs, and those that are expected."""
        return self._expected_requests + sum(len(job.collectors) for job in self.jobs)

    @contextmanager
    def expecting(self, requests: int) -> Iterator[None]:
        """Meanwhile, count requests in the load that have been accepted but cannot start yet."""
        self._expected_requests += requests
        try:
            yield
        finally:
            self._expected_requests -= requests

    def add(self, requests: Sequence[EngineCoreRequest], arrived: float) -> Job:
        """Start a call's requests. `arrived` is when the call reached the server, by `time.perf_counter`."""
        job = Job([self._outputs.track(request) for request in requests])
        self.jobs.add(job)
        for request, collector in zip(requests, job.collectors, strict=True):
            self._open_requests[request.id] = job, collector
            self.metrics.on_queued(request.id, arrived)
            self.core.add_request(request)
        self._has_work.set()
        if self._is_abandoned:  # the call's body was still coming in when the drain ended
            self.abandon_jobs()
        return job

    def abort(self, job: Job) -> None:
        """Abort what is left of a job."""
        for collector in job.collectors:
            if not collector.finish_reason:
                self.core.abort_request(collector.request.id)
                self._has_work.set()

    def abandon_jobs(self) -> None:
        """End all jobs as aborted, and any later one. Unlike `abort`, it waits for no step, since one may hang."""
        self._is_abandoned = True
        for _, future in list(self._tasks):
            _refuse(future)
        for job, collector in list(self._open_requests.values()):
            self.core.abort_request(collector.request.id)
            self._outputs.forget(collector.request.id)
            collector.deltas.add_texts([""], "abort")
            job.changed.set()
            self._end_request(job, collector, time.perf_counter())

    async def flush_cache(self) -> None:
        """Forget all cached prefixes, once the current step has ended."""
        await self.between_steps(self.core.flush_cache)

    def between_steps(self, task: Callable[[], Result]) -> asyncio.Future[Result]:
        """Run a task on the engine's thread, once the current step has ended. It runs even if no one awaits it."""
        future: asyncio.Future[Result] = self._loop.create_future()
        self._tasks.append((task, future))
        self._has_work.set()
        if self._is_abandoned:
            _refuse(future)
        return future

    def _run(self) -> None:
        """The engine's thread."""
        while not self._stopping:
            self._has_work.wait(IDLE_SECONDS)
            self._has_work.clear()
            try:
                if self.failure is None:
                    self._run_steps()
            except Exception as error:  # the device's state is unknown now, so it is not used again
                log.error("The engine has failed: %s", error, exc_info=not isinstance(error, RankLost))
                self.failure = error
            if self.failure is not None:
                self._send(self.core.reset(self.failure))
                while self._tasks:
                    self._call_in_loop(_refuse, self._tasks.popleft()[1])

    def _run_steps(self) -> None:
        self.core.executor.check_health()
        self._run_tasks()
        while not self._stopping and self.core.has_work:
            self._step()
            self._run_tasks()

    def _step(self) -> None:
        began = self._step_began = time.perf_counter()
        try:
            updates = self.core.step()
        finally:
            self._step_began = None
        if self.core.admitted:
            self._call_in_loop(self.metrics.on_scheduled, self.core.admitted, began)
        self._send(updates)

    def _run_tasks(self) -> None:
        """Only those that are there now, so that a stream of them cannot keep the next step from running."""
        for _ in range(len(self._tasks)):
            task, future = self._tasks[0]
            result = task()
            self._tasks.popleft()  # only now, so that a task that fails is refused with the rest
            self._call_in_loop(_resolve, future, result)

    def _send(self, updates: list[RequestUpdate]) -> None:
        """Once a step for all jobs, since each call from another thread costs the loop a system call."""
        if updates:
            self._call_in_loop(self._deliver, updates, time.perf_counter())

    def _call_in_loop(self, function: Callable[..., None], *arguments: object) -> None:
        if not self._stopping:  # a step may outlast the loop
            self._loop.call_soon_threadsafe(function, *arguments)

    def _deliver(self, updates: list[RequestUpdate], now: float) -> None:
        self._outputs.process(updates)
        for update in updates:
            if update.request_id not in self._open_requests:  # it was abandoned
                continue
            job, collector = self._open_requests[update.request_id]
            job.changed.set()
            if not job.has_begun.is_set() and all(each.deltas for each in job.collectors):
                job.has_begun.set()
            if update.samples:
                self.metrics.on_tokens(collector, now)
            if collector.finish_reason:
                self._end_request(job, collector, now)

    def _end_request(self, job: Job, collector: OutputCollector, now: float) -> None:
        del self._open_requests[collector.request.id]
        self.metrics.on_ended(collector, now)
        if job.is_finished:
            self.jobs.discard(job)


def _resolve(future: asyncio.Future[Result], result: Result) -> None:
    if not future.done():
        future.set_result(result)


def _refuse(future: asyncio.Future[Any]) -> None:
    if not future.done():
        future.set_exception(Refusal(503, "The engine has failed, or the server is shutting down."))
        future.exception()  # or asyncio would log each one that no one awaits
