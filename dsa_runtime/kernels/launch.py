"""How every kernel is launched."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def multiprocessors(device: torch.device) -> int:
    # The interpreter splits its work as an H100 would, so that it tests the same paths.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


@cache
def has_dependent_launch(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: object, **options: object) -> None:
    """Launch with programmatic dependent launch where the device has it. The kernel must open with `begin(PDL)`."""
    pdl = has_dependent_launch(first.device)
    kernel[grid](first, *args, PDL=pdl, launch_pdl=pdl, **options)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


@triton.jit
def begin(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel's results, then let the next kernel's launch overlap this one's work."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
