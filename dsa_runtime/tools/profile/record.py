"""Records a workload in this process: through CUPTI on a GPU, and by the clock on a CPU."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.profiler import record_function

from dsa_runtime.errors import DsaError
from dsa_runtime.graphs.ranges import redirected
from dsa_runtime.graphs.streams import trace
from dsa_runtime.tools.profile.timeline import Range, Span, Timeline, open_at
from dsa_runtime.tools.profile.workload import Workload

Event = dict[str, Any]


def _of(events: list[Event], *categories: str) -> list[Event]:
    return sorted((event for event in events if event.get("cat") in categories), key=lambda event: event["ts"])


def _ranges_by_kernel(workload: Workload) -> dict[str, list[tuple[str, ...]]]:
    """For each kernel's name, the ranges around its launches in one step.

    Ranges do not fire in a replay. So the step runs uncaptured, which launches what the capture recorded.
    """
    core = workload.driver.core

    def step() -> None:
        workload.run(1)
        core.runner.transfer([], [(0, 0, 0)])  # as padding, since not every step has a transfer

    with core.executor.uncaptured(), redirected(record_function):
        events = trace(step, host=True)
    ranges = [Range(e["name"], e["ts"], e["ts"] + e["dur"]) for e in _of(events, "user_annotation")]
    launched = {event["args"]["correlation"]: event["ts"] for event in _of(events, "cuda_runtime", "cuda_driver")}
    kernels = [kernel for kernel in _of(events, "kernel") if kernel["args"]["correlation"] in launched]
    found = defaultdict(list)
    for kernel, names in zip(
        kernels, open_at(ranges, [launched[k["args"]["correlation"]] for k in kernels]), strict=True
    ):
        found[kernel["name"]].append(names)
    return found


def record_gpu(workload: Workload) -> Timeline:
    events = trace(lambda: workload.run(workload.steps))
    if not (kernels := _of(events, "kernel")):
        raise DsaError("CUPTI saw no kernel. It serves one profiler at a time, so run this outside any other.")
    known = _ranges_by_kernel(workload)
    graphs = {event["args"]["correlation"] for event in events if "GraphLaunch" in event["name"]}
    seen = Counter[tuple[int | None, str]]()
    spans = []
    for event in (*kernels, *_of(events, "gpu_memcpy", "gpu_memset")):
        name = event["name"]
        # A kernel's nth launch in a replay is its nth when uncaptured. Each replay is counted from its start, so that a
        # record which CUPTI has lost misplaces nothing in the replays after it.
        replay = event["args"]["correlation"] if event["args"]["correlation"] in graphs else None
        launches = known.get(name) or [()]
        ranges = launches[seen[replay, name] % len(launches)]
        is_kernel = event["cat"] == "kernel"
        spans.append(Span(name, ranges, event["ts"], event["ts"] + event["dur"], event["args"]["stream"], is_kernel))
        seen[replay, name] += 1
    launches_of = [k["args"]["correlation"] if k["args"]["correlation"] in graphs else None for k in kernels]
    return Timeline.of_launches(spans, launches_of, workload.steps, workload.config.speculative.depth > 0)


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
