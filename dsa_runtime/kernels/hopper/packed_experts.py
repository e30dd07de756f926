"""Launches `packed_experts.cu`, the kernel of 4-bit experts for all but a few rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.kernels.hopper import unpack
from dsa_runtime.kernels.hopper.experts import early_weights, list_members
from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.kernels.hopper.tensor_map import TensorMap
from dsa_runtime.kernels.hopper.unpack import SPAN
from dsa_runtime.kernels.launch import multiprocessors
from dsa_runtime.kernels.packed_weights import PackedExperts, PackedWeight

MOST_EXPERTS = 512  # shared memory holds two numbers for each
DECODE_ROWS = 384  # with more, `PREFILL` is faster
FEW_ROWS = 32  # up to here `FEW` is faster than `DECODE`
NOTICE = 3  # stages before the end of a task at which a block draws its next
THREADS = 640


class Tiling(NamedTuple):
    """How a block divides its work. Only the teams change the order of its sums."""

    panel: int  # the rows of weights in a stage
    teams: int  # of warps, which take turns at the stages
    rows: int  # of a tile, at most
    stages: int
    down_stages: int  # of a task of the second GEMM, unless one panel for each team has more


FEW = Tiling(panel=128, teams=2, rows=16, stages=8, down_stages=4)
DECODE = Tiling(panel=128, teams=2, rows=32, stages=6, down_stages=6)
PREFILL = Tiling(panel=256, teams=1, rows=64, stages=3, down_stages=8)


def fits(x: Tensor, stacks: PackedExperts) -> bool:
    teams_share_evenly = x.shape[1] % (DECODE.teams * SPAN) == 0
    return unpack.can_unpack(x, stacks) and teams_share_evenly and stacks.experts <= MOST_EXPERTS


def decode_tiling(rows: int) -> Tiling:
    """A row has the same bits in both."""
    return FEW if rows <= FEW_ROWS else DECODE


def _task_panels(hidden: int, width: int, tiling: Tiling) -> int:
    """The panels of a task of the second GEMM. Each team takes as many."""
    most = max(tiling.down_stages * SPAN // width, tiling.teams)
    counts = range(tiling.teams, most + 1, tiling.teams)
    return max(count for count in counts if hidden // tiling.panel % count == 0)


def _stack_arguments(stack: PackedWeight, shared: Tensor | None, tiling: Tiling) -> tuple[object, ...]:
    """Without a shared expert, the kernel never uses that one's map."""
    codes = TensorMap.of(stack.values.view(torch.uint8), tiling.panel // 2)
    plain = codes if shared is None else TensorMap.of(shared.view(torch.uint8), tiling.panel // 2)
    return codes, *unpack.scale_fields(stack), plain


def expert_outputs(x: Tensor, chosen: Tensor, stacks: PackedExperts, limit: float, tiling: Tiling) -> Tensor:
    """The BF16 output [pairs, hidden] of each (row, choice) pair. That of a choice outside the stacks is unwritten."""
    rows, hidden = x.shape
    pairs = chosen.numel()
    most_tiles = min(pairs, stacks.experts + pairs // tiling.rows)
    early = (None, 0) if stacks.shared_gate_up is None else early_weights(stacks.shared_gate_up, 0)
    lists = list_members(chosen, stacks.experts, most_tiles, early)

    activations = x.new_empty(pairs, stacks.width)
    outputs = x.new_empty(pairs, hidden)
    gate_up = _stack_arguments(stacks.gate_up, stacks.shared_gate_up, tiling)
    down = _stack_arguments(stacks.down, stacks.shared_down, tiling)
    streams = int(rows <= DECODE_ROWS)  # weights that are read once are then the first to leave L2
    options = pairs, _task_panels(hidden, stacks.width, tiling), streams, float(limit)
    arguments = x, *gate_up, *down, *lists, activations, outputs, *options

    products = kernel(
        "packed_experts",
        EXPERTS=stacks.experts,
        HIDDEN=hidden,
        WIDTH=stacks.width,
        CHOICES=chosen.shape[1],
        PLAIN_SHARED=stacks.has_shared,
        PANEL=tiling.panel,
        TEAMS=tiling.teams,
        TILE_ROWS=tiling.rows,
        STAGES=tiling.stages,
        NOTICE=NOTICE,
        **unpack.constants(stacks.down),
    )
    products(multiprocessors(x.device), THREADS, arguments)
    return outputs
