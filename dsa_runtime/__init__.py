"""A graph-first runtime for DeepSeek-Sparse-Attention models."""

from dsa_runtime import ops
from dsa_runtime.engine.engine import Engine
from dsa_runtime.errors import DsaError
from dsa_runtime.step.params import SamplingParams

__all__ = ["DsaError", "Engine", "SamplingParams", "ops"]
