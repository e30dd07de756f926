"""Routing and expert MLPs, with no host wait."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import ExpertWeights, Operand, Router, Routes, RoutingRule
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.gemm import grouped_linear, split_linear
from dsa_runtime.kernels.hopper import experts as persistent
from dsa_runtime.kernels.hopper import fused_moe as fused
from dsa_runtime.kernels.hopper import route as hopper_route
from dsa_runtime.kernels.hopper import thin
from dsa_runtime.kernels.launch import begin, launch, multiprocessors, power_of_two
from dsa_runtime.kernels.rowwise import operand_like, quantize, swiglu
from dsa_runtime.kernels.tiles import GROUP, NAN_KEY, from_key, gated, sum_splits, to_fp8, to_key
from dsa_runtime.memory.paging import cdiv

UNGROUPED_ROWS = 2  # so few share too few experts to pay for listing each one's rows
MIX_COLUMNS = 1024  # of a program
MIX_REGISTERS = 64  # left to itself, ptxas takes 32, and then waits for some outputs before it loads the others


@triton.jit(do_not_specialize=["first_held"])
def _route_kernel(
    logits: tl.tensor, bias: tl.tensor, chosen: tl.tensor, weights: tl.tensor, split_stride: tl.tensor,
    scale: tl.tensor, first_held: tl.tensor, SPLITS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr, K: tl.constexpr, GROUP_SPAN: tl.constexpr, SIZE_SPAN: tl.constexpr, K_SPAN: tl.constexpr,
    NORMALIZE: tl.constexpr, CHOICES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Choose one row's experts: first its best groups, then the best experts within them."""
    ABSENT: tl.constexpr = NAN_KEY - 1  # ranking by key leaves even a NaN row with K real experts
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUP_SPAN)
    member = tl.arange(0, SIZE_SPAN)[None, :]
    expert = group[:, None] * SIZE + member
    live = (group[:, None] < GROUPS) & (member < SIZE)
    correction = tl.load(bias + expert, live, 0.0)
    begin(PDL)
    score = tl.sigmoid(sum_splits(logits + row * GROUPS * SIZE + expert, split_stride, live, SPLITS))
    key = tl.where(live, to_key(score + correction), ABSENT)
    if TOP_GROUPS < GROUPS:
        best = tl.max(key, 1)
        first = tl.min(tl.where(key == best[:, None], member, SIZE), 1)
        second = tl.max(tl.where(member == first[:, None], ABSENT, key), 1)
        rank = tl.where(group < GROUPS, to_key(from_key(best) + from_key(second)), ABSENT)
        tied = (rank[None, :] == rank[:, None]) & (group[None, :] < group[:, None])
        ahead = tl.sum(((rank[None, :] > rank[:, None]) | tied).to(tl.int32), 1)
        key = tl.where(ahead[:, None] < TOP_GROUPS, key, ABSENT)

    place = tl.arange(0, K_SPAN)
    ids = tl.full((K_SPAN,), GROUPS * SIZE, tl.int32)
    picked = tl.zeros((K_SPAN,), tl.int32)
    bits = score.to(tl.int32, bitcast=True)  # a warp sums integers in one instruction
    for i in tl.static_range(K):
        winner = tl.min(tl.where(key == tl.max(key), expert, GROUPS * SIZE))
        ids = tl.where(place == i, winner, ids)
        picked = tl.where(place == i, tl.sum(tl.where(live & (expert == winner), bits, 0)), picked)
        key = tl.where(expert == winner, ABSENT, key)
    chosen_scores = picked.to(tl.float32, bitcast=True)
    if NORMALIZE:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    tl.store(chosen + row * CHOICES + place, ids - first_held, place < CHOICES)
    tl.store(weights + row * CHOICES + place, tl.where(place < K, chosen_scores * scale, 1.0), place < CHOICES)


