"""The fused attention of a layer with unquantized projections, against MLA's unabsorbed form in float64."""

import pytest
import torch

from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import unquantized_attention as hopper
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.rowwise import add_rms_norm
from dsa_runtime.ops.unquantized_attention import unquantized_attention
from tests.ops.overlap import assert_same_without_overlap
from tests.ops.test_fused_attention import (
    DEEPSEEK,
    EPS,
    FLASH,
    GLM,
    TINY,
    check_written_keys,
    exact_values,
    random_case,
)
from tests.tensors import BF16, error, random_weight

pytestmark = pytest.mark.usefixtures("on_device")


def bf16_case(rows, widths, fp8=True, interleaved=True):
    """`fp8` is about the cache."""
    case = random_case(rows, widths, fp8, interleaved)
    query_weight, _ = random_weight(*case.weights.query_weight.shape, False)
    return case._replace(weights=case.weights._replace(query_weight=query_weight, query_scale=None))


def check(backend, case, widths):
    before = case.target.cache.clone()
    found = unquantized_attention.pick(backend)(*case)
    check_written_keys(case, widths, before)

    is_real = case.target.slots >= 0
    assert not found[~is_real].any()
    for row_found, row_exact in zip(found[is_real], exact_values(case, widths)[is_real], strict=True):
        assert error(row_found, row_exact) < 0.02


@pytest.mark.parametrize(("fp8", "interleaved"), [(True, False), (False, True)])
def test_small_widths(backend, fp8, interleaved):
    check(backend, bf16_case(4, TINY, fp8, interleaved), TINY)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "widths", "fp8", "interleaved"),
    [
        *[(rows, GLM, True, True) for rows in (1, 2, 7, 9, 16, 27, 33, 64)],
        *[(rows, GLM._replace(heads=16), True, True) for rows in (3, 5, 8)],
        (7, GLM, False, False),
        (9, GLM, False, True),
        (20, GLM._replace(heads=3, k=100), False, True),
        (4, GLM._replace(k=2500), True, True),
        (1, DEEPSEEK, False, True),
        (32, DEEPSEEK._replace(heads=8), True, False),
        (5, FLASH, True, True),
        (61, FLASH, False, True),
    ],
)
def test_the_published_widths(rows, widths, fp8, interleaved):
    case = bf16_case(rows, widths, fp8, interleaved)
    assert rows <= hopper.most_unquantized_rows(case.weights, widths.rope)
    check(Backend.HOPPER, case, widths)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 16, 32, 64])
def test_a_graph_of_overlapping_launches_gives_the_bits_of_a_run_that_waits(rows):
    """All layers write the same slots of one cache, so a key that is read too early is another layer's."""
    case = bf16_case(rows, GLM)
    start = torch.randn(rows, 6144, dtype=BF16)
    gain = torch.ones(6144)
    down = random_weight(case.raw.shape[1], 6144, False)
    out = random_weight(6144, GLM.heads * GLM.value, False)

    def layers():
        share = start
        residual = start
        for _ in range(6):
            normed, residual = add_rms_norm.pick(Backend.HOPPER)(share, residual, gain, EPS)
            raw = linear.pick(Backend.HOPPER)(normed, None, *down, BF16)
            values = unquantized_attention.pick(Backend.HOPPER)(*case._replace(raw=raw))
            share = linear.pick(Backend.HOPPER)(values, None, *out, BF16)
        return share

    assert_same_without_overlap(layers, replays=200)
