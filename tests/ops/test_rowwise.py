import pytest
import torch

from dsa_runtime.ops.rowwise import add_rms_norm, add_rms_norm_fp8, quantize, rms_norm, rms_norm_fp8, rope, swiglu
from tests.tensors import BF16, angle_table, both_backends, error, ints, tuned_backend

pytestmark = pytest.mark.usefixtures("on_device")


@both_backends
@pytest.mark.parametrize("width", [96, 1536, 7168])
def test_norms(backend, width):
    x, residual = torch.randn(3, width + 64, dtype=BF16)[:, :width], torch.randn(3, width, dtype=BF16)
    gain = torch.randn(width)

    def expected(v):
        return v.double() / (v.double().square().mean(1, keepdim=True) + 0.1).sqrt() * gain

    assert error(rms_norm.pick(backend)(x, gain, 0.1), expected(x)) < 3e-3
    out, total = add_rms_norm.pick(backend)(x.contiguous(), residual, gain, 0.1)
    assert torch.equal(total, x + residual)
    assert error(out, expected(total)) < 3e-3
    for plain, (normed, *_, values, scales) in (
        (x, rms_norm_fp8.pick(backend)(x, gain, 0.1)),
        (total, add_rms_norm_fp8.pick(backend)(x.contiguous(), residual, gain, 0.1)),
    ):
        assert error(normed, expected(plain)) < 3e-3
        wanted = quantize.reference(normed, False)
        assert torch.equal(values.float(), wanted[0].float()) and torch.equal(scales, wanted[1])


@both_backends
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("heads", "width"), [(1, 128), (20, 64)])
def test_rope_multiplies_pairs_as_complex_numbers(backend, interleaved, heads, width):
    x, positions = torch.randn(3, heads, 256)[..., -width:], ints([0, 7, 99])
    turn = torch.polar(torch.ones(32), positions[:, None, None] * 1e4 ** (-torch.arange(32) / 32))
    real, imaginary = (slice(0, 64, 2), slice(1, 64, 2)) if interleaved else (slice(0, 32), slice(32, 64))
    expected = x.clone()
    turned = torch.complex(x[..., real], x[..., imaginary]) * turn
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    assert error(rope.pick(backend)(x, angle_table(100), positions, interleaved), expected) < 1e-6


@both_backends
def test_swiglu(backend):
    x = torch.randn(3, 2 * 1100, dtype=BF16) * 4
    gate, up = x.double().chunk(2, dim=1)
    assert error(swiglu.pick(backend)(x, torch.inf), gate / (1 + (-gate).exp()) * up) < 3e-3
    gate, up = gate.clip(max=3), up.clip(-3, 3)
    assert error(swiglu.pick(backend)(x, 3.0), gate / (1 + (-gate).exp()) * up) < 3e-3


@both_backends
@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize("width", [200, 6144])
def test_quantize_is_within_half_a_step(backend, ue8m0, width):
    x = torch.randn(3, width) * torch.logspace(-2, 2, width)
    values, scales = quantize.pick(backend)(x, ue8m0)
    amax = torch.stack([group.abs().amax(1) for group in x.split(128, dim=1)], dim=1)
    torch.testing.assert_close(scales, (amax / 448).log2().ceil().exp2() if ue8m0 else amax / 448, rtol=1e-6, atol=0)
    each = scales.repeat_interleave(128, dim=1)[:, :width]
    assert ((values.float() * each - x).abs() <= torch.maximum(x.abs() / 15.99, each / 1023)).all()


def test_the_kernel_rounds_ties_as_plain_torch_does():
    x = torch.randn(16, 2048, dtype=torch.bfloat16)
    for found, expected in zip(quantize.pick(tuned_backend())(x, False), quantize.reference(x, False), strict=True):
        assert torch.equal(found.float(), expected.float())


@both_backends
def test_the_scale_is_rounded_before_the_values(backend):
    x = torch.zeros(3, 128)
    x[0, :2], x[1, 0] = torch.tensor([1.01 * 448, 3.0]), 448
    values, scales = quantize.pick(backend)(x, True)
    assert scales[:2, 0].tolist() == [2, 1]
    assert values.float()[0, :2].tolist() == [224, 1.5]
    assert scales[2, 0] > 0
    assert not values.float()[2].any()
