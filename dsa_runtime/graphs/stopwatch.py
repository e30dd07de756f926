"""Times queued work without waiting for it."""

import time
from typing import Self

import torch


class Stopwatch:
    """On a GPU, `seconds` can be read once the work inside `with` is done."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2 if device.type == "cuda" else 0)]
        self._times: list[float] = []

    def __enter__(self) -> Self:
        self._mark()
        return self

    def __exit__(self, *_: object) -> None:
        self._mark()

    @property
    def seconds(self) -> float:
        return self._events[0].elapsed_time(self._events[1]) / 1e3 if self._events else self._times[1] - self._times[0]

    def has_begun(self) -> bool:
        """Whether a GPU has finished all that was queued before `with`. It is False on a CPU, which queues nothing."""
        return bool(self._events) and self._events[0].query()

    def _mark(self) -> None:
        if self._events:
            self._events[len(self._times)].record()
        self._times.append(time.perf_counter())
