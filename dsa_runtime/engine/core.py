"""The engine's core: a scheduler and an executor, one step apart. Every front end holds one."""

import time
from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch

from dsa_runtime.engine.executor import Executor, UniProcExecutor
from dsa_runtime.engine.host_copies import POLL_SECONDS, CopyWatcher
from dsa_runtime.engine.multiproc_executor import MultiprocExecutor
from dsa_runtime.engine.preflight import Preflight
from dsa_runtime.engine.startup_report import describe_path, report, report_loaded
from dsa_runtime.engine.workers import RankLost
from dsa_runtime.errors import DsaError
from dsa_runtime.kernels.variants import count_variants
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.runner.capacity import has_host_tier, host_units
from dsa_runtime.runner.host_memory import HostLayout
from dsa_runtime.runner.model_runner import ModelRunner
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.scheduler.cache_manager import KvCacheManager
from dsa_runtime.scheduler.data_parallel import Schedulers
from dsa_runtime.scheduler.messages import EngineCoreRequest, RequestUpdate
from dsa_runtime.scheduler.output import Place, SchedulerOutput
from dsa_runtime.scheduler.scheduler import Scheduler
from dsa_runtime.scheduler.stats import SchedulerStats
from dsa_runtime.speculation.methods import METHODS


class _Launched(NamedTuple):
    """A step that has not been read yet."""

    steps: list[SchedulerOutput]  # by data-parallel group
    pending: PendingStep


