"""The CUDA kernel for BF16 products of few rows, against float64."""

import pytest
import torch

from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import bf16_linear
from dsa_runtime.ops.linear import linear
from tests.ops.test_hopper_gemms import worst_row
from tests.tensors import BF16, poisoned

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]


@pytest.mark.parametrize(("outputs", "inputs"), [(2624, 6144), (2048, 2048), (2113, 7168), (6144, 2048), (6100, 4096)])
@pytest.mark.parametrize("rows", [1, 8, 9, 16, 17, 32])
def test_every_height_of_tile(rows, outputs, inputs):
    x = torch.randn(rows, inputs, dtype=BF16)
    weight = torch.randn(outputs, inputs, dtype=BF16)
    assert bf16_linear.fits(x, weight, BF16)
    poisoned((rows, outputs), BF16)  # the allocator hands this memory to the kernel
    found = linear.pick(Backend.HOPPER)(x, None, weight, None, BF16)
    assert worst_row(found, x.double() @ weight.double().T) < 3e-3
