"""The only code that touches streams."""

import json
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

Main = TypeVar("Main")
Side = TypeVar("Side")


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def overlap(main: Callable[[], Main], side: Callable[[], Side], enabled: bool = True) -> tuple[Main, Side]:
    """Fork, issue main's work, then side's, and join. Call it only inside an op, where the compiler does not look.

    The order matters: a graph in which the side's work is recorded first replays on a new stream for every fork.
    """
    if not enabled:
        return main(), side()
    current = torch.cuda.current_stream()
    other = _side_stream(current.device)
    other.wait_stream(current)
    first = main()
    with torch.cuda.stream(other):
        second = side()
    current.wait_stream(other)
    return first, second


def trace(work: Callable[[], object]) -> list[dict[str, Any]]:
    """Run `work` under CUPTI and return its events in Chrome's trace format."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        work()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return json.loads(path.read_text())["traceEvents"]


def count_streams(work: Callable[[], object]) -> int:
    """The streams on which kernels really ran. For a replay the driver chooses them, so they must be observed."""
    return len({event["args"]["stream"] for event in trace(work) if event.get("cat") == "kernel"})
