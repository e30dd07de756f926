"""Single steps of an `Engine`, whose own callers can only wait for results."""

from contextlib import contextmanager

from dsa_runtime.config.compose import compose
from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.tools.driver import Driver


def step(engine, decode=True):
    """Launch a step and read the one before, as a waiting caller would."""
    engine._shared._outputs.process(engine._core.step(decode))


def prefill(engine, generations):
    """Step until each has its first token. None gets a second meanwhile."""
    while not all(generation._collector.deltas for generation in generations):
        step(engine, decode=False)


def running(engine):
    return list(engine._core.scheduler.running.values())


@contextmanager
def driven(overrides):
    """The tools' way to step an engine."""
    with EngineCore(preflight(compose(overrides))) as core:
        yield Driver(core)
