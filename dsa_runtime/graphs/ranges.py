"""NVTX ranges. Inside a graph they fire once, at capture."""

from contextlib import AbstractContextManager, nullcontext

import nvtx
import torch


def stage(name: str) -> AbstractContextManager[object]:
    # The compiler cannot trace NVTX. Compiled code keeps the ranges that the ops open themselves.
    return nullcontext() if torch.compiler.is_compiling() else nvtx.annotate(name, domain="dsa_runtime")
