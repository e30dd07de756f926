"""Routing and expert MLPs, with no host wait."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.gemm import grouped_linear, split_linear
from dsa_runtime.kernels.hopper import thin
from dsa_runtime.kernels.launch import begin, launch, multiprocessors, power_of_two
from dsa_runtime.kernels.rowwise import operand_like, quantize, swiglu
from dsa_runtime.kernels.tiles import GROUP, NAN_KEY, from_key, gated, sum_splits, to_fp8, to_key
from dsa_runtime.memory.paging import cdiv

UNGROUPED_ROWS = 2  # so few share too few experts to pay for listing each one's rows


@triton.jit(do_not_specialize=["first_held"])
def _route_kernel(
    logits: tl.tensor, bias: tl.tensor, chosen: tl.tensor, weights: tl.tensor, split_stride: tl.tensor,
    scale: tl.tensor, first_held: tl.tensor, SPLITS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr, K: tl.constexpr, GROUP_SPAN: tl.constexpr, SIZE_SPAN: tl.constexpr, K_SPAN: tl.constexpr,
    NORMALIZE: tl.constexpr, CHOICES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    ABSENT: tl.constexpr = NAN_KEY - 1  # ranking by key leaves even a NaN row with K real experts
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUP_SPAN), tl.arange(0, SIZE_SPAN)[None, :]
    expert, live = group[:, None] * SIZE + member, (group[:, None] < GROUPS) & (member < SIZE)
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
    ids, picked = tl.full((K_SPAN,), GROUPS * SIZE, tl.int32), tl.zeros((K_SPAN,), tl.int32)
    bits = score.to(tl.int32, bitcast=True)  # a warp sums integers in one instruction
    for i in tl.static_range(K):
        winner = tl.min(tl.where(key == tl.max(key), expert, GROUPS * SIZE))
        ids = tl.where(place == i, winner, ids)
        picked = tl.where(place == i, tl.sum(tl.where(live & (expert == winner), bits, 0)), picked)
        key = tl.where(expert == winner, ABSENT, key)
    shares = picked.to(tl.float32, bitcast=True)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(chosen + row * CHOICES + place, ids - first_held, place < CHOICES)
    tl.store(weights + row * CHOICES + place, tl.where(place < K, shares * scale, 1.0), place < CHOICES)


def route(
    x: Tensor, gate: Tensor, bias: Tensor, k: int, groups: int, top_groups: int, normalize: bool, scale: float,
    first: int, shared: bool, invariant: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    logits = split_linear(x, gate, invariant)
    size, choices = len(gate) // groups, k + shared
    chosen, weights = x.new_empty(len(x), choices, dtype=torch.int32), logits.new_empty(len(x), choices)
    launch(
        _route_kernel, (len(x),), logits, bias, chosen, weights, logits.stride(0), scale, first, SPLITS=len(logits),
        GROUPS=groups, SIZE=size, TOP_GROUPS=top_groups, K=k, GROUP_SPAN=power_of_two(groups),
        SIZE_SPAN=power_of_two(size), K_SPAN=power_of_two(choices), NORMALIZE=normalize, CHOICES=choices, num_warps=1,
    )  # fmt: skip
    return chosen, weights


@triton.jit(do_not_specialize=["total"])
def _members_kernel(
    chosen: tl.tensor, counts: tl.tensor, members: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """List the (row, choice) pairs that went to one expert."""
    begin(PDL)
    expert, count = tl.program_id(0), 0
    members += expert.to(tl.int64) * total
    for start in range(0, total, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        mine = (tl.load(chosen + pair, pair < total, -1) == expert).to(tl.int32)
        tl.store(members + count + tl.cumsum(mine, 0) - 1, pair, mine != 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["groups"])
def _activate_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, groups: tl.tensor, limit: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`swiglu`, then `quantize`. A program takes groups from several rows, since a rank's experts are narrow."""
    begin(PDL)
    group, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, GROUP)[None, :]
    live, at = group[:, None] < groups, group[:, None].to(tl.int64) * GROUP
    x += at + (group[:, None] // (WIDTH // GROUP)).to(tl.int64) * WIDTH + column
    gate, up = tl.load(x, live, 0.0).to(tl.float32), tl.load(x + WIDTH, live, 0.0).to(tl.float32)
    tile, scale = to_fp8(gated(gate, up, limit).to(tl.bfloat16).to(tl.float32), False)
    tl.store(values + at + column, tile, live)
    tl.store(scales + group, scale, group < groups)


def _activate(x: Tensor, limit: float, quantized: bool) -> tuple[Tensor, Tensor | None]:
    if not quantized:
        return swiglu(x, limit), None
    if (width := x.shape[1] // 2) % GROUP.value:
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
    begin(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(K):
        expert = tl.load(chosen + row * K + i)
        written = (column < WIDTH) & (expert >= 0) & (expert < EXPERTS)
        output = tl.load(outputs + (row * K + i) * WIDTH + column, written, 0.0).to(tl.float32)
        total += output * tl.load(weights + row * K + i)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


def _group(chosen: Tensor, count: int) -> tuple[Tensor | None, Tensor]:
    if len(chosen) <= UNGROUPED_ROWS:
        return None, chosen.view(-1)
    counts, members = chosen.new_empty(count), chosen.new_empty(count, chosen.numel())
    launch(_members_kernel, (count,), chosen, counts, members, chosen.numel(), BLOCK=1024)
    return counts, members


def _mix(outputs: Tensor, chosen: Tensor, weights: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    (rows, k), width = chosen.shape, outputs.shape[1]
    out, grid = outputs.new_empty(rows, width, dtype=dtype), (rows, cdiv(width, 1024))
    launch(_mix_kernel, grid, outputs, chosen, weights, out, EXPERTS=count, WIDTH=width, K=k, BLOCK=1024)
    return out


def experts(
    x: Tensor, x_scale: Tensor | None, chosen: Tensor, weights: Tensor, gate_up: Tensor, gate_up_scale: Tensor | None,
    down: Tensor, down_scale: Tensor | None, limit: float, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    if x_scale is not None and gate_up_scale is not None and down_scale is not None:  # noqa: SIM102
        if thin.fits_experts(x, chosen, down):
            return thin.experts(x, x_scale, chosen, weights, gate_up, gate_up_scale, down, down_scale, limit)
    return grouped_experts(x, x_scale, chosen, weights, gate_up, gate_up_scale, down, down_scale, limit, dtype)


def grouped_experts(
    x: Tensor, x_scale: Tensor | None, chosen: Tensor, weights: Tensor, gate_up: Tensor, gate_up_scale: Tensor | None,
    down: Tensor, down_scale: Tensor | None, limit: float, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    groups = _group(chosen, len(down))
    hidden = _activate(grouped_linear(x, x_scale, gate_up, gate_up_scale, *groups), limit, down_scale is not None)
    return _mix(grouped_linear(*hidden, down, down_scale, *groups), chosen, weights, len(down), dtype)


def adapted_experts(
    plain: Tensor, factors: list[Tensor], x: Tensor, x_scale: Tensor | None, chosen: Tensor, weights: Tensor,
    gate_up: Tensor, gate_up_scale: Tensor | None, down: Tensor, down_scale: Tensor | None, limit: float,
) -> Tensor:  # fmt: skip
    groups = _group(chosen, len(down))

    def update(inputs: Tensor, own: list[Tensor]) -> Tensor:
        return grouped_linear(grouped_linear(inputs, None, own[0], None, *groups), None, own[1], None, *groups)

    hidden = swiglu(grouped_linear(x, x_scale, gate_up, gate_up_scale, *groups, update(plain, factors[:2])), limit)
    values, scales = (hidden, None) if down_scale is None else quantize(hidden, False)
    outputs = grouped_linear(values, scales, down, down_scale, *groups, update(hidden, factors[2:]))
    return _mix(outputs, chosen, weights, len(down), plain.dtype)
