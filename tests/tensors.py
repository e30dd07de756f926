"""Inputs and comparisons that the op tests and the benchmarks share."""

import pytest
import torch
import torch.nn.functional as F

from dsa_runtime.kernels.backend import find_backend

BF16, FP8, I32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32

both_backends = pytest.mark.parametrize("backend", ["reference", "tuned"], indirect=True)


def tuned_backend():
    """The GPU's fastest backend, or Triton's interpreter."""
    return find_backend(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def on_gpu(*values):
    """A case too large for the interpreter."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def ints(values):
    return torch.tensor(values, dtype=I32)


def error(actual, expected):
    """The relative error in the 2-norm. NaN fails any bound."""
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def poisoned(shape, dtype):
    """All bits set, which is NaN in every float type, also inside a uint8 cache."""
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(torch.uint8).fill_(255)
    return tensor


def block_quantize(weight):
    """FP8 values and 128 x 128 block scales, as published checkpoints hold them."""
    rows, columns = weight.shape
    blocks = F.pad(weight.float(), (0, -columns % 128, 0, -rows % 128)).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scale = blocks.abs().amax((1, 3)) / 448
    values = (blocks / scale[:, None, :, None]).flatten(2).flatten(0, 1)[:rows, :columns]
    return values.to(FP8).contiguous(), scale


def random_weight(outputs, inputs, fp8):
    """Blocks of different sizes, so that a misplaced scale shows."""
    sizes = torch.rand(-(-outputs // 128), -(-inputs // 128)) + 0.25
    weight = torch.randn(outputs, inputs) * torch.kron(sizes, torch.ones(128, 128))[:outputs, :inputs] * inputs**-0.5
    return block_quantize(weight) if fp8 else (weight.to(BF16), None)


def angle_table(positions):
    angles = torch.arange(positions)[:, None] * 1e4 ** (-torch.arange(32) / 32)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def index_cache(pages, fp8=True):
    """Random pages, laid out by hand: 64 keys of 128 bytes, then 64 float32 scales."""
    keys = torch.randn(pages, 64 * 128, dtype=BF16)
    if not fp8:
        return keys
    scales = torch.rand(pages, 64) * 0.002 + 0.006
    return torch.cat([keys.mul_(100).clamp_(-448, 448).to(FP8).view(torch.uint8), scales.view(torch.uint8)], dim=1)


def latent_cache(pages, fp8=True):
    """Random slots, laid out by hand: 512 values, their 4 float32 scales, then 64 BF16 rotated values."""
    if not fp8:
        return torch.randn(pages, 64, 576, dtype=BF16)
    values = torch.randn(pages, 64, 512, dtype=BF16).mul_(100).clamp_(-448, 448).to(FP8)
    parts = values, torch.rand(pages, 64, 4) * 0.01 + 0.005, torch.randn(pages, 64, 64, dtype=BF16)
    return torch.cat([part.view(torch.uint8) for part in parts], dim=2)
