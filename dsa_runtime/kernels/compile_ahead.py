"""Compiles the variants of our kernels side by side. Otherwise each would be compiled in turn, at its first launch."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import triton

THREADS = 32  # of which up to half wait for another's compilation


class CompileQueue:
    """The variants that launchers have asked for. Threads compile each one, and then load it onto the GPU."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads
        self._loading: dict[Hashable, Future[object]] = {}
        self._compiling: set[Future[object]] = set()

    def add(self, variant: Hashable, load: Callable[[], object]) -> None:
        if variant not in self._loading:
            self._loading[variant] = self._threads.submit(load)

    def add_compiling(self, variant: Any, load: Callable[[Any], object]) -> None:
        """For a `FutureKernel` of Triton's, whose compilation is in the queue already."""
        if variant.kernel is not None:
            return
        self._compiling.add(variant.future)
        self.add(variant, partial(_load_when_compiled, variant.future, load))
        if variant.future.done():
            variant.result()  # until then, Triton takes a millisecond to recognize each further launch

    def jobs(self) -> list[Future[object]]:
        """Each ends once its variant is loaded, or with the compiler's error."""
        return list(self._loading.values())

    def cancel(self) -> None:
        for job in (*self._loading.values(), *self._compiling):
            job.cancel()


compile_queue: ContextVar[CompileQueue | None] = ContextVar("compile_queue", default=None)


@contextmanager
def compiling_ahead(device: torch.device) -> Iterator[CompileQueue]:
    """A context in which our kernels are queued for compilation, and not launched. It ends once all are loaded.

    So their outputs stay unwritten, and the caller must see to it that nothing else runs on the GPU either.
    """
    with (
        ThreadPoolExecutor(THREADS, "compile", partial(torch.cuda.set_device, device)) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),  # after an error of its own, it would never end
    ):
        queue = CompileQueue(threads)
        token = compile_queue.set(queue)
        try:
            yield queue
            for job in queue.jobs():
                job.result()
        finally:
            queue.cancel()
            compile_queue.reset(token)


def _load_when_compiled(compiling: Future[object], load: Callable[[Any], object]) -> None:
    load(compiling.result())
