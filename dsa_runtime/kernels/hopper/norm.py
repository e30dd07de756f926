"""Launches `norm.cu`."""

import torch
from torch import Tensor

from dsa_runtime.kernels.hopper.nvrtc import kernel


def fits(x: Tensor, residual: Tensor | None, gain: Tensor) -> bool:
    aligned = x.data_ptr() % 16 == gain.data_ptr() % 16 == x.stride(0) % 8 == 0
    aligned = aligned and (residual is None or residual.data_ptr() % 16 == 0)
    shaped = len(gain) % 256 == 0 and len(gain) <= 8192
    return (x.dtype, gain.dtype) == (torch.bfloat16, torch.float32) and aligned and shaped


def norm(x: Tensor, residual: Tensor | None, gain: Tensor, eps: float, *outputs: Tensor | None) -> None:
    """Fill `outputs`: the norm, the sum with the residual, and the norm's FP8 values and scales, or None."""
    rows, width = x.shape
    kernel("norm", WIDTH=width)(rows, width // 8, (x, x.stride(0), residual, gain, float(eps), *outputs))
