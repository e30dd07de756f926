"""The CUDA kernels for 4-bit experts, against float64 over a checkpoint's raw bytes."""

import pytest
import torch
import torch.nn.functional as F

from dsa_runtime.kernels.arguments import Operand, Routes
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import nvrtc
from dsa_runtime.kernels.packed_weights import PackedExperts
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.packed import packed_experts
from dsa_runtime.ops.rowwise import rms_norm
from tests.ops.overlap import assert_same_without_overlap
from tests.ops.test_hopper_gemms import COUNT, HIDDEN, WIDTH, random_routes, worst_row
from tests.ops.test_packed import Layer, extreme
from tests.quantized.raw import KEYS, Raw, packed_stack, random_raw
from tests.tensors import BF16, error, poisoned, same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]

KINDS = [kind for kind in KEYS if kind != "channel-fp8"]
run_experts = packed_experts.pick(Backend.HOPPER)


@pytest.fixture
def launched(monkeypatch):
    """The names of the CUDA kernels that have been launched."""
    names = set()
    launch = nvrtc.Kernel.__call__

    def record(kernel, *arguments, **options):
        names.add(kernel.name)
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(nvrtc.Kernel, "__call__", record)
    return names


def skewed_layer(kind, rows, hidden=HIDDEN, width=WIDTH):
    """Expert 0 takes every row, and the shared one all but one."""
    layer = Layer(kind, rows, COUNT, hidden, width)
    layer.routes = random_routes(rows)
    return layer.with_shared()


def check(layer, launched):
    poisoned((layer.routes.chosen.numel(), layer.x.shape[1]), BF16)  # the allocator hands this memory to the kernel
    found = layer.run(run_experts)
    expected = layer.expected()
    assert launched & {"packed_experts", "packed_down"}
    assert error(found, expected) < 0.008
    assert worst_row(found, expected) < 0.016


# Expert 0 gets both sides of each width of tile, then several tiles.
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 8, 9, 10, 16, 17, 18, 32, 33, 34, 384, 385, 512, 1500])
def test_experts_in_every_width_of_tile(launched, rows):
    check(skewed_layer("nvfp4", rows), launched)


@pytest.mark.parametrize("rows", [8, 9, 16, 17, 32, 33, 48, 49, 64, 65])
def test_experts_in_every_width_of_a_prefills_tile(launched, monkeypatch, rows):
    monkeypatch.setattr("dsa_runtime.kernels.hopper.packed_experts.DECODE_ROWS", 0)
    check(skewed_layer("nvfp4", rows), launched)


@pytest.mark.parametrize("rows", [2, 20, 500])
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_in_wide_experts(launched, kind, rows):
    check(skewed_layer(kind, rows, hidden=3584, width=512), launched)


def test_whole_experts(launched):
    """With `parallel.experts=whole`, GLM-5.2's are 2,048 wide."""
    check(skewed_layer("nvfp4", rows=40, width=2048), launched)


def spread(raw):
    """A matrix of 128 columns, repeated until it is [HIDDEN, WIDTH]. A global scale stays as it is."""
    times = HIDDEN // len(raw.tensors[0]), WIDTH // 128
    return Raw(raw.kind, [tensor if tensor.numel() == 1 else tensor.repeat(times) for tensor in raw.tensors])


def picking(kind, first):
    """A matrix [WIDTH, HIDDEN] whose row i picks the input `first + i`."""
    zero, one = {"nvfp4": (0, 2), "mxfp4": (0, 2), "w4afp8": (0, 1)}.get(kind, (8, 9))
    codes = torch.where(torch.eye(HIDDEN)[first : first + WIDTH] == 1, one, zero).byte()
    values, scales, *others = random_raw(kind, WIDTH, HIDDEN).tensors
    values = (codes[:, 0::2] | codes[:, 1::2] << 4).view(values.dtype)
    scales = torch.full(scales.shape, 127 if kind == "mxfp4" else 1).to(scales.dtype)
    for other in others:
        other.fill_(1 if kind == "nvfp4" else 0x88888888 - 2**32)  # the global scale, or zero points of 8
    return Raw(kind, [values, scales, *others])


