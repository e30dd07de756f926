import pytest
import torch

from dsa_runtime.kernels.arguments import ExpertWeights, Operand, Routes, RoutingRule
from dsa_runtime.kernels.gemm import split_linear
from dsa_runtime.ops.linear import absorb, linear, per_head
from dsa_runtime.ops.moe import adapted_experts, experts, route
from dsa_runtime.ops.rowwise import quantize, rope
from tests.tensors import BF16, angle_table, both_backends, error, on_gpu, random_weight, tuned_backend

pytestmark = pytest.mark.usefixtures("on_device")


def meaning(values, scale, block):
    if scale is None:
        return values.double()
    return values.double() * torch.kron(scale, torch.ones(block, 128))[: len(values), : values.shape[1]]


@both_backends
@pytest.mark.parametrize("form", ["fp8", "fp8 weight", "bf16"])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 200, 384), (37, 130, 208), (515, 576, 128), on_gpu(6, 2624, 6144), on_gpu(1000, 7168, 16384)],
)
def test_linear(backend, form, rows, outputs, inputs):
    x, weight = torch.randn(rows, inputs, dtype=BF16), random_weight(outputs, inputs, form != "bf16")
    operand = quantize.reference(x, False) if form == "fp8" else (x, None)
    out = linear.pick(backend)(*operand, *weight, torch.float32)
    # Hopper sums FP8 products with about 14 bits. An FP8 weight under a BF16 input is rounded to BF16.
    bound = {"fp8": 1e-3, "fp8 weight": 3e-3, "bf16": 1e-4}[form]
    assert error(out, meaning(*operand, 1) @ meaning(*weight, 128).T) < bound


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(3, 160, 768), (40, 9, 208), on_gpu(4096, 192, 7168)])
def test_split_products_sum_to_the_whole(rows, outputs, inputs):
    x, (weight, _) = torch.randn(rows, inputs, dtype=BF16), random_weight(outputs, inputs, False)
    assert error(split_linear(x, weight).sum(0), x.double() @ weight.double().T) < 1e-4


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [on_gpu(1, 2624, 6144), on_gpu(5, 6144, 2048), on_gpu(11, 48, 1536), on_gpu(8, 7168, 16384), on_gpu(2, 16, 128)],
)
def test_a_few_rows(rows, outputs, inputs):
    x = torch.randn(rows, inputs) * torch.rand(rows, inputs // 128).repeat_interleave(128, 1)
    operand, weight = quantize.reference(x, False), random_weight(outputs, inputs, True)
    assert (
        error(linear.pick(tuned_backend())(*operand, *weight, BF16), meaning(*operand, 1) @ meaning(*weight, 128).T)
        < 3e-3
    )


@both_backends
@pytest.mark.parametrize(("rows", "a", "b"), [(1, 192, 70), (19, 20, 32), (70, 16, 8), on_gpu(6, 512, 256)])
def test_per_head(backend, rows, a, b):
    x, weight = torch.randn(rows, 3, a + 64, dtype=BF16), torch.randn(3, b, a, dtype=BF16).mT
    expected = torch.einsum("rha,hab->rhb", x[..., :a].double(), weight.double())
    assert error(per_head.pick(backend)(x[..., :a], weight), expected) < 3e-3
    turning = angle_table(100), torch.randint(100, (rows,), dtype=torch.int32), rows == 1
    absorbed, rotated = absorb.pick(backend)(x, weight.contiguous(), *turning)
    assert error(absorbed, expected) < 3e-3
    assert error(rotated, rope.reference(x[..., a:].float(), *turning)) < 3e-3


@pytest.mark.parametrize(
    ("hidden", "count", "k", "groups", "top_groups", "normalize"),
    [
        (1024, 8, 2, 1, 1, True),
        (128, 18, 3, 3, 2, False),
        on_gpu(256, 96, 5, 3, 2, False),
        on_gpu(4096, 288, 8, 1, 1, True),
        on_gpu(6144, 256, 8, 1, 1, True),
        on_gpu(7168, 256, 8, 8, 4, True),
    ],
)
def test_route(hidden, count, k, groups, top_groups, normalize):
    x, (gate, _) = torch.randn(9, hidden, dtype=BF16), random_weight(count, hidden, False)
    first = 0 if normalize else 6
    arguments = gate, torch.randn(count) / 4 - 1, RoutingRule(k, groups, top_groups, normalize, 2.5), first, normalize
    (chosen, weights), expected = route.pick(tuned_backend())(x, *arguments), route.reference(x, *arguments)
    assert torch.equal(chosen, expected[0])
    assert error(weights, expected[1]) < 1e-4
    x[0] = torch.nan
    picks = route.pick(tuned_backend())(x, *arguments)[0][0].tolist()
    assert len({pick + first for pick in picks} & set(range(count))) == k


@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.parametrize(
    ("rows", "hidden", "width", "count", "k"),
    [
        (2, 768, 128, 4, 5),
        (45, 256, 128, 6, 3),
        on_gpu(6, 6144, 2048, 16, 8),
        on_gpu(1, 6144, 256, 16, 9),
        on_gpu(12, 6144, 256, 64, 9),
        on_gpu(64, 6144, 256, 64, 9),
        on_gpu(1500, 7168, 2048, 16, 8),
    ],
)
def test_experts(fp8, rows, hidden, width, count, k):
    def stack(outputs, inputs, fp8=fp8):
        weights, scales = zip(*(random_weight(outputs, inputs, fp8) for _ in range(count)), strict=True)
        return torch.stack(weights), torch.stack(scales) if fp8 else None

    x = torch.randn(rows, hidden, dtype=BF16)
    preference = torch.rand(rows, count + 2)  # the first and the last are another rank's
    preference[:, 2], preference[:, 3] = -1, 2  # an idle expert, and one that takes every row
    routes = Routes(preference.topk(k).indices.int() - 1, torch.rand(rows, k))
    operand = quantize.reference(x, False) if fp8 else (x, None)
    stacks = ExpertWeights(*stack(2 * width, hidden), *stack(hidden, width))
    arguments = Operand(*operand), routes, stacks, 0.7 if k % 2 else torch.inf, BF16
    assert error(experts.pick(tuned_backend())(*arguments), experts.reference(*arguments)) < 1e-2
    shapes = (8, hidden), (2 * width, 8), (24, width), (hidden, 24)
    adapted = x, [stack(*shape, False)[0] for shape in shapes], *arguments[:-1]
    assert error(adapted_experts.pick(tuned_backend())(*adapted), adapted_experts.reference(*adapted)) < 1e-2
