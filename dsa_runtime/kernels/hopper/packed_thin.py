"""Launches `packed_gate_up.cu` and `packed_down.cu`, the kernels of 4-bit experts for a few rows."""

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import Routes
from dsa_runtime.kernels.hopper import unpack
from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.kernels.hopper.unpack import SPAN
from dsa_runtime.kernels.packed_weights import PackedExperts

MOST_ROWS = 3  # with more, `packed_experts.cu` is faster
MOST_CHOICES = 16
MOST_PATCHES = 72  # that a block's shared memory holds
GATE_UP_WARPS = 12  # at most
DOWN_PATCHES = 3  # of a warp, unless one tile has more
TILE = 16  # rows of weights


def fits(x: Tensor, routes: Routes, stacks: PackedExperts, dtype: torch.dtype) -> bool:
    rows, choices = routes.chosen.shape
    routed_choices = choices - int(stacks.has_shared)
    patches = max(x.shape[1], routed_choices * stacks.width) // SPAN
    small = rows <= MOST_ROWS and 1 <= routed_choices <= MOST_CHOICES and patches <= MOST_PATCHES
    return small and dtype == torch.bfloat16 and unpack.can_unpack(x, stacks)


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)


def experts(x: Tensor, routes: Routes, stacks: PackedExperts, limit: float) -> Tensor:
    rows, choices = routes.chosen.shape
    count, hidden = stacks.down_values.shape[:2]
    routed_choices = choices - int(stacks.has_shared)
    activations = x.new_empty(rows * choices, stacks.width)
    out = torch.empty_like(x)
    constants = {"WIDTH": stacks.width, "CHOICES": choices, "PLAIN_SHARED": stacks.has_shared}
    constants |= unpack.constants(stacks.down)

    warps = _largest_divisor(hidden // SPAN, GATE_UP_WARPS)
    blocks = rows * routed_choices * 2 * stacks.width // TILE
    if stacks.has_shared:
        blocks += stacks.width // 2
    weights = stacks.gate_up_values, *unpack.scale_fields(stacks.gate_up), stacks.shared_gate_up
    gate_up = kernel("packed_gate_up", WARPS=warps, STEPS=hidden // SPAN // warps, **constants)
    gate_up(blocks, 32 * warps, (x, routes.chosen, *weights, activations, rows, count, float(limit)))

    # Launch nothing between the two: `packed_down` reads the routes before it waits. See docs/kernels.md.
    tiles = _largest_divisor(hidden // TILE, DOWN_PATCHES * SPAN // stacks.width)
    weights = stacks.down_values, *unpack.scale_fields(stacks.down), stacks.shared_down
    down = kernel("packed_down", TILES=tiles, **constants)
    down(rows * hidden // (tiles * TILE), 32 * routed_choices, (activations, *routes, *weights, out, count, hidden))
    return out
