"""Records a workload in this process: through CUPTI on a GPU, and by the clock on a CPU."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch.profiler import record_function

from dsa_runtime.errors import DsaError
from dsa_runtime.graphs.ranges import redirected
from dsa_runtime.graphs.streams import trace
from dsa_runtime.tools.profile.timeline import Range, Span, Timeline, open_at
from dsa_runtime.tools.profile.workload import Workload

Event = dict[str, Any]


class Launch(NamedTuple):
    """A kernel, and the ranges that were open when the host launched it."""

    kernel: str
    ranges: tuple[str, ...]


def _of(events: list[Event], *categories: str) -> list[Event]:
    return sorted((event for event in events if event.get("cat") in categories), key=lambda event: event["ts"])


def _launches_by_call(workload: Workload) -> list[list[Launch]]:
    """The launches of one step: all of them, and then those of each call of a region.

    Ranges do not fire in a replay. So the step runs uncaptured, which launches what the captures recorded.
    """
    core = workload.driver.core

    def step() -> None:
        workload.run(1)
        core.runner.transfer([], [(0, 0, 0)])  # as padding, since not every step has a transfer

    try:
        with core.executor.uncaptured(), redirected(record_function):
            events = trace(step, host=True)
    except torch.OutOfMemoryError as error:
        raise DsaError("A profile needs room to run a step outside its graphs. Lower cache.tokens.") from error
    ranges = [Range(e["name"], e["ts"], e["ts"] + e["dur"]) for e in _of(events, "user_annotation")]
    launched = {event["args"]["correlation"]: event["ts"] for event in _of(events, "cuda_runtime", "cuda_driver")}
    kernels = [kernel for kernel in _of(events, "kernel") if kernel["args"]["correlation"] in launched]
    times = [launched[kernel["args"]["correlation"]] for kernel in kernels]
    launches = [Launch(kernel["name"], names) for kernel, names in zip(kernels, open_at(ranges, times), strict=True)]

    regions = {region.name for region in core.runner.regions}
    by_call = [
        [launch for launch, at in zip(launches, times, strict=True) if call.start <= at < call.end]
        for call in ranges
        if call.name in regions
    ]
    return [launches, *by_call]


def ranges_of_kernels(kernels: Sequence[str], launches: Sequence[Launch]) -> list[tuple[str, ...]]:
    """A kernel's nth run has the ranges of its nth launch. After the last launch, the count begins again."""
    known = defaultdict(list)
    for launch in launches:
        known[launch.kernel].append(launch.ranges)
    in_turn = {kernel: cycle(ranges) for kernel, ranges in known.items()}
    return [next(in_turn[kernel]) if kernel in in_turn else () for kernel in kernels]


def most_alike(kernels: Sequence[str], calls: Sequence[list[Launch]]) -> list[Launch]:
    """The call that a replay repeats. CUPTI may have lost a record of either."""
    replayed = Counter(kernels)

    def differences(call: list[Launch]) -> int:
        launched = Counter(launch.kernel for launch in call)
        return (replayed - launched).total() + (launched - replayed).total()

    return min(calls, key=differences)


def record_gpu(workload: Workload) -> Timeline:
    events = trace(lambda: workload.run(workload.steps))
    if not (kernels := _of(events, "kernel")):
        raise DsaError("CUPTI saw no kernel. It serves one profiler at a time, so run this outside any other.")
    whole_step, *calls = _launches_by_call(workload)
    graphs = {event["args"]["correlation"] for event in events if "GraphLaunch" in event["name"]}
    by_replay: dict[int | None, list[Event]] = defaultdict(list)  # under None, the kernels that no graph launched
    for kernel in kernels:
        correlation = kernel["args"]["correlation"]
        by_replay[correlation if correlation in graphs else None].append(kernel)

    spans: list[Span] = []
    replays = []
    for replay, its_kernels in by_replay.items():
        names = [kernel["name"] for kernel in its_kernels]
        launches = whole_step if replay is None else most_alike(names, calls)
        spans += map(_span, its_kernels, ranges_of_kernels(names, launches))
        replays += [replay] * len(its_kernels)
    spans += [_span(copy, ()) for copy in _of(events, "gpu_memcpy", "gpu_memset")]
    return Timeline.of_launches(spans, replays, workload.steps, workload.config.speculative.depth > 0)


def _span(event: Event, ranges: tuple[str, ...]) -> Span:
    end = event["ts"] + event["dur"]
    return Span(event["name"], ranges, event["ts"], end, event["args"]["stream"], is_kernel=event["cat"] == "kernel")


def record_cpu(workload: Workload) -> Timeline:
    """A span is the time between one range's start or end and the next."""
    spans: list[Span] = []
    names: list[str] = []
    last = time.perf_counter() * 1e6

    def cut() -> None:
        nonlocal last
        start = last
        last = time.perf_counter() * 1e6
        spans.append(Span(names[-1] if names else "host", tuple(names), start, last, is_kernel=False))

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        cut()
        names.append(name)
        yield
        cut()
        names.pop()

    with redirected(timed):
        workload.run(workload.steps)
    cut()
    return Timeline(spans, workload.steps, workload.config.speculative.depth > 0)
