"""Launches `members.cu` and `experts.cu`."""

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import ExpertWeights, Operand
from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.kernels.hopper.tensor_map import TensorMap, can_map
from dsa_runtime.kernels.launch import multiprocessors
from dsa_runtime.memory.layout import GROUP

MAX_EXPERTS = 1024  # shared memory holds two numbers for each
LEAST_HIDDEN = 1024  # narrower experts are no faster here than in Triton
TILE_ROWS = 160
STAGES = 4
NOTICE = 2  # steps before the end of a task at which a block draws its next
THREADS = 384
PANEL = 256  # outputs of the second GEMM that a block computes at a time
TASK_PANELS = 2
STREAMING_ROWS = 48  # of an expert, on average. Up to here it is faster if its weights are the first to leave L2
LISTING_BLOCKS = 32
LISTING_THREADS = 1024
EARLY_BYTES = 9 * 2**20  # that each of the two kernels prefetches before it waits; more would delay the routing


def fits(operand: Operand, stacks: ExpertWeights) -> bool:
    if operand.x_scale is None or stacks.gate_up_scale is None or stacks.down_scale is None:
        return False
    count, hidden, _ = stacks.down.shape
    aligned = can_map(operand.x) and can_map(stacks.gate_up) and can_map(stacks.down)
    return count <= MAX_EXPERTS and hidden >= LEAST_HIDDEN and hidden % PANEL == 0 and aligned


def early_weights(gate_up: Tensor, part: int) -> tuple[Tensor, int]:
    """The start and size of a part of the stack's end, where `experts.cu` begins. Part 0 is the last.

    Nobody knows yet whether those experts are chosen. But the shared one is, and so are most others with many rows.
    """
    stack = gate_up.view(-1).view(torch.uint8)
    end = max(len(stack) - part * EARLY_BYTES, 0)
    start = max(end - EARLY_BYTES, 0)
    return stack[start:], end - start


def list_members(
    chosen: Tensor, count: int, most_tiles: int, early: tuple[Tensor | None, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """What `expert_tasks.cuh` works from: each expert's number of pairs, its list of them, and zeroed counters.

    `early` is the start and size of weights to prefetch meanwhile.
    """
    pairs = chosen.numel()
    counts = chosen.new_empty(count)
    members = chosen.new_empty(count, pairs)
    counters = chosen.new_empty(1 + most_tiles)
    listing = kernel("members", EXPERTS=count, BLOCKS=LISTING_BLOCKS, THREADS=LISTING_THREADS)
    listing(LISTING_BLOCKS, LISTING_THREADS, (chosen, counts, members, counters, pairs, len(counters), *early))
    return counts, members, counters


def expert_outputs(operand: Operand, chosen: Tensor, stacks: ExpertWeights, limit: float) -> Tensor:
    """The BF16 output [pairs, hidden] of each (row, choice) pair. That of a choice outside the stacks is unwritten."""
    count, hidden, width = stacks.down.shape
    pairs = chosen.numel()
    most_tiles = min(pairs, count + pairs // TILE_ROWS)
    counts, members, counters = list_members(chosen, count, most_tiles, early_weights(stacks.gate_up, 0))

    activations = operand.x.new_empty(pairs, width)
    activation_scales = chosen.new_empty(most_tiles, width // GROUP, TILE_ROWS, dtype=torch.float32)
    outputs = chosen.new_empty(pairs, hidden, dtype=torch.bfloat16)
    buffers = counts, members, counters, activations, activation_scales, outputs
    gate_up = TensorMap.of(stacks.gate_up, GROUP, interleave=2), stacks.gate_up_scale
    down = TensorMap.of(stacks.down, GROUP, interleave=4), stacks.down_scale
    panels = TASK_PANELS if hidden // PANEL % TASK_PANELS == 0 else 1
    streams = int(pairs <= STREAMING_ROWS * count)
    arguments = *operand, *gate_up, *down, *buffers, pairs, panels, streams, float(limit)

    shapes = {"EXPERTS": count, "HIDDEN": hidden, "WIDTH": width, "CHOICES": chosen.shape[1]}
    products = kernel("experts", **shapes, PANEL=PANEL, TILE_ROWS=TILE_ROWS, STAGES=STAGES, NOTICE=NOTICE)
    products(multiprocessors(chosen.device), THREADS, (*arguments, *early_weights(stacks.gate_up, 1)))
    return outputs