class EngineCore:
    """Takes requests, runs steps, and says what became of them. It has no thread and no lock.

    Any thread may call `add_request`, `abort_request` and `stats`, none of which waits for a step. All other methods
    belong to one thread at a time.
    """

    def __init__(self, checked: Preflight) -> None:
        """Start the ranks and load the model. The start-up report goes to standard error."""
        self.config = config = checked.config
        executor = MultiprocExecutor(checked) if config.settings.parallel.processes > 1 else UniProcExecutor(checked)
        self._executor: Executor | None = executor
        self.capacity = executor.capacity
        self.all_reduce = executor.all_reduce
        self.host_layout = HostLayout.of(config, self.capacity) if has_host_tier(config.settings) else None
        self.inputs = replace(checked.inputs, cache_tokens=self.capacity.tokens)
        self._path = describe_path(config, self.capacity, self.host_layout, self.all_reduce)

        # The buffers and graphs outlive whatever mode the caller is in.
        with (
            executor.watching(),
            torch.inference_mode(False),
            torch.autocast(config.execution.device.type, enabled=False),
        ):
            report(self._path)
            streams = executor.load()
            runner = executor.runner
            policy_type = METHODS[config.speculative.method].policy
            self.window_policy = policy_type(config.speculative, runner.round.rows, runner.round.contexts)
            calibration = self.window_policy.calibrate(executor.time_round if runner.placement.can_rehearse else None)
        self._streams = {region: count or "not measured" for region, count in streams.items()}
        self._variants_at_start = count_variants()
        report_loaded(runner, streams, calibration)

        self._stats = SchedulerStats(max_drafts=config.speculative.depth)
        self.schedulers = self._new_schedulers()
        self._in_flight: _Launched | None = None
        self._copies = [CopyWatcher(group) for group in range(len(self.schedulers))]
        self._arrivals: deque[EngineCoreRequest] = deque()
        self._aborts: deque[int] = deque()
        self.admitted: list[int] = []  # the ids of the requests that the latest step took from the queue

    @property
    def executor(self) -> Executor:
        self.require_open()
        assert self._executor is not None
        return self._executor

    @property
    def runner(self) -> ModelRunner:
        """The model runner of rank 0."""
        return self.executor.runner

    @property
    def scheduler(self) -> Scheduler:
        """That of rank 0's data-parallel group, which without `parallel.dp` is the only one."""
        return self.schedulers[0]

    @property
    def has_work(self) -> bool:
        has_requests = any(scheduler.waiting or scheduler.running for scheduler in self.schedulers)
        return bool(self._arrivals) or has_requests or self.schedulers.are_copying

    def require_open(self) -> None:
        if self._executor is None:
            raise DsaError("The engine is closed. Make a new one.")

    def add_request(self, request: EngineCoreRequest) -> None:
        """Queue a request, which joins the running ones at the next step."""
        self.require_open()
        self._arrivals.append(request)

    def abort_request(self, request_id: int) -> None:
        """End a request at the next step, with the tokens that it has by then. One that has ended is left alone."""
        self._aborts.append(request_id)

    def step(self, decode: bool = True, width: int | None = None) -> list[RequestUpdate]:
        """Launch step n + 1, read step n, and return what has become of the requests. If it raises, call `reset`.

        A measurement can leave the round out by `decode`, or give it a `width` in place of the window policy's.
        """
        if self._executor is None:  # a request has arrived just as the engine closed
            return self.reset()
        self._take_arrivals()
        self._note_copies()
        steps = self.schedulers.schedule(decode)
        self._admit(steps)
        self._choose_width(steps, width)
        has_requests = any(step.entries for step in steps)

        with self._executor.watching():
            previous = self._in_flight
            self._in_flight = None
            if has_requests or any(step.copies for step in steps):
                self._in_flight = self._launch(steps)
            if previous is not None:
                self._read(previous)
            # If all requests have ended, no caller may come back for the step that has just been launched.
            if self._in_flight is not None and all(scheduler.have_all_ended for scheduler in self.schedulers):
                self._read(self._in_flight)
                self._in_flight = None
            if not has_requests and self.schedulers.are_copying:
                time.sleep(POLL_SECONDS)
            self._finish_last_copies()
        return self.schedulers.take_updates()

    def reset(self, cause: BaseException | None = None) -> list[RequestUpdate]:
        """Abort every request and start from empty caches. With a `cause`, the requests end in an error."""
        previous = self.schedulers  # which may have been interrupted anywhere, so they schedule and free nothing more
        self.schedulers = self._new_schedulers()
        for scheduler, earlier in zip(self.schedulers, previous, strict=True):
            scheduler.cache.continue_counts(earlier.cache)
        self._in_flight = None
        for watcher in self._copies:
            watcher.forget()
        if self._executor is not None and self.runner.host_copier is not None:
            self.runner.host_copier.wait()  # or they could write to pages that are given out anew
        while self._arrivals:
            previous[0].add_request(self._arrivals.popleft())
        error = None if cause is None else request_error(cause)
        return [update for earlier in previous for update in earlier.abandon(error)]

    def flush_cache(self) -> None:
        """Forget all cached prefixes. Running requests go on, but leave nothing in the cache."""
        for scheduler in self.schedulers:
            scheduler.cache.flush()

    def stats(self) -> dict[str, Any]:
        """docs/interface.md describes each key."""
        groups = [self._group_stats(scheduler) for scheduler in self.schedulers]
        totals = _summed(groups)
        return {
            "path": dict(self._path),
            **totals,
            "waiting": totals["waiting"] + len(self._arrivals),
            "groups": groups,
            **self._stats.report(),
            "windows": self.window_policy.report(),
            "streams": dict(self._streams),
            "late_compilations": count_variants() - self._variants_at_start,
            **self._memory_stats(),
        }

    def rounds_by_tokens(self) -> dict[int, int]:
        """The rounds of single requests so far, by how many tokens they yielded. Any thread may ask."""
        return dict(self._stats.rounds_by_tokens)

    def end_other_ranks(self, cause: str) -> None:
        """End the other ranks at once, in the middle of a step if need be. Any thread may call it."""
        if isinstance(self._executor, MultiprocExecutor):
            self._executor.workers.end(cause)

    def close(self) -> None:
        """End the ranks and give the memory back. The next `step` or `reset` aborts any requests that are left."""
        executor = self._executor
        self._executor = None
        self._in_flight = None
        if executor is None:
            return
        executor.close()
        del executor
        if self.config.execution.device.type == "cuda":
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take_arrivals(self) -> None:
        aborts = [self._aborts.popleft() for _ in range(len(self._aborts))]  # first, as each follows its own arrival
        while self._arrivals:
            self.schedulers.add_request(self._arrivals[0])
            self._arrivals.popleft()  # only now, so that an interrupt loses no request
        for request_id in aborts:
            self.schedulers.abort_request(request_id)

    def _admit(self, steps: list[SchedulerOutput]) -> None:
        """Note a step's new requests. Their grammars are no part of it, since only rank 0 runs those."""
        masks = self.runner.processed.masks
        assert masks is not None
        admitted = []
        for group, step in enumerate(steps):
            for new in step.new_requests:
                request = self.schedulers[group].running[new.entry]
                masks.admit(Place(group, new.entry), request.new_constraint())
                admitted.append(request.id)
        self.admitted = admitted

    def _choose_width(self, steps: list[SchedulerOutput], fixed_width: int | None) -> None:
        """All groups' rounds must have equally many rows."""
        if requests := max(len(step.decode) for step in steps):
            width = fixed_width or self.window_policy.choose_width(requests, max(step.max_seq_len for step in steps))
            for step in steps:
                step.width = width

    def _launch(self, steps: list[SchedulerOutput]) -> _Launched:
        pending = self.executor.launch(steps)
        for watcher, step in zip(self._copies, steps, strict=True):
            if step.copies:
                watcher.add(pending)
        # The statistics count a round once for each group that has requests in it.
        self._stats.graph_launches += pending.graph_launches * sum(bool(step.decode) for step in steps)
        return _Launched(steps, pending)

    def _note_copies(self) -> None:
        for watcher, scheduler in zip(self._copies, self.schedulers, strict=True):
            if scheduler.cache.host is not None:
                watcher.report_finished(self.executor, scheduler.cache.host)

    def _finish_last_copies(self) -> None:
        """Once all requests have ended, no caller may come back for the host tier's copies, which hold pages."""
        schedulers = self.schedulers
        if not schedulers.are_copying:
            return
        while not self._arrivals and all(each.have_all_ended and not each.waiting for each in schedulers):
            self._note_copies()
            steps = schedulers.schedule(decode=True)
            if any(step.copies for step in steps):
                self._launch(steps)
            if not schedulers.are_copying:
                return
            time.sleep(POLL_SECONDS)

    def _read(self, launched: _Launched) -> None:
        outputs = self.executor.wait(launched.pending)
        for (group, entry), cause in outputs[0].failures:
            self.schedulers[group].fail_request(entry, cause)
        for scheduler, step, output in zip(self.schedulers, launched.steps, outputs, strict=True):
            if step.decode:
                unfinished = [not scheduler.running[entry].is_finished for entry in step.decode]
                self.window_policy.observe(step, output, unfinished)
                self.runner.ledger.mark("after warm-up")  # a prefill and a round have now run
            scheduler.update_from_output(step, output)

    def _new_schedulers(self) -> Schedulers:
        return Schedulers([self._new_scheduler() for _ in range(self.config.settings.parallel.running_groups)])

    def _new_scheduler(self) -> Scheduler:
        settings = self.config.settings
        capacity = self.capacity
        on_host = host_units(self.config, capacity)
        return Scheduler(
            KvCacheManager.for_model(
                self.config.shapes, capacity.pages, capacity.snapshots, capacity.sliding_pages, on_host, settings
            ),
            self.config.speculative,
            self._stats,
            max_requests=settings.scheduler.max_requests,
            chunk_tokens=settings.scheduler.chunk_tokens,
            max_context=capacity.max_context,
            chunk_tokens_while_decoding=settings.scheduler.chunk_tokens_while_decoding,
        )

    def _group_stats(self, scheduler: Scheduler) -> dict[str, Any]:
        return {
            "capacity_tokens": self.capacity.tokens,
            "free_tokens": scheduler.cache.available_pages * PAGE,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "prefix_cache": scheduler.cache.report(),
        }

    def _memory_stats(self) -> dict[str, Any]:
        executor = self._executor
        if executor is None:
            return {"memory": {}, "memory_phases": {}, "memory_warnings": []}
        ledger = executor.runner.ledger
        return {
            "memory": dict(ledger.bytes),
            "memory_phases": deepcopy(ledger.phases) | {"steady": ledger.read()},
            "memory_warnings": list(executor.runner.memory_warnings),
        }


def request_error(cause: BaseException) -> Exception:
    """What the caller of a request gets if a step has failed."""
    if isinstance(cause, RankLost):
        return cause
    return RuntimeError(f"A step failed while this request was in the engine: {cause!r}")


def _summed(reports: list[Any]) -> Any:
    """The sum of numbers, or of nested dicts of numbers that have the same keys."""
    if isinstance(reports[0], Mapping):
        return {key: _summed([report[key] for report in reports]) for key in reports[0]}
    return sum(reports)
