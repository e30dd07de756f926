"""The queue of kernels that start-up compiles side by side, with stand-ins for the compilers."""

import threading

import pytest
import torch
from triton.runtime._async_compile import active_mode

from dsa_runtime.kernels.compile_ahead import THREADS, compile_queue, compiling_ahead


@pytest.fixture(autouse=True)
def no_gpu_needed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)


def test_variants_are_compiled_side_by_side_and_each_only_once():
    together, loaded = threading.Barrier(3, timeout=20), []
    with compiling_ahead(None) as queue:
        for variant in "abcabc":
            queue.add(variant, lambda variant=variant: (together.wait(), loaded.append(variant)))
    assert sorted(loaded) == ["a", "b", "c"] and compile_queue.get() is None


def test_a_compilers_error_is_raised_and_leaves_triton_usable():
    def fail():
        raise ValueError("out of registers")

    with pytest.raises(ValueError, match="out of registers"), compiling_ahead(None) as queue:
        queue.add_compiling(active_mode.get().submit("key", fail, *finishers()), load=print)
    assert active_mode.get() is None


def test_an_interrupt_does_not_wait_for_what_has_not_begun():
    may_end, ran = threading.Event(), []
    with pytest.raises(KeyboardInterrupt), compiling_ahead(None) as queue:
        for variant in range(3 * THREADS):
            queue.add(variant, lambda: ran.append(may_end.wait(20)))
        queue.jobs()[-1].add_done_callback(lambda job: may_end.set())
        raise KeyboardInterrupt
    assert len(ran) <= THREADS


def finishers():
    """The callbacks that this release of Triton takes after a compilation's function."""
    return [lambda kernel: None] * (active_mode.get().submit.__code__.co_argcount - 3)