def extreme_columns(op, kind, rows_at_once):
    """The down matrix as `op` finds it, and as it is. Row i has only activation i, which is 32 times 1 / 32."""
    down = spread(extreme(kind))
    gate_up = packed_stack([[picking(kind, 0), picking(kind, WIDTH)]], HIDDEN)
    stacks = PackedExperts(*gate_up, *packed_stack([[down]], WIDTH))
    x = F.pad(torch.cat([torch.eye(WIDTH) * 32, torch.eye(WIDTH) / 32], dim=1), (0, HIDDEN - 2 * WIDTH)).to(BF16)
    routes = Routes(torch.zeros(rows_at_once, 1, dtype=torch.int32), torch.ones(rows_at_once, 1))
    columns = [op(Operand(rows, None), routes, stacks, torch.inf, BF16) for rows in x.split(rows_at_once)]
    return torch.cat(columns).T, down.meaning().to(BF16)  # only INT4's products are rounded


@pytest.mark.parametrize("rows_at_once", [2, 16, WIDTH])
@pytest.mark.parametrize("kind", KINDS)
def test_every_code_under_extreme_scales_is_exact(launched, kind, rows_at_once):
    found, expected = extreme_columns(run_experts, kind, rows_at_once)
    assert launched & {"packed_experts", "packed_down"}
    is_normal = expected.abs() >= 2.0**-126
    assert torch.equal(found[is_normal], expected[is_normal])
    assert found[~is_normal].abs().max() < 2.0**-126  # a tensor core may flush these to zero


@pytest.mark.parametrize("rows", [2, 20])
def test_rows_that_chose_only_other_ranks_experts_get_zeros(rows):
    layer = skewed_layer("nvfp4", rows)
    layer.routes.chosen.fill_(COUNT + 1)
    assert not layer.run(run_experts).any()


@pytest.mark.parametrize("rows", [2, 20, 500])
def test_a_row_of_nan_reaches_no_other_row(rows):
    layer = skewed_layer("nvfp4", rows)
    clean = layer.run(run_experts)
    layer.x[::2] = torch.nan
    found = layer.run(run_experts)
    assert found[::2].isnan().all()
    assert same_bits(found[1::2], clean[1::2])


def test_an_invariant_row_has_the_same_bits_in_every_width_of_tile(launched):
    layer = skewed_layer("nvfp4", 600)
    invariant = packed_experts.pick(Backend.HOPPER, invariant=True)
    together = layer.run(invariant)
    for rows in (1, 3, 9, 17, 33, 100):
        assert same_bits(layer.run(invariant, slice(rows)), together[:rows])
    assert "packed_experts" in launched


@pytest.mark.parametrize("rows", [3, 12, 34, 300])
def test_no_stage_is_refilled_before_it_is_read(rows):
    """These weights lie in L2, so a stage's refill arrives soon after its release."""
    layer = skewed_layer("nvfp4", rows)
    experts = packed_experts.pick(Backend.HOPPER, invariant=True)
    first = layer.run(experts)
    for _ in range(300):
        assert same_bits(layer.run(experts), first)


@pytest.mark.parametrize("rows", [2, 12, 130, 1500])
def test_a_graph_of_overlapping_launches_gives_the_bits_of_a_run_that_waits(rows):
    layer = skewed_layer("nvfp4", rows, hidden=2048)
    gain = torch.ones(2048)
    weight = torch.randn(2048, 2048, dtype=BF16) / 45
    routings = [layer.routes_with_shared(random_routes(rows)) for _ in range(4)]

    def layers():
        x = layer.x
        for routes in routings:
            normed = rms_norm.pick(Backend.HOPPER)(x, gain, 1e-6)
            projected = linear.pick(Backend.HOPPER)(normed, None, weight, None, BF16)
            x = run_experts(Operand(projected, None), routes, layer.stacks, torch.inf, BF16)
        return x

    assert_same_without_overlap(layers, replays=50)
