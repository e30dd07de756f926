"""Launches `linear.cu`, `gate_up.cu` and `down.cu`."""

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import ExpertWeights, Operand, Routes
from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.memory.layout import GROUP
from dsa_runtime.memory.paging import cdiv

MAX_STEPS = 32
MAX_CHOICES = 16
WARPS = 4
LINEAR_STAGES = 8
GATE_UP_STAGES = 6
DOWN_STAGES = 3
LINEAR_ROWS = 16
EXPERT_ROWS = 8


def _warps_and_steps(inputs: int) -> tuple[int, int]:
    """The warps that split a product's inputs, and the groups of 128 that each takes."""
    warps = max(count for count in range(1, WARPS + 1) if inputs // GROUP % count == 0)
    return warps, inputs // GROUP // warps


def _fits(x: Tensor) -> bool:
    return x.shape[1] % GROUP == 0 and _warps_and_steps(x.shape[1])[1] <= MAX_STEPS


def fits_linear(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    return len(x) <= LINEAR_ROWS and dtype == torch.bfloat16 and len(weight) % 16 == 0 and _fits(x)


def linear(x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    rows, inputs = x.shape
    outputs = len(weight)
    warps, steps = _warps_and_steps(inputs)
    out = x.new_empty(rows, outputs, dtype=torch.bfloat16)
    launch = kernel("linear", WARPS=warps, STEPS=steps, STAGES=min(steps, LINEAR_STAGES))
    launch(cdiv(rows, 8) * outputs // 16, 32 * warps, (x, x_scale, weight, weight_scale, out, rows, outputs))
    return out


def fits_experts(operand: Operand, routes: Routes, stacks: ExpertWeights) -> bool:
    if operand.x_scale is None or stacks.gate_up_scale is None or stacks.down_scale is None:
        return False
    rows, choices = routes.chosen.shape
    width = stacks.down.shape[2]
    shaped = choices <= MAX_CHOICES and width % GROUP == 0 and width <= MAX_STEPS * GROUP
    return rows <= EXPERT_ROWS and shaped and _fits(operand.x)


def experts(operand: Operand, routes: Routes, stacks: ExpertWeights, limit: float) -> Tensor:
    rows, choices = routes.chosen.shape
    count, outputs, width = stacks.down.shape
    hidden = operand.x.new_empty(rows * choices, width, dtype=torch.bfloat16)
    out = hidden.new_empty(rows, outputs)

    warps, steps = _warps_and_steps(outputs)
    gate_up = kernel("gate_up", WARPS=warps, STEPS=steps, STAGES=min(steps, GATE_UP_STAGES))
    inputs = *operand, routes.chosen, stacks.gate_up, stacks.gate_up_scale
    gate_up(len(hidden) * width // 8, 32 * warps, (*inputs, hidden, choices, count, width, float(limit)))

    # Launch nothing between the two: `down` reads the routes before it waits. See docs/kernels.md.
    down = kernel("down", WARPS=choices, STEPS=width // GROUP, STAGES=min(width // GROUP, DOWN_STAGES))
    down(rows * outputs // 16, 32 * choices, (hidden, *routes, stacks.down, stacks.down_scale, out, count, outputs))
    return out
