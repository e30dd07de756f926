"""The public engine."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

import torch

from dsa_runtime.config.compose import compose, parse
from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.engine.calibration import calibrate
from dsa_runtime.engine.flight import Flight
from dsa_runtime.engine.intake import Prompt
from dsa_runtime.engine.ranks import OneRank, start_ranks
from dsa_runtime.engine.setup import Setup
from dsa_runtime.engine.tally import Tally
from dsa_runtime.engine.worker import follow
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.parallel.crew import RankLost
from dsa_runtime.parallel.nccl import excess_streams_warning
from dsa_runtime.runner.model_runner import ModelRunner
from dsa_runtime.scheduler.cache_manager import Pages
from dsa_runtime.scheduler.request import Delta, Output, Request
from dsa_runtime.scheduler.scheduler import Scheduler
from dsa_runtime.scheduler.sliding_window import WindowPages
from dsa_runtime.scheduler.snapshots import Checkpoints


class Generation:
    """A submitted request. Iterating over it streams its deltas, from the first. Leaving `with` aborts it."""

    def __init__(self, engine: "Engine", request: Request) -> None:
        self._engine, self._request = engine, request

    def __iter__(self) -> Iterator[Delta]:
        deltas, seen = self._request.deltas, 0
        while not (seen and deltas[seen - 1].finish_reason):
            self._engine._run_until(lambda: len(deltas) > seen)  # noqa: B023, called before `seen` changes
            if deltas[seen].finish_reason and self._request.error:
                raise self._request.error
            yield deltas[seen]
            seen += 1

    def result(self) -> Output:
        """Wait for the request to end."""
        self._engine._run_until(lambda: self._request.finish_reason is not None)
        if self._request.error:
            raise self._request.error
        return self._request.output()

    def abort(self) -> None:
        """End the request with the tokens that it has so far. Does nothing if it has ended."""
        self._engine._abort([self._request])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()


class Engine:
    """Generates text from one model.

    It has no thread of its own: whichever caller waits for a result runs the steps, for all requests. Every method may
    be called from any thread.
    """

    def __init__(self, config: Mapping[Any, Any] | Setup | None = None) -> None:
        """`config` is a whole or partial tree of settings, as a dict or a DictConfig."""
        config = {} if config is None else config
        if not isinstance(config, Setup) and follow(parse(config)):
            raise SystemExit(0)  # the program goes on in rank 0 alone
        self._setup = setup = config if isinstance(config, Setup) else Setup(config)
        self._ranks: OneRank | None = start_ranks(setup)
        self._all_reduce = self._ranks.all_reduce
        with self._ranks.watching():
            for key, value in self._path().items():
                print(f"{key:<9}{value}", file=sys.stderr)
            # The buffers and graphs outlive whatever mode the caller is in.
            with torch.inference_mode(False), torch.autocast(setup.execution.device.type, enabled=False):
                self._ranks.load()
                # The layer split's rounds go by the pages that real requests occupy, so it learns from those alone.
                seconds = 0 if setup.layout.layer_split else setup.window.calibration_s or 0
                self._budget = calibrate(self._ranks, seconds) if setup.window.calibrates else None
        runner = self._ranks.runner
        self._streams = {name: count or "not measured" for name, count in self._ranks.streams.items()}
        if setup.execution.captured:
            print(f"streams  {self._streams['round']} in a round", file=sys.stderr)
        if (self._ranks.streams["round"] or 0) > (bound := setup.settings.graphs.max_streams):
            print(f"warning  {excess_streams_warning(bound, runner.groups.nccl_left_alone)}", file=sys.stderr)
        if self._budget is not None:
            print(f"budget   {len(self._budget.measured)} of {len(self._budget.cells())} rounds timed", file=sys.stderr)
        for warning in runner.memory_warnings:
            print(f"memory   {warning}", file=sys.stderr)
        self._scheduler = self._new_scheduler()
        self._flight: Flight | None = None
        self._tally = Tally(setup.window)
        self._lock = threading.Lock()
        # Other threads only append to these, so they never wait for a step.
        self._arrivals: deque[Request] = deque()
        self._aborts: deque[Request] = deque()

    @property
    def _runner(self) -> ModelRunner | None:
        return None if (ranks := self._ranks) is None else ranks.runner

    @classmethod
    def from_overrides(cls, overrides: Sequence[str] = ()) -> Self:
        return cls(compose(overrides))

    def generate(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        namespace: str | None = None,
    ) -> list[Output]:
        """An output for each prompt, in order. If any prompt is refused, none runs."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise DsaError("generate takes a list of prompts. Put a single prompt in a list.")
        prompts = list(prompts)
        each: Sequence[SamplingParams | None] = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise DsaError(
                f"generate got {len(prompts)} prompts and {len(each)} SamplingParams. Give one, or one each."
            )
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            with blame(f"prompts[{index}]"):
                requests.append(self._setup.request(prompt, own, namespace))
        generations = self._enqueue(requests)
        try:
            return [generation.result() for generation in generations]
        except BaseException:
            self._abort(requests)
            raise

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, *, namespace: str | None = None
    ) -> Generation:
        """Queue a request, which joins the running ones at the next step."""
        return self._enqueue([self._setup.request(prompt, params, namespace)])[0]

    def flush_cache(self) -> None:
        """Forget all cached prefixes. Running requests go on, but leave nothing in the cache."""
        with self._lock:
            self._scheduler.pages.flush()

    def stats(self) -> dict[str, Any]:
        scheduler, runner, capacity = self._scheduler, self._runner, self._setup.capacity
        return {
            "path": self._path(),
            "capacity_tokens": capacity.tokens,
            "free_tokens": capacity.tokens * scheduler.pages.available // capacity.pages,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + len(self._arrivals),
            "preemptions": scheduler.preemptions,
            **self._tally.report(),
            "prefix_cache": scheduler.pages.report(),
            "streams": dict(self._streams),
            "memory": {} if runner is None else dict(runner.ledger.bytes),
            "memory_phases": {}
            if runner is None
            else deepcopy(runner.ledger.phases) | {"steady": runner.ledger.read()},
            "memory_warnings": [] if runner is None else list(runner.memory_warnings),
        }

    def close(self) -> None:
        """Abort all requests and give the memory back."""
        with self._lock:
            ranks, self._ranks = self._ranks, None
            if ranks is not None:
                self._reset()
                ranks.close()
                del ranks
                if self._setup.execution.device.type == "cuda":
                    torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _path(self) -> dict[str, str]:
        return self._setup.summary() | ({} if self._all_reduce is None else {"reduce": self._all_reduce.description})

    def _new_scheduler(self) -> Scheduler:
        limits, capacity, window = self._setup.settings.scheduler, self._setup.capacity, self._setup.window
        checkpoints = None if self._setup.source.shapes.kda is None else Checkpoints(capacity.checkpoints)
        drafter, sliding = self._setup.source.shapes.drafter, None
        if drafter is not None and drafter.window:
            sliding = WindowPages(capacity.window_pages, drafter.window, 1 + limits.max_requests)
        pages = Pages(capacity.pages, self._setup.settings.cache.prefix, window.uses_mtp, checkpoints, sliding)
        return Scheduler(pages, limits.max_requests, limits.chunk_tokens, capacity.max_context, window)

    def _enqueue(self, requests: list[Request]) -> list[Generation]:
        if self._ranks is None:
            raise DsaError("The engine is closed. Make a new one.")
        self._arrivals.extend(requests)
        return [Generation(self, request) for request in requests]

    def _abort(self, requests: list[Request]) -> None:
        self._aborts.extend(requests)
        self._run_until(lambda: all(request.finish_reason for request in requests))

    def _run_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            # The timeout lets this thread see a result that another one's steps have produced.
            if self._lock.acquire(timeout=0.002):
                try:
                    if not ready():
                        self._step()
                except BaseException as cause:  # Ctrl-C included: a half-made step cannot be resumed
                    self._reset(cause)
                    raise
                finally:
                    self._lock.release()

    def _step(self) -> None:
        """Launch step n + 1, then read step n."""
        scheduler, ranks = self._scheduler, self._ranks
        if ranks is None:  # a request that arrived just as the engine closed
            return self._reset()
        aborts = [self._aborts.popleft() for _ in range(len(self._aborts))]  # first, as each follows its own arrival
        while self._arrivals:
            scheduler.waiting.append(self._arrivals[0])
            self._arrivals.popleft()
        for request in aborts:
            scheduler.abort(request)
        scheduler.retire()
        plan = scheduler.plan()
        if plan.decode and (widths := self._setup.window.widths):
            plan.width = widths[0] if self._budget is None else self._budget.choose(len(plan.decode), plan.context)
        with ranks.watching():
            previous, self._flight = self._flight, ranks.launch(plan) if plan.requests else None
            self._tally.count_launch(plan, ranks.runner.round.launches)
            self._land(ranks, previous)
            if all(request.finish_reason for request in scheduler.running):  # no caller may come back for this step
                previous, self._flight = self._flight, None
                self._land(ranks, previous)

    def _land(self, ranks: OneRank, flight: Flight | None) -> None:
        if flight is not None:
            ranks.wait(flight.results)
            flight.land(self._tally)
            if self._budget is not None and (forecast := flight.results.forecast) is not None:
                plan = flight.plan
                self._budget.observe(plan.context, plan.width, forecast.survival.numpy(), forecast.stopwatch.seconds)
            if flight.plan.decode:  # a prefill and a round have now run
                ranks.runner.ledger.mark("after warm-up")
            self._scheduler.landed(flight.plan)
            self._scheduler.retire()

    def _reset(self, cause: BaseException | None = None) -> None:
        """Abort every request and start from empty pools. With a cause, their callers get an error."""
        old, self._scheduler, self._flight = self._scheduler, self._new_scheduler(), None
        self._scheduler.preemptions = old.preemptions
        self._scheduler.pages.keep_counts(old.pages)
        for request in (*old.running, *old.waiting, *(self._arrivals.popleft() for _ in range(len(self._arrivals)))):
            failure = RuntimeError(f"A step failed while this request was in the engine: {cause!r}")
            request.abort(cause if isinstance(cause, RankLost | None) else failure)
