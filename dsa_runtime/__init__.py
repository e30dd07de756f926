"""A graph-first runtime for DeepSeek-Sparse-Attention models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dsa_runtime.errors import DsaError

if TYPE_CHECKING:
    from dsa_runtime import ops
    from dsa_runtime.config.sampling_params import SamplingParams
    from dsa_runtime.engine.engine import Engine

__all__ = ["DsaError", "Engine", "SamplingParams", "ops"]

_MODULES = {"Engine": "dsa_runtime.engine.engine", "SamplingParams": "dsa_runtime.config.sampling_params"}


def __getattr__(name: str) -> Any:
    """Each name is imported on its first use, so that a user of `ops` needs none of the engine's libraries."""
    if name == "ops":
        return import_module("dsa_runtime.ops")
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
