"""Each head's products for many rows, with their RoPE and their quantization."""

import pytest
import torch

from dsa_runtime.ops.linear import absorb, per_head_fp8
from dsa_runtime.ops.rowwise import quantize
from tests.tensors import BF16, I32, angle_table, both_backends, error, on_gpu, same_bits, tuned_backend

pytestmark = pytest.mark.usefixtures("on_device")


@both_backends
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("rows", "heads", "a", "b"), [(70, 2, 128, 256), on_gpu(404, 8, 192, 512), on_gpu(1100, 16, 128, 512)]
)
def test_absorb(backend, interleaved, rows, heads, a, b):
    queries = torch.randn(rows, heads, a + 64, dtype=BF16)
    weight = torch.randn(heads, a + 32, b, dtype=BF16)[:, :a]
    table = angle_table(100)
    positions = torch.randint(100, (rows,), dtype=I32)
    absorbed, rotated = absorb.pick(backend)(queries, weight, table, positions, interleaved)
    assert error(absorbed, torch.einsum("rha,hab->rhb", queries[..., :a].double(), weight.double())) < 3e-3

    def as_complex(vectors):
        pairs = vectors.double().unflatten(2, (32, 2)) if interleaved else vectors.double().unflatten(2, (2, 32)).mT
        return torch.complex(pairs[..., 0], pairs[..., 1])

    expected = as_complex(queries[..., a:]) * torch.complex(*table[positions, None].double().chunk(2, dim=2))
    assert error(torch.view_as_real(as_complex(rotated)), torch.view_as_real(expected)) < 3e-3


@both_backends
@pytest.mark.parametrize(
    ("rows", "heads", "a", "b"),
    [(5, 2, 64, 128), (70, 4, 64, 32), (70, 2, 128, 256), on_gpu(404, 8, 512, 256), on_gpu(1100, 16, 512, 128)],
)
def test_per_head_fp8(backend, rows, heads, a, b):
    x = torch.randn(rows, heads, a, dtype=BF16) * (torch.rand(rows, heads, 1, dtype=BF16) + 0.1)
    weight = torch.randn(heads, b + 32, a, dtype=BF16)[:, 32:].mT
    values, scales = per_head_fp8.pick(backend)(x, weight)
    groups = torch.einsum("rha,hab->rhb", x.double(), weight.double()).reshape(rows, -1, 128)
    assert error(scales, groups.abs().amax(2) / 448) < 3e-3
    assert error(values.double().view(groups.shape) * scales[..., None], groups) < 0.028  # FP8's rounding


@pytest.mark.gpu
def test_per_head_fp8_rounds_exactly_as_quantize_does():
    x = torch.randn(300, 2, 128, dtype=BF16)
    x[7] = 0
    values, scales = per_head_fp8.pick(tuned_backend())(x, torch.eye(128, dtype=BF16).repeat(2, 1, 1))
    expected_values, expected_scales = quantize.reference(x.flatten(1), False)
    assert same_bits(scales, expected_scales)
    assert torch.equal(values.float(), expected_values.float())
