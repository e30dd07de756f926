"""Routing and expert MLPs, with no host wait."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.gemm import grouped_linear, split_linear
from dsa_runtime.kernels.launch import begin, launch, power_of_two
from dsa_runtime.kernels.rowwise import quantize, swiglu
from dsa_runtime.kernels.tiles import NAN_KEY, from_key, sum_splits, to_key
from dsa_runtime.memory.layout import cdiv


@triton.jit(do_not_specialize=["split_stride"])
def _route_kernel(
    logits: tl.tensor, bias: tl.tensor, chosen: tl.tensor, weights: tl.tensor, split_stride: tl.tensor,
    scale: tl.tensor, SPLITS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr,
    K: tl.constexpr, GROUP_SPAN: tl.constexpr, SIZE_SPAN: tl.constexpr, K_SPAN: tl.constexpr,
    NORMALIZE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    begin(PDL)
    ABSENT: tl.constexpr = NAN_KEY - 1  # ranking by key leaves even a NaN row with K real experts
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUP_SPAN), tl.arange(0, SIZE_SPAN)[None, :]
    expert, live = group[:, None] * SIZE + member, (group[:, None] < GROUPS) & (member < SIZE)
    score = tl.sigmoid(sum_splits(logits + row * GROUPS * SIZE + expert, split_stride, live, SPLITS))
    key = tl.where(live, to_key(score + tl.load(bias + expert, live, 0.0)), ABSENT)
    if TOP_GROUPS < GROUPS:
        best = tl.max(key, 1)
        first = tl.min(tl.where(key == best[:, None], member, SIZE), 1)
        second = tl.max(tl.where(member == first[:, None], ABSENT, key), 1)
        rank = tl.where(group < GROUPS, to_key(from_key(best) + from_key(second)), ABSENT)
        tied = (rank[None, :] == rank[:, None]) & (group[None, :] < group[:, None])
        ahead = tl.sum(((rank[None, :] > rank[:, None]) | tied).to(tl.int32), 1)
        key = tl.where(ahead[:, None] < TOP_GROUPS, key, ABSENT)

    place = tl.arange(0, K_SPAN)
    ids, picked = tl.zeros((K_SPAN,), tl.int32), tl.zeros((K_SPAN,), tl.float32)
    for i in tl.static_range(K):
        winner = tl.min(tl.where(key == tl.max(key), expert, GROUPS * SIZE))
        ids = tl.where(place == i, winner, ids)
        picked = tl.where(place == i, tl.sum(tl.where(live & (expert == winner), score, 0.0)), picked)
        key = tl.where(expert == winner, ABSENT, key)
    if NORMALIZE:
        picked /= tl.sum(picked) + 1e-20
    tl.store(chosen + row * K + place, ids, place < K)
    tl.store(weights + row * K + place, picked * scale, place < K)


def route(
    x: Tensor, gate: Tensor, bias: Tensor, k: int, groups: int, top_groups: int, normalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    logits, size = split_linear(x, gate), len(gate) // groups
    chosen, weights = x.new_empty(len(x), k, dtype=torch.int32), logits.new_empty(len(x), k)
    launch(
        _route_kernel, (len(x),), logits, bias, chosen, weights, logits.stride(0), scale, SPLITS=len(logits),
        GROUPS=groups, SIZE=size, TOP_GROUPS=top_groups, K=k, GROUP_SPAN=power_of_two(groups),
        SIZE_SPAN=power_of_two(size), K_SPAN=power_of_two(k), NORMALIZE=normalize, num_warps=1,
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


@triton.jit
def _mix_kernel(
    outputs: tl.tensor, weights: tl.tensor, shared: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, K: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    begin(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    total = tl.load(shared + row * WIDTH + column, live, 0.0).to(tl.float32)
    for i in tl.static_range(K):
        output = tl.load(outputs + (row * K + i) * WIDTH + column, live, 0.0).to(tl.float32)
        total += output * tl.load(weights + row * K + i)
    tl.store(out + row * WIDTH + column, total, live)


def experts(
    x: Tensor, x_scale: Tensor | None, chosen: Tensor, weights: Tensor, gate_up: Tensor, gate_up_scale: Tensor | None,
    down: Tensor, down_scale: Tensor | None, shared: Tensor,
) -> Tensor:  # fmt: skip
    (rows, k), width = chosen.shape, shared.shape[1]
    counts, members = chosen.new_empty(len(down)), chosen.new_empty(len(down), rows * k)
    launch(_members_kernel, (len(down),), chosen, counts, members, rows * k, BLOCK=1024)
    hidden = swiglu(grouped_linear(x, x_scale, gate_up, gate_up_scale, counts, members))
    hidden, hidden_scale = (hidden, None) if down_scale is None else quantize(hidden, False)
    outputs = grouped_linear(hidden, hidden_scale, down, down_scale, counts, members)
    out = torch.empty_like(shared)
    launch(_mix_kernel, (rows, cdiv(width, 1024)), outputs, weights, shared, out, WIDTH=width, K=k, BLOCK=1024)
    return out