def route(
    x: Tensor,
    gate: Tensor,
    bias: Tensor,
    rule: RoutingRule,
    first: int,
    shared: bool,
    *,
    backend: Backend,
    invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    logits = split_linear(x, gate, invariant)
    group_size = len(gate) // rule.groups
    choices = rule.k + int(shared)
    chosen = x.new_empty(len(x), choices, dtype=torch.int32)
    weights = logits.new_empty(len(x), choices)
    if backend is Backend.HOPPER and not invariant and hopper_route.fits(logits, rule):
        hopper_route.route_into(Routes(chosen, weights), logits, bias, rule, first)
        return chosen, weights
    launch(
        _route_kernel, (len(x),), logits, bias, chosen, weights, logits.stride(0), rule.scale, first,
        SPLITS=len(logits), GROUPS=rule.groups, SIZE=group_size, TOP_GROUPS=rule.top_groups, K=rule.k,
        GROUP_SPAN=power_of_two(rule.groups), SIZE_SPAN=power_of_two(group_size), K_SPAN=power_of_two(choices),
        NORMALIZE=rule.normalize, CHOICES=choices, num_warps=1,
    )  # fmt: skip
    return chosen, weights


@triton.jit(do_not_specialize=["total"])
def _members_kernel(
    chosen: tl.tensor, counts: tl.tensor, members: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """List the (row, choice) pairs that went to one expert."""
    begin(PDL)
    expert = tl.program_id(0)
    count = 0
    members += expert.to(tl.int64) * total
    for start in range(0, total, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_member = (tl.load(chosen + pair, pair < total, -1) == expert).to(tl.int32)
        tl.store(members + count + tl.cumsum(is_member, 0) - 1, pair, is_member != 0)
        count += tl.sum(is_member)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["groups"])
def _activate_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, groups: tl.tensor, limit: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`swiglu`, then `quantize`. A program takes groups from several rows, since a rank's experts are narrow."""
    begin(PDL)
    group = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column = tl.arange(0, GROUP)[None, :]
    live = group[:, None] < groups
    at = group[:, None].to(tl.int64) * GROUP
    x += at + (group[:, None] // (WIDTH // GROUP)).to(tl.int64) * WIDTH + column
    gate = tl.load(x, live, 0.0).to(tl.float32)
    up = tl.load(x + WIDTH, live, 0.0).to(tl.float32)
    tile, scale = to_fp8(gated(gate, up, limit).to(tl.bfloat16).to(tl.float32), False)
    tl.store(values + at + column, tile, live)
    tl.store(scales + group, scale, group < groups)


def _activate(x: Tensor, limit: float, quantized: bool) -> tuple[Tensor, Tensor | None]:
    """SwiGLU, and if `quantized` its FP8 form."""
    if not quantized:
        return swiglu(x, limit), None
    width = x.shape[1] // 2
    if width % GROUP.value:
        return quantize(swiglu(x, limit), False)
    values, scales = operand_like(x[:, :width])
    groups = scales.numel()
    block = 1 if groups <= multiprocessors(x.device) else 8
    launch(_activate_kernel, (cdiv(groups, block),), x, values, scales, groups, limit, WIDTH=width, BLOCK=block)
    return values, scales


@triton.jit
def _mix_kernel(
    outputs: tl.tensor, chosen: tl.tensor, weights: tl.tensor, out: tl.tensor, EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of one row's weighted sum of its experts' outputs. It reads the routes before it waits."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    routes = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
    for i in tl.static_range(K):
        routes += ((tl.load(chosen + row * K + i), tl.load(weights + row * K + i)),)
    begin(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(K):
        expert, weight = routes[i]
        written = (column < WIDTH) & (expert >= 0) & (expert < EXPERTS)
        output = tl.load(outputs + (row * K + i) * WIDTH + column, written, 0.0).to(tl.float32)
        total += output * weight
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


def group_by_expert(chosen: Tensor, count: int) -> tuple[Tensor | None, Tensor]:
    """The `counts` and `members` that `grouped_linear` takes, for `count` experts."""
    if len(chosen) <= UNGROUPED_ROWS:
        return None, chosen.view(-1)
    counts = chosen.new_empty(count)
    members = chosen.new_empty(count, chosen.numel())
    launch(_members_kernel, (count,), chosen, counts, members, chosen.numel(), BLOCK=1024)
    return counts, members


def mix(outputs: Tensor, routes: Routes, count: int, dtype: torch.dtype) -> Tensor:
    """Each row's weighted sum of the outputs of those of its choices that are among the `count` experts."""
    rows, k = routes.chosen.shape
    width = outputs.shape[1]
    out = outputs.new_empty(rows, width, dtype=dtype)
    grid = rows, cdiv(width, MIX_COLUMNS)
    shapes = {"EXPERTS": count, "WIDTH": width, "K": k, "BLOCK": MIX_COLUMNS}
    launch(_mix_kernel, grid, outputs, *routes, out, **shapes, maxnreg=MIX_REGISTERS)
    return out


def experts(
    operand: Operand, routes: Routes, stacks: ExpertWeights, limit: float, dtype: torch.dtype, *, backend: Backend
) -> Tensor:
    if backend is Backend.HOPPER and thin.fits_experts(operand, routes, stacks):
        return thin.experts(operand, routes, stacks, limit)
    if backend is Backend.HOPPER and persistent.fits(operand, stacks):
        outputs = persistent.expert_outputs(operand, routes.chosen, stacks, limit)
        return mix(outputs, routes, len(stacks.down), dtype)
    return grouped_experts(operand, routes, stacks, limit, dtype)


def fused_moe(
    plain: Tensor,
    router: Router,
    rule: RoutingRule,
    operand: Operand,
    stacks: ExpertWeights,
    limit: float,
    exchange: Tensor,
    *,
    backend: Backend,
) -> Tensor:
    if backend is Backend.HOPPER and len(plain) <= fused.MAX_ROWS and fused.fits_layer(router, rule, stacks):
        return fused.fused_moe(plain, router, rule, operand, stacks, limit, exchange)
    routes = Routes(*route(plain, *router, rule, first=0, shared=True, backend=backend))
    return experts(operand, routes, stacks, limit, plain.dtype, backend=backend)


def grouped_experts(
    operand: Operand, routes: Routes, stacks: ExpertWeights, limit: float, dtype: torch.dtype
) -> Tensor:
    """`experts` as two grouped GEMMs, for any number of rows."""
    count = len(stacks.down)
    groups = group_by_expert(routes.chosen, count)
    gate_up = grouped_linear(*operand, stacks.gate_up, stacks.gate_up_scale, *groups)
    hidden = _activate(gate_up, limit, quantized=stacks.down_scale is not None)
    outputs = grouped_linear(*hidden, stacks.down, stacks.down_scale, *groups)
    return mix(outputs, routes, count, dtype)


def low_rank_update(inputs: Tensor, factors: list[Tensor], counts: Tensor | None, members: Tensor) -> Tensor:
    """Each expert's product with its two factors."""
    a, b = factors
    reduced = grouped_linear(inputs, None, a, None, counts, members)
    return grouped_linear(reduced, None, b, None, counts, members)


def adapted_experts(
    plain: Tensor, factors: list[Tensor], operand: Operand, routes: Routes, stacks: ExpertWeights, limit: float
) -> Tensor:
    count = len(stacks.down)
    groups = group_by_expert(routes.chosen, count)
    update = low_rank_update(plain, factors[:2], *groups)
    gate_up = grouped_linear(*operand, stacks.gate_up, stacks.gate_up_scale, *groups, onto=update)
    hidden = swiglu(gate_up, limit)
    values, scales = (hidden, None) if stacks.down_scale is None else quantize(hidden, False)
    update = low_rank_update(hidden, factors[2:], *groups)
    outputs = grouped_linear(values, scales, stacks.down, stacks.down_scale, *groups, onto=update)
    return mix(outputs, routes, count, plain.dtype)
