"""The kernel backends, and the one place that asks a device which of them it can run."""

from enum import Enum
from functools import cache

import torch


class Backend(Enum):
    """Which implementation of the ops runs. docs/kernels.md describes them."""

    REFERENCE = "reference"  # plain torch, on any device
    TRITON = "triton"  # Triton's kernels, on a GPU or in Triton's interpreter
    HOPPER = "hopper"  # CUDA kernels for sm_90, and Triton's for the ops and shapes that those lack


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def find_backend(device: torch.device, tuned: bool = True) -> Backend:
    """The fastest kernels that a device can run, or the references if no `tuned` kernels are wanted."""
    if not tuned:
        return Backend.REFERENCE
    return Backend.HOPPER if is_hopper(device) else Backend.TRITON
