"""Launches `paired_linear.cu`, with the smallest tiles that can all run at once."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.kernels.hopper.tensor_map import TensorMap, can_map
from dsa_runtime.kernels.launch import MAX_SHARED, multiprocessors
from dsa_runtime.memory.layout import GROUP
from dsa_runtime.memory.paging import cdiv

LEAST_ROWS = 129  # with fewer, `cluster_linear.cu` is faster
CLUSTER_LINEAR_ROWS = 192  # it is also faster with exactly this many, which fill its tiles
MOST_ROWS = 544  # with more, cuBLAS is as fast
LEAST_OUTPUTS = 2048  # a smaller product leaves too many multiprocessors idle
TILE_ROWS = 48, 64, 72, 80, 96, 104
WARPGROUPS = 2, 3
PAIR = 2
LEAST_STEPS = 8
MOST_STEPS = 64
SPARE_SHARED = 1024  # bytes, for the barriers


@dataclass(frozen=True)
class Plan:
    """How a product is divided among blocks."""

    tile_rows: int
    warpgroups: int
    rows: int
    outputs: int
    steps: int  # groups of inputs

    @property
    def tile_outputs(self) -> int:
        return 64 * self.warpgroups

    @property
    def row_tiles(self) -> int:
        return PAIR * cdiv(self.rows, PAIR * self.tile_rows)

    @property
    def blocks(self) -> int:
        return self.row_tiles * cdiv(self.outputs, self.tile_outputs)

    @property
    def stages(self) -> int:
        """As many as shared memory holds."""
        scale_bytes = cdiv(self.tile_outputs, GROUP) * self.steps * (self.tile_rows + 2) * 4
        stage_bytes = (self.tile_rows + self.tile_outputs) * GROUP
        return min((MAX_SHARED - scale_bytes - SPARE_SHARED) // stage_bytes, self.steps)

    @property
    def steps_at_once(self) -> int:
        """Three warpgroups have the registers for only one product each."""
        return 2 if self.warpgroups == 2 and self.steps % 2 == 0 else 1

    @property
    def cost(self) -> int:
        """The rows of 128 bytes that pass through a block's shared memory in a step, on their way in and out."""
        return self.tile_rows + self.tile_outputs + self.warpgroups * (self.tile_rows + 64)


@lru_cache(maxsize=4096)
def best_plan(rows: int, outputs: int, steps: int, multiprocessors: int) -> Plan | None:
    """The cheapest plan with at most one block for each multiprocessor, if there is one."""
    plans = (Plan(*tiling, rows, outputs, steps) for tiling in product(TILE_ROWS, WARPGROUPS))
    return min((plan for plan in plans if plan.blocks <= multiprocessors), key=lambda plan: plan.cost, default=None)


def _plan_for(x: Tensor, weight: Tensor) -> Plan | None:
    return best_plan(len(x), len(weight), x.shape[1] // GROUP, multiprocessors(x.device))


def fits(x: Tensor, x_scale: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    rows, inputs = x.shape
    if not (LEAST_ROWS <= rows <= MOST_ROWS and LEAST_STEPS <= inputs // GROUP <= MOST_STEPS):
        return False
    if rows == CLUSTER_LINEAR_ROWS:
        return False
    aligned = can_map(x) and can_map(weight) and len(weight) % 16 == 0 and x_scale.is_contiguous()
    return aligned and dtype == torch.bfloat16 and len(weight) >= LEAST_OUTPUTS and _plan_for(x, weight) is not None


def linear(x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    """The kernel reads the weight and its scales before it waits. See docs/kernels.md."""
    plan = _plan_for(x, weight)
    assert plan is not None
    out = x.new_empty(len(x), len(weight), dtype=torch.bfloat16)
    x_map = TensorMap.of(x, plan.tile_rows, l2_bytes=256)
    weight_map = TensorMap.of(weight, plan.tile_outputs // PAIR, interleave=2, l2_bytes=256)
    arguments = x_scale, x_map, weight_scale, weight_map, out, *out.shape, plan.row_tiles

    tiling = {"TILE_ROWS": plan.tile_rows, "WARPGROUPS": plan.warpgroups}
    launch = kernel("paired_linear", **tiling, STEPS=plan.steps, STAGES=plan.stages, AT_ONCE=plan.steps_at_once)
    launch(plan.blocks, 128 * plan.warpgroups + 32, arguments, cluster=PAIR)
    return out
