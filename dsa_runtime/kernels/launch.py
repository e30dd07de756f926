"""How every Triton kernel is launched.

A kernel may start while the one before it still runs (programmatic dependent launch, PDL). Before you move a load above
`begin`, or change which kernel precedes another, read "The launch-order contract" in docs/kernels.md.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dsa_runtime.kernels.compile_ahead import compile_queue

MAX_SHARED = 227 * 1024  # bytes for one block: what Hopper offers, and the kernels' tiles assume

launched_variants: set[object] = set()  # Triton keeps its compiled kernels for the whole process, and so does this


@cache
def device_obstacle(device: torch.device) -> str | None:
    """Why a GPU cannot run the kernels, if there is a reason."""
    gpu = torch.cuda.get_device_properties(device)
    fits = gpu.major >= 9 and gpu.shared_memory_per_multiprocessor >= MAX_SHARED
    return None if fits else f"the kernels need Hopper's FP8 and shared memory, which the {gpu.name} lacks"


@cache
def multiprocessors(device: torch.device) -> int:
    """The number of a GPU's multiprocessors (SMs)."""
    # The interpreter splits its work as an H100 would, so that it tests the same paths.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


@cache
def has_dependent_launch(device: torch.device) -> bool:
    """Whether a device can start a kernel before the previous one has ended."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: object, **options: object) -> None:
    """Launch a kernel, with PDL where the device has it. Every program must call `begin(PDL)` before it writes."""
    pdl = has_dependent_launch(first.device)
    if (queue := compile_queue.get()) is not None:
        variant = kernel.warmup(first, *args, grid=grid, PDL=pdl, launch_pdl=pdl, **options)
        if isinstance(variant, triton.FutureKernel):
            queue.add_compiling(variant, _load)
        return
    variant = kernel[grid](first, *args, PDL=pdl, launch_pdl=pdl, **options)
    if variant is not None:  # the interpreter compiles nothing
        launched_variants.add(variant)


def _load(variant: Any) -> object:
    """Triton builds a variant's launcher, and loads its code onto the GPU, when the launcher is first asked for."""
    return variant.run


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def power_of_two_below(n: int) -> int:
    """The largest power of two that is at most n, or 1."""
    return 1 << max(n.bit_length() - 1, 0)


@triton.jit
def begin(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel's results, then let the next kernel's launch overlap this one's work."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
