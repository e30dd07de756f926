import pytest
import torch
import torch.nn.functional as F

from dsa_runtime.kernels.arguments import HyperRule, HyperWeights
from dsa_runtime.ops.hyper import hyper_connect, remix
from dsa_runtime.ops.rowwise import quantize
from tests.tensors import BF16, error, on_gpu

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.mark.parametrize(
    ("rows", "hidden", "sms", "quantized"),
    [(2, 72, 132, False), (17, 256, 1, True), on_gpu(1, 4096, 132, True), on_gpu(701, 4096, 132, False)],
)
def test_against_float64(path, monkeypatch, rows, hidden, sms, quantized):
    monkeypatch.setattr("dsa_runtime.kernels.hyper.multiprocessors", lambda device: sms)
    update, streams = torch.randn(rows, hidden, dtype=BF16), torch.randn(rows, 4, hidden, dtype=BF16)
    mixing, weight = torch.rand(rows, 5, 4), torch.randn(24, 4 * hidden) * hidden**-0.5
    base, scales, gain = torch.randn(24), torch.tensor([0.4, 0.7, 1.3]), torch.randn(hidden)
    new, next_mixing, x, *operand = path(hyper_connect)(
        update, streams, mixing, HyperWeights(weight, base, scales, gain), HyperRule(0.1, 0.01, 5), quantized
    )
    expected = mixing[:, 0, :, None].double() * update[:, None]
    expected += torch.einsum("rij,rih->rjh", mixing[:, 1:].double(), streams.double())
    assert error(new, expected) < 3e-3 and error(path(remix)(update, streams, mixing), expected) < 3e-3

    logits = F.rms_norm(new.flatten(1).double(), [4 * hidden], None, 0.1) @ weight.double().T
    logits = logits * scales[[0] * 4 + [1] * 4 + [2] * 16] + base
    between = logits[:, 8:].view(rows, 4, 4).softmax(2) + 0.01
    for step in range(9):
        between = between / (between.sum(1 + step % 2, keepdim=True) + 0.01)
    assert error(next_mixing[:, 0], 2 * logits[:, 4:8].sigmoid()) < 2e-5 and error(next_mixing[:, 1:], between) < 2e-5
    gathered = ((logits[:, :4, None].sigmoid() + 0.01) * new).sum(1)
    assert error(x, F.rms_norm(gathered, [hidden], gain.double(), 0.1)) < 4e-3
    for found, wanted in zip(operand, quantize.reference(x, False) if quantized else (), strict=True):
        assert torch.equal(found.float(), wanted.float())
