"""The wgmma kernels for FP8 experts and dense products, against float64."""

import pytest
import torch

from dsa_runtime.kernels.arguments import ExpertWeights, Operand, Routes
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import cluster_linear
from dsa_runtime.kernels.hopper import experts as persistent
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.moe import experts
from dsa_runtime.ops.rowwise import quantize, rms_norm_fp8
from tests.ops.overlap import assert_same_without_overlap
from tests.ops.test_linear import meaning
from tests.tensors import BF16, FP8, error, poisoned, random_weight, same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]

COUNT = 12
CHOICES = 3
HIDDEN = 1024
WIDTH = 256


def random_operand(rows, inputs):
    """Groups of different sizes, so that a misplaced scale shows."""
    sizes = torch.rand(rows, inputs // 128).repeat_interleave(128, 1) + 0.25
    return Operand(*quantize.reference(torch.randn(rows, inputs) * sizes, False))


def random_stacks():
    def stack(outputs, inputs):
        return map(torch.stack, zip(*(random_weight(outputs, inputs, True) for _ in range(COUNT)), strict=True))

    return ExpertWeights(*stack(2 * WIDTH, HIDDEN), *stack(HIDDEN, WIDTH))


def random_routes(rows):
    """Expert 0 takes every row and expert 1 none. The choices -1 and COUNT are another rank's."""
    preference = torch.rand(rows, COUNT + 2)
    preference[:, 1] = 2
    preference[:, 2] = -1
    return Routes(preference.topk(CHOICES).indices.int() - 1, torch.rand(rows, CHOICES) + 0.1)


def run_experts(operand, routes, stacks, limit=torch.inf):
    assert persistent.fits(operand, stacks)
    poisoned((routes.chosen.numel(), HIDDEN), BF16)  # the allocator hands this memory to the kernel
    return experts.pick(Backend.HOPPER)(operand, routes, stacks, limit, BF16)


def exact_experts(operand, routes, stacks, limit):
    """In float64, with the roundings of the op's contract."""
    x = meaning(*operand, 1)
    chosen, weights = routes
    total = torch.zeros_like(x)
    for expert in set(chosen.flatten().tolist()) & set(range(len(stacks.down))):
        gate_up = x @ meaning(stacks.gate_up[expert], stacks.gate_up_scale[expert], 128).T
        gate, up = gate_up.to(BF16).double().chunk(2, dim=1)
        activations = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        groups = activations.to(BF16).float().unflatten(1, (-1, 128))
        scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-4) / 448
        rounded = ((groups / scales).to(FP8).double() * scales).flatten(1)
        output = rounded @ meaning(stacks.down[expert], stacks.down_scale[expert], 128).T
        total += output.to(BF16) * (weights * (chosen == expert)).sum(1, keepdim=True).double()
    return total


def worst_row(actual, expected):
    return ((actual.double() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


# Expert 0 gets both sides of each width of wgmma, then several tiles.
@pytest.mark.parametrize("rows", [9, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129, 144, 145, 160, 161, 483, 4500])
def test_experts_in_every_width_of_tile(rows):
    limit = 0.3 if rows % 2 else torch.inf
    arguments = random_operand(rows, HIDDEN), random_routes(rows), random_stacks(), limit
    found = run_experts(*arguments)
    expected = exact_experts(*arguments)
    assert error(found, expected) < 1e-2
    assert worst_row(found, expected) < 5e-2


def test_rows_that_chose_only_other_ranks_experts_get_zeros():
    routes = Routes(torch.full((20, CHOICES), COUNT, dtype=torch.int32), torch.ones(20, CHOICES))
    assert not run_experts(random_operand(20, HIDDEN), routes, random_stacks()).any()


def test_a_row_of_nan_reaches_no_other_row():
    operand, routes, stacks = random_operand(200, HIDDEN), random_routes(200), random_stacks()
    clean = run_experts(operand, routes, stacks)
    operand.x_scale[::2] = torch.nan
    found = run_experts(operand, routes, stacks)
    assert found[::2].isnan().all()
    assert same_bits(found[1::2], clean[1::2])


@pytest.mark.parametrize(("outputs", "inputs"), [(2624, 6144), (6144, 2048), (80, 512)])
@pytest.mark.parametrize("rows", [9, 17, 40, 64, 99, 136, 260, 520])
def test_linear_in_every_tiling(rows, outputs, inputs):
    operand, weight = random_operand(rows, inputs), random_weight(outputs, inputs, True)
    assert rows > cluster_linear.ANY_SIZE_ROWS or cluster_linear.fits(*operand, weight[0], BF16)
    poisoned((rows, outputs), BF16)
    found = linear.pick(Backend.HOPPER)(*operand, *weight, BF16)
    assert worst_row(found, meaning(*operand, 1) @ meaning(*weight, 128).T) < 4e-3


@pytest.mark.parametrize("rows", [4, 12, 130, 1500])
def test_a_graph_of_overlapping_launches_gives_the_bits_of_a_run_that_waits(rows):
    start = torch.randn(rows, HIDDEN, dtype=BF16)
    gain = torch.ones(HIDDEN)
    weight = random_weight(HIDDEN, HIDDEN, True)
    stacks = random_stacks()
    routings = [random_routes(rows) for _ in range(4)]

    def layers():
        x = start
        for routes in routings:
            _, *normed = rms_norm_fp8.pick(Backend.HOPPER)(x, gain, 1e-6)
            projected = linear.pick(Backend.HOPPER)(*normed, *weight, BF16)
            operand = Operand(*quantize.pick(Backend.HOPPER)(projected, False))
            x = experts.pick(Backend.HOPPER)(operand, routes, stacks, torch.inf, BF16)
        return x

    assert_same_without_overlap(layers, replays=50)
