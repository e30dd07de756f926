"""NVTX ranges. Inside a graph they fire once, at capture."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import nvtx
import torch

DOMAIN = "dsa_runtime"
Opener = Callable[[str], AbstractContextManager[object]]
_opener: ContextVar[Opener] = ContextVar("opener", default=lambda name: nvtx.annotate(name, domain=DOMAIN))


def stage(name: str) -> AbstractContextManager[object]:
    # The compiler cannot trace NVTX. Compiled code keeps the ranges that the ops open themselves.
    return nullcontext() if torch.compiler.is_compiling() else _opener.get()(name)


@contextmanager
def redirected(opener: Opener) -> Iterator[None]:
    """Meanwhile this thread's ranges go to a profiler that does not read NVTX."""
    token = _opener.set(opener)
    try:
        yield
    finally:
        _opener.reset(token)
