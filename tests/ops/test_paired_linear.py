"""The FP8 product for a few hundred rows, against float64."""

import pytest
import torch

from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import paired_linear
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.rowwise import rms_norm_fp8
from tests.ops.overlap import assert_same_without_overlap
from tests.ops.test_hopper_gemms import random_operand, worst_row
from tests.ops.test_linear import meaning
from tests.tensors import BF16, poisoned, random_weight

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]


# Some last tiles hold half of their outputs, or less. The last two shapes have an odd number of groups.
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [
        (340, 2624, 6144),
        (404, 2624, 6144),
        (340, 6144, 2048),
        (404, 6144, 2048),
        (337, 2048, 2048),
        (540, 2048, 8192),
        (129, 6144, 2048),
        (401, 2064, 1152),
        (401, 5904, 1152),
    ],
)
def test_every_row_and_output(rows, outputs, inputs):
    operand = random_operand(rows, inputs)
    weight = random_weight(outputs, inputs, True)
    assert paired_linear.fits(*operand, weight[0], BF16)
    poisoned((rows, outputs), BF16)  # the allocator hands this memory to the kernel
    found = linear.pick(Backend.HOPPER)(*operand, *weight, BF16)
    assert worst_row(found, meaning(*operand, 1) @ meaning(*weight, 128).T) < 4e-3


def test_overlapping_launches_give_the_bits_of_a_run_that_waits():
    start = torch.randn(404, 2048, dtype=BF16)
    weights = random_weight(6144, 2048, True), random_weight(2048, 6144, True)
    gains = torch.ones(2048), torch.ones(6144)

    def layers():
        x = start
        for weight, gain in zip(3 * weights, 3 * gains, strict=True):
            _, *normed = rms_norm_fp8.pick(Backend.HOPPER)(x, gain, 1e-6)
            x = linear.pick(Backend.HOPPER)(*normed, *weight, BF16)
        return x

    assert_same_without_overlap(layers, replays=50)
