"""A whole mixture of experts in one op, against float64."""

from functools import cache

import pytest
import torch

from dsa_runtime.kernels.arguments import ExpertWeights, Operand, Router, RoutingRule
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper.fused_moe import MAX_ROWS, exchange_words, fits_layer
from dsa_runtime.ops.moe import fused_moe
from dsa_runtime.ops.rowwise import quantize, rms_norm_fp8
from tests.ops.overlap import assert_same_without_overlap
from tests.ops.test_hopper_gemms import exact_experts, worst_row
from tests.tensors import BF16, FP8, I32, both_backends, error, poisoned, same_bits

pytestmark = pytest.mark.usefixtures("on_device")

# The routed experts, the hidden size, the experts' width and the rule.
LAYERS = {
    "glm": (256, 6144, 256, RoutingRule(8, 1, 1, True, 2.5)),
    "deepseek": (256, 7168, 256, RoutingRule(8, 8, 4, True, 2.5)),
    "flash": (288, 4096, 256, RoutingRule(8, 1, 1, True, 2.5)),
    "few experts": (32, 4096, 256, RoutingRule(3, 1, 1, False, 1.0)),
    "tiny": (8, 256, 128, RoutingRule(2, 4, 2, True, 1.5)),
}


def random_stack(count, outputs, inputs):
    """Blocks of different sizes, so that a misplaced scale shows."""
    values = torch.empty(count, outputs, inputs, dtype=FP8)
    for matrix in values:
        matrix.copy_(torch.randn(outputs, inputs).mul_(100).clamp_(-448, 448))
    return values, (torch.rand(count, outputs // 128, inputs // 128) + 0.25) * inputs**-0.5 / 100


@cache
def stacks_of(name):
    experts, hidden, width, _ = LAYERS[name]
    return ExpertWeights(*random_stack(experts + 1, 2 * width, hidden), *random_stack(experts + 1, hidden, width))


@pytest.fixture(scope="module", autouse=True)
def free_the_stacks():
    yield
    stacks_of.cache_clear()


class Layer:
    def __init__(self, name, backend=Backend.HOPPER):
        self.experts, self.hidden, _, self.rule = LAYERS[name]
        weight = torch.randn(self.experts, self.hidden) * self.hidden**-0.5
        self.router = Router(weight.to(BF16), torch.randn(self.experts) / 50)
        self.stacks = stacks_of(name)
        self.exchange = torch.zeros(exchange_words(self.experts, self.rule.k), dtype=I32)
        self.op = fused_moe.pick(backend)
        assert name == "tiny" or fits_layer(self.router, self.rule, self.stacks)

    def __call__(self, x, operand=None, limit=torch.inf):
        operand = operand or Operand(*quantize.reference(x, False))
        poisoned(x.shape, BF16)  # the allocator hands this memory to the kernel
        return self.op(x, self.router, self.rule, operand, self.stacks, limit, self.exchange)

    def random_rows(self, rows):
        """Groups of different sizes, so that a misplaced scale shows."""
        sizes = torch.rand(rows, self.hidden // 128).repeat_interleave(128, 1) + 0.5
        return (torch.randn(rows, self.hidden) * sizes).to(BF16)

    def route_by_hand(self, scores):
        """One row's experts and weights, with the shared expert last. Python's sort keeps the lower of equals first."""
        ranks = [score + bias for score, bias in zip(scores, self.router.bias.tolist(), strict=True)]
        size = self.experts // self.rule.groups
        groups = [range(first, first + size) for first in range(0, self.experts, size)]
        groups.sort(key=lambda group: -sum(sorted(ranks[expert] for expert in group)[-2:]))
        allowed = sorted(expert for group in groups[: self.rule.top_groups] for expert in group)
        chosen = sorted(allowed, key=lambda expert: -ranks[expert])[: self.rule.k]
        total = sum(scores[expert] for expert in chosen) if self.rule.normalize else 1
        weights = [scores[expert] / total * self.rule.scale for expert in chosen]
        return [*chosen, self.experts], [*weights, 1.0]

    def exact(self, x, limit=torch.inf):
        scores = (x.double() @ self.router.weight.double().T).sigmoid()
        chosen, weights = zip(*map(self.route_by_hand, scores.tolist()), strict=True)
        routes = torch.tensor(chosen), torch.tensor(weights)
        return exact_experts(quantize.reference(x, False), routes, self.stacks, limit)


@both_backends
def test_a_layer_that_the_one_kernel_lacks(backend):
    layer = Layer("tiny", backend)
    x = layer.random_rows(3)
    assert error(layer(x, limit=0.5), layer.exact(x, 0.5)) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["glm", "deepseek", "flash", "few experts"])
def test_any_rows_after_any_others(name):
    layer = Layer(name)
    for rows in (1, MAX_ROWS, 2, MAX_ROWS + 1, 4, 1, 5):
        limit = 0.3 if rows % 2 else torch.inf
        x = layer.random_rows(rows)
        assert worst_row(layer(x, limit=limit), layer.exact(x, limit)) < 2e-2, rows


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["glm", "deepseek"])
def test_equal_scores_go_to_the_lowest_experts_and_groups(name):
    layer = Layer(name)
    layer.router.weight.zero_()
    layer.router.bias.copy_(torch.arange(layer.experts) % 19 == 18)
    x = layer.random_rows(MAX_ROWS)
    assert worst_row(layer(x), layer.exact(x)) < 2e-2


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, MAX_ROWS])
def test_a_row_of_nan_reaches_no_other_row(rows):
    layer = Layer("deepseek")
    x = layer.random_rows(rows)
    operand = Operand(*quantize.reference(x, False))
    clean = layer(x, operand)
    for tensor in operand:
        tensor.view(torch.uint8)[::2] = 255
    found = layer(x, operand)
    assert found[::2].isnan().all()
    assert same_bits(found[1::2], clean[1::2])

    # These rows now choose other experts, which changes the order in which every row's float32 sum is taken.
    x.view(torch.uint8)[::2] = 255
    found = layer(x, operand)
    assert found[::2].isnan().all()
    assert worst_row(found[1::2], clean[1::2].double()) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 8, 40])
def test_a_graph_of_overlapping_launches_gives_the_bits_of_a_run_that_waits(rows):
    layer = Layer("glm")
    start = layer.random_rows(rows)
    gain = torch.ones(layer.hidden)

    def layers():
        x = start
        for _ in range(5):  # an odd number, so that replays begin with either of the exchange's buffers
            x, *operand = rms_norm_fp8.pick(Backend.HOPPER)(x, gain, 1e-6)
            x = layer.op(x, layer.router, layer.rule, Operand(*operand), layer.stacks, torch.inf, layer.exchange)
        return x

    assert_same_without_overlap(layers, replays=200)
