"""Launches `cluster_linear.cu`, with the tiles that give the busiest multiprocessor the fewest bytes to load."""

from collections.abc import Iterable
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

LEAST_ROWS = 9  # with fewer, `linear.cu` is faster
MOST_ROWS = 336  # with more, cuBLAS is faster
ANY_SIZE_ROWS = 128  # with more, cuBLAS is also faster on a large matrix
TILE_ROWS = 32, 48, 64, 72, 96, 128
TILE_OUTPUTS = 64, 128
SPLITS = 1, 2, 4
FEW_ROWS = 16  # so few take one tile of this size. Their partial sums are small, so they may be split further
FEW_ROWS_SPLITS = 1, 2, 4, 6
LEAST_STEPS = 4  # a smaller product is no faster here than in Triton
MOST_STEPS = 64
LEAST_STAGES = 3
MOST_STAGES = 12
SPARE_SHARED = 1024  # bytes, for the barriers and what the driver takes from each block


@dataclass(frozen=True)
class Plan:
    """How a product is divided among blocks."""

    tile_rows: int
    tile_outputs: int
    splits: int  # of the inputs, and so the blocks of a cluster
    steps: int  # groups of inputs in a split
    blocks: int
    multiprocessors: int

    @property
    def stage_bytes(self) -> int:
        return (self.tile_rows + self.tile_outputs) * GROUP

    @property
    def partial_sum_bytes(self) -> int:
        """What a block receives from its cluster, in whole runs of eight rows."""
        if self.splits == 1:
            return 0
        own_rows = 8 * cdiv(self.tile_rows, 8 * self.splits)
        return self.splits * own_rows * self.tile_outputs * 4

    @property
    def stages(self) -> int:
        """As many as shared memory holds. Clusters of four or more cannot be spread over every multiprocessor."""
        usable = self.multiprocessors if self.splits <= 2 else self.multiprocessors * 3 // 4
        shared = MAX_SHARED if self.blocks <= usable else MAX_SHARED // 2
        scale_bytes = self.steps * (self.tile_rows + 2) * 4
        sum_bytes = max(self.partial_sum_bytes, 8 * self.tile_outputs * 4)  # `Shared` has room for one run at least
        free = shared - sum_bytes - scale_bytes - SPARE_SHARED
        return min(free // self.stage_bytes, self.steps, MOST_STAGES)

    @property
    def cost(self) -> int:
        """The bytes that the busiest multiprocessor moves. Partial sums are both sent and received."""
        block_bytes = self.steps * self.stage_bytes + 2 * self.partial_sum_bytes
        return cdiv(self.blocks, self.multiprocessors) * block_bytes


def _tilings(rows: int) -> Iterable[tuple[int, int, int]]:
    """The candidates for a tile's rows and outputs, and the splits. Of those with equal costs, the first is taken."""
    if rows <= FEW_ROWS:
        return product([FEW_ROWS], reversed(TILE_OUTPUTS), FEW_ROWS_SPLITS)
    return product(TILE_ROWS, TILE_OUTPUTS, SPLITS)


@lru_cache(maxsize=4096)
def best_plan(rows: int, outputs: int, groups: int, multiprocessors: int) -> Plan | None:
    """The cheapest plan that fits in shared memory, if there is one."""
    plans = []
    for tile_rows, tile_outputs, splits in _tilings(rows):
        steps, remainder = divmod(groups, splits)
        blocks = cdiv(rows, tile_rows) * cdiv(outputs, tile_outputs) * splits
        plan = Plan(tile_rows, tile_outputs, splits, steps, blocks, multiprocessors)
        if remainder == 0 and LEAST_STEPS <= steps <= MOST_STEPS and plan.stages >= LEAST_STAGES:
            plans.append(plan)
    return min(plans, key=lambda plan: plan.cost, default=None)


def _plan_for(x: Tensor, weight: Tensor) -> Plan | None:
    return best_plan(len(x), len(weight), x.shape[1] // GROUP, multiprocessors(x.device))


def fits(x: Tensor, x_scale: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    aligned = can_map(x) and can_map(weight) and len(weight) % 16 == 0 and x_scale.is_contiguous()
    if not (aligned and dtype == torch.bfloat16 and LEAST_ROWS <= len(x) <= MOST_ROWS):
        return False
    plan = _plan_for(x, weight)
    if plan is None:
        return False
    is_large = plan.blocks > plan.multiprocessors or plan.tile_rows == max(TILE_ROWS)
    return len(x) <= ANY_SIZE_ROWS or not is_large


def linear(x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    """The kernel reads the weight and its scales before it waits. See docs/kernels.md."""
    plan = _plan_for(x, weight)
    assert plan is not None
    out = x.new_empty(len(x), len(weight), dtype=torch.bfloat16)
    x_map = TensorMap.of(x, plan.tile_rows, l2_bytes=256)
    weight_map = TensorMap.of(weight, plan.tile_outputs, interleave=2, l2_bytes=256)
    arguments = x_scale, x_map, weight_scale, weight_map, out, *out.shape

    warpgroups = plan.tile_outputs // 64
    tiling = {"TILE_ROWS": plan.tile_rows, "WARPGROUPS": warpgroups, "SPLITS": plan.splits}
    launch = kernel("cluster_linear", **tiling, STEPS=plan.steps, STAGES=plan.stages)
    launch(plan.blocks, 128 * warpgroups + 32, arguments, cluster=plan.splits)
    return out
