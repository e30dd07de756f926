import pytest
import torch

from dsa_runtime.kernels.gemm import split_linear
from dsa_runtime.ops.linear import linear, per_head
from dsa_runtime.ops.moe import experts, route
from dsa_runtime.ops.rowwise import quantize
from tests.tensors import BF16, both_paths, error, on_gpu, random_weight

pytestmark = pytest.mark.usefixtures("on_device")


def meaning(values, scale, block):
    if scale is None:
        return values.double()
    return values.double() * torch.kron(scale, torch.ones(block, 128))[: len(values), : values.shape[1]]


@both_paths
@pytest.mark.parametrize("form", ["fp8", "fp8 weight", "bf16"])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 200, 384), (37, 130, 208), (515, 576, 128), on_gpu(6, 2624, 6144), on_gpu(1000, 7168, 16384)],
)
def test_linear(tuned, form, rows, outputs, inputs):
    x, weight = torch.randn(rows, inputs, dtype=BF16), random_weight(outputs, inputs, form != "bf16")
    operand = quantize.reference(x, False) if form == "fp8" else (x, None)
    out = linear.pick(tuned)(*operand, *weight, torch.float32)
    # Hopper sums FP8 products with about 14 bits. An FP8 weight under a BF16 input is rounded to BF16.
    bound = {"fp8": 1e-3, "fp8 weight": 3e-3, "bf16": 1e-4}[form]
    assert error(out, meaning(*operand, 1) @ meaning(*weight, 128).T) < bound


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(3, 160, 768), (40, 9, 208), on_gpu(4096, 192, 7168)])
def test_split_products_sum_to_the_whole(rows, outputs, inputs):
    x, (weight, _) = torch.randn(rows, inputs, dtype=BF16), random_weight(outputs, inputs, False)
    assert error(split_linear(x, weight).sum(0), x.double() @ weight.double().T) < 1e-4


def test_per_head():
    x, weight = torch.randn(5, 3, 20)[..., :12], torch.randn(3, 7, 12).mT
    assert error(per_head.tuned(x, weight), torch.einsum("rha,hab->rhb", x.double(), weight.double())) < 1e-6


@pytest.mark.parametrize(
    ("hidden", "count", "k", "groups", "top_groups", "normalize"),
    [
        (256, 8, 2, 1, 1, True),
        (128, 18, 3, 3, 2, False),
        on_gpu(6144, 256, 8, 1, 1, True),
        on_gpu(7168, 256, 8, 8, 4, True),
    ],
)
def test_route(hidden, count, k, groups, top_groups, normalize):
    x, (gate, _) = torch.randn(9, hidden, dtype=BF16), random_weight(count, hidden, False)
    arguments = gate, torch.randn(count) / 4 - 1, k, groups, top_groups, normalize, 2.5
    (chosen, weights), expected = route.tuned(x, *arguments), route.reference(x, *arguments)
    assert torch.equal(chosen, expected[0])
    assert error(weights, expected[1]) < 1e-4
    x[0] = torch.nan
    picks = route.tuned(x, *arguments)[0][0].tolist()
    assert len(set(picks) & set(range(count))) == k


@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.parametrize(
    ("rows", "hidden", "width", "count", "k"),
    [(1, 128, 128, 6, 2), (45, 256, 128, 6, 3), on_gpu(6, 6144, 2048, 16, 8), on_gpu(1500, 7168, 2048, 16, 8)],
)
def test_experts(fp8, rows, hidden, width, count, k):
    def stack(outputs, inputs):
        weights, scales = zip(*(random_weight(outputs, inputs, fp8) for _ in range(count)), strict=True)
        return torch.stack(weights), torch.stack(scales) if fp8 else None

    x = torch.randn(rows, hidden, dtype=BF16)
    preference = torch.rand(rows, count)
    preference[:, 1], preference[:, 2] = -1, 2  # an idle expert, and one that takes every row
    routes = preference.topk(k).indices.int(), torch.rand(rows, k)
    operand = quantize.reference(x, False) if fp8 else (x, None)
    arguments = *operand, *routes, *stack(2 * width, hidden), *stack(hidden, width), torch.randn_like(x) / 8
    assert error(experts.tuned(*arguments), experts.reference(*arguments)) < 1e-2
