"""The only code that touches CUDA streams: it picks them, forks work onto a second one, and counts them by tracing."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch.profiler import ProfilerActivity, profile

Main = TypeVar("Main")
Side = TypeVar("Side")

# Nsight Systems, Nsight Compute and compute-sanitizer set these in the processes that they watch.
TOOL_VARIABLES = ("CUDA_INJECTION64_PATH", "NSYS_PROFILING_SESSION_ID", "NV_NSIGHT_INJECTION", "NV_SANITIZER_INJECTION")

# See `_recording` and `_detach_cupti`.
WARM_UP_KERNELS = 512
CLOCK_MARGIN_S = 0.05
LEAST_DETACH_S = 0.1
MOST_DETACH_S = 3.0

_captured_on: dict[torch.cuda.Stream, WeakSet[torch.cuda.CUDAGraph]] = {}


@cache
def _side_stream(main: torch.cuda.Stream) -> torch.cuda.Stream:
    # One for each, or an engine's work could land in the graph that another is capturing.
    return torch.cuda.Stream(main.device)


def capture_stream(graphs: Iterable[torch.cuda.CUDAGraph], device: torch.device) -> torch.cuda.Stream:
    """A stream for capturing `graphs`, which is theirs for as long as one of them lives.

    A graph keeps the address of its capture stream's cuBLAS workspace. Two engines that shared one would race for it,
    and newer torch frees it with any one of the graphs. Older torch never does, so streams are used again.
    """
    free = [stream for stream, living in _captured_on.items() if stream.device == device and not living]
    stream = free[0] if free else torch.cuda.Stream(device)
    _captured_on.setdefault(stream, WeakSet()).update(graphs)
    return stream


def pin_stream(device: torch.device) -> Callable[[], AbstractContextManager[object]]:
    """Returns a way back to the current device and stream, which any thread may have changed since."""
    return partial(torch.cuda.stream, torch.cuda.current_stream(device)) if device.type == "cuda" else nullcontext


def overlap(main: Callable[[], Main], side: Callable[[], Side], enabled: bool = True) -> tuple[Main, Side]:
    """Fork, issue main's work, then side's, and join. Call it only inside an op, where the compiler does not look.

    The order matters: a graph in which the side's work is recorded first replays on a new stream for every fork.
    """
    if not enabled:
        return main(), side()
    current = torch.cuda.current_stream()
    other = _side_stream(current)
    other.wait_stream(current)
    first = main()
    with torch.cuda.stream(other):
        second = side()
    current.wait_stream(other)
    return first, second


class CopyStream:
    """A stream for copies that run beside the steps, with a thread that feeds it. No graph uses it.

    A long copy has thousands of launches, which would fill the driver's queue and hold up the thread that launches the
    steps. On a CPU there is only the thread.
    """

    def __init__(self, device: torch.device) -> None:
        # Its few short kernels go ahead of a step's, or the copy engine would stand idle. torch keeps a separate pool
        # of streams for each priority, so this is also none of those that graphs are captured on.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "copies")

    def submit(self, work: Callable[[], None]) -> Future[None]:
        """Run `work` after all that the current stream has been given so far. Works end in the order of their calls."""
        if self._stream is None:
            return self._thread.submit(work)
        earlier_work = torch.cuda.current_stream(self._stream.device).record_event()
        return self._thread.submit(_run_on_stream, self._stream, earlier_work, work)

    def drain(self) -> None:
        """Within a work, wait for the device to finish what that has queued so far."""
        if self._stream is not None:
            _sleep_until_done(self._stream)

    def wait(self) -> None:
        """Wait for all work so far. It raises none of their errors."""
        self._thread.submit(lambda: None).result()

    def close(self) -> None:
        self._thread.shutdown()


def _run_on_stream(stream: torch.cuda.Stream, earlier_work: torch.cuda.Event, work: Callable[[], None]) -> None:
    torch.cuda.set_device(stream.device)  # or this thread would open a context on the first GPU
    stream.wait_event(earlier_work)
    try:
        with torch.cuda.stream(stream):
            work()
    finally:
        _sleep_until_done(stream)


def _sleep_until_done(stream: torch.cuda.Stream) -> None:
    done = torch.cuda.Event(blocking=True)  # or the thread would spin
    done.record(stream)
    done.synchronize()


def trace(work: Callable[[], object], host: bool = False) -> list[dict[str, Any]]:
    """Run `work` under CUPTI and return its events in Chrome's trace format. `host` adds torch's own."""
    activities = [ProfilerActivity.CUDA]
    if host:
        activities.append(ProfilerActivity.CPU)
    profiler = profile(activities=activities, acc_events=True)
    torch.cuda.synchronize()
    with _teardown_requested(), _recording(profiler):
        work()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return json.loads(path.read_text())["traceEvents"]


def count_streams(*works: Callable[[], object]) -> int | None:
    """The most streams that the kernels of one graph launch in `works` ran on, or None where that cannot be seen.

    The driver chooses them. CUPTI serves one tool at a time, so another profiler is left undisturbed. Each work runs
    exactly once, whatever is seen: it may hold collectives, so a rank that skipped or repeated it would hang.
    """

    def run_all() -> None:
        for work in works:
            work()

    if torch.autograd.profiler._is_profiler_enabled or any(key.startswith(TOOL_VARIABLES) for key in os.environ):
        run_all()
        return None
    events = trace(run_all)  # of the whole process, other threads' work included
    streams_by_launch: dict[int, set[int]] = {
        event["args"]["correlation"]: set() for event in events if "GraphLaunch" in event["name"]
    }
    for event in events:
        if event.get("cat") == "kernel" and event["args"]["correlation"] in streams_by_launch:
            streams_by_launch[event["args"]["correlation"]].add(event["args"]["stream"])
    return max(map(len, streams_by_launch.values()), default=0) or None


@contextmanager
def _recording(profiler: profile) -> Iterator[None]:
    """Record the body's kernels.

    The profiler silently drops a kernel whose times lie outside the recording's, which can happen in two ways. CUPTI
    may give its first few kernels times from another clock, so those are spent before the recording starts. And it
    only estimates the offset between the GPU's clock and the host's, so idle time surrounds the body.
    """
    scratch = torch.empty(1, device="cuda")
    profiler.prepare_trace()  # attaches CUPTI
    for _ in range(WARM_UP_KERNELS):
        scratch.fill_(1)
    _idle()
    profiler.start_trace()
    try:
        _idle()
        yield
        _idle()
    finally:
        _detach_cupti(profiler)


def _idle() -> None:
    torch.cuda.synchronize()
    time.sleep(CLOCK_MARGIN_S)


@contextmanager
def _teardown_requested() -> Iterator[None]:
    """Make a profiler that stops inside this let go of CUPTI. Left attached, it slows every later graph launch."""
    was_unset = "TEARDOWN_CUPTI" not in os.environ
    os.environ.setdefault("TEARDOWN_CUPTI", "1")
    try:
        yield
    finally:
        if was_unset:
            del os.environ["TEARDOWN_CUPTI"]


def _detach_cupti(profiler: profile) -> None:
    """Stop the profiler, and wait until it has let go of CUPTI.

    Stopping starts a native thread, which arranges that the next CUDA call detaches CUPTI, and ends after that call.
    On a busy host the thread runs late. The call must not belong to a capture, nor to the next trace, which would then
    be empty. So this makes harmless calls until the thread has gone.
    """
    earlier_threads = _thread_ids()
    profiler.stop_trace()
    new_threads = _thread_ids() - earlier_threads
    started = time.monotonic()
    while (waited := time.monotonic() - started) < MOST_DETACH_S:
        time.sleep(0.005)
        torch.cuda.synchronize()
        if waited >= LEAST_DETACH_S and new_threads.isdisjoint(_thread_ids()):
            return


def _thread_ids() -> set[str]:
    return set(os.listdir("/proc/self/task"))
