"""Products with packed weights, against float64 over a checkpoint's raw bytes."""

import pytest
import torch
import torch.nn.functional as F

from dsa_runtime.kernels.arguments import Operand, Routes
from dsa_runtime.kernels.launch import launch as real_launch
from dsa_runtime.kernels.packed_weights import PLAIN, PackedExperts, PackedWeight
from dsa_runtime.ops.packed import adapted_packed_experts, packed_experts, packed_linear
from tests.marks import slow
from tests.quantized.raw import KEYS, Raw, packed_matrix, packed_stack, random_raw
from tests.tensors import BF16, FP8, both_backends, error, on_gpu, same_bits, tuned_backend

pytestmark = [both_backends, pytest.mark.usefixtures("on_device")]
EVERY_CODE = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8)


@pytest.fixture
def launches(monkeypatch):
    """The grid and the options of each launch of the GEMM."""
    seen = []

    def launch(kernel, grid, *arguments, **options):
        seen.append((grid, options))
        real_launch(kernel, grid, *arguments, **options)

    monkeypatch.setattr("dsa_runtime.kernels.packed_gemm.launch", launch)
    return seen


def every_code(rows):
    """128 columns. Each 16 of them hold all codes, and eight rows in turn put every code at every even or odd place."""
    rolled = torch.stack([EVERY_CODE.roll(shift) for shift in range(8)]).tolist()
    swapped = [[byte >> 4 | (byte & 15) << 4 for byte in row] for row in rolled]
    return torch.tensor(rolled + swapped, dtype=torch.uint8).repeat(rows // 16, 8)


def extreme(kind):
    """Every code under every scale, or for INT4 under scales from end to end of BF16's range."""
    every_byte = torch.arange(256, dtype=torch.uint8)
    if kind == "channel-fp8":
        finite = every_byte.masked_fill(every_byte & 0x7F == 0x7F, 0).view(2, 128).repeat(2, 1).view(FP8)
        return Raw(kind, [finite, torch.tensor([[1.0], [2.0**-100], [2.0**100], [-3.0]])])
    if kind == "nvfp4":
        scales = every_byte.masked_fill(every_byte & 0x7F == 0x7F, 0).view(32, 8).repeat_interleave(16, dim=0)
        return Raw(kind, [every_code(512), scales.view(FP8), torch.tensor([[2.0**-20]])])
    if kind == "mxfp4":  # above 252, six times the scale is no float32
        return Raw(kind, [every_code(1024), every_byte.clamp(max=252).view(64, 4).repeat_interleave(16, dim=0)])
    raw = random_raw(kind, 128, 128)
    values, scales, *zero_points = raw.tensors
    sizes = torch.tensor([0, 2.0**-126, 2.0**-20, -1, 1.0078125, 255, 2.0**60, 2.0**120]).repeat_interleave(16)
    return Raw(kind, [every_code(128).view(values.dtype), sizes[:, None].expand_as(scales).to(BF16), *zero_points])


@pytest.mark.parametrize("kind", KEYS)
def test_every_code_under_extreme_scales_is_exact(path, kind):
    raw = extreme(kind)
    found = path(packed_linear)(torch.eye(128, dtype=BF16), None, packed_matrix([raw], 128), torch.float32).T
    expected = raw.meaning()
    if "4-" in kind or kind == "w4afp8":  # an integer times its scale is rounded once
        expected = expected.to(BF16)
    wrong = found.double() != expected.double()
    assert not wrong[expected.abs() >= 2.0**-126].any()
    assert found[expected.abs() < 2.0**-126].abs().max() < 2.0**-126  # a tensor core may flush these to zero


@pytest.mark.parametrize(("kind", "tensor", "nan"), [("nvfp4", 1, 0x7F), ("mxfp4", 1, 0xFF), ("channel-fp8", 0, 0xFF)])
def test_a_nan_spoils_its_own_output_alone(path, kind, tensor, nan):
    raw = random_raw(kind, 16, 128)
    raw.tensors[tensor].view(torch.uint8)[5, 2] = nan
    found = path(packed_linear)(torch.ones(1, 128, dtype=BF16), None, packed_matrix([raw], 128), BF16)
    assert (~found[0].isfinite()).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [
        (3, 136, 1024),  # in two splits
        (20, 40, 160),  # with a partial strip
        slow(70, 264, 384),
        slow(130, 136, 640),
        slow(1, 512, 6144),
        *(on_gpu(rows, 3072, 6144) for rows in (1, 16, 33, 128, 129, 4096)),
        *(on_gpu(rows, 7168, 16384) for rows in (1, 700)),
    ],
)
def test_linear(path, kind, rows, outputs, inputs):
    parts = [random_raw(kind, 24, inputs), random_raw(kind, outputs - 24, inputs)]  # each has its own global scale
    x = torch.randn(rows, inputs, dtype=BF16)
    expected = x.double() @ torch.cat([part.meaning() for part in parts]).T
    assert error(path(packed_linear)(x, None, packed_matrix(parts, inputs), BF16), expected) < 0.003


def test_a_matrix_is_the_same_when_it_is_repacked_in_parts(backend, monkeypatch):
    raws = [random_raw(kind, 40, 256) for kind in KEYS]
    whole = [packed_matrix([raw], 256) for raw in raws]
    monkeypatch.setattr("dsa_runtime.weights.formats.packed.REPACKED_WORDS", 1)
    torch.testing.assert_close([packed_matrix([raw], 256)[:4] for raw in raws], [each[:4] for each in whole])


class Layer:
    """Random experts, rows and routes. Some choices are of experts that another rank holds."""

    def __init__(self, kind, rows, experts, hidden, width, choices=2):
        self.gate_ups = [[random_raw(kind, width, hidden) for _ in range(2)] for _ in range(experts)]
        self.downs = [[random_raw(kind, hidden, width)] for _ in range(experts)]
        self.stacks = PackedExperts(*packed_stack(self.gate_ups, hidden), *packed_stack(self.downs, width))
        self.x = torch.randn(rows, hidden, dtype=BF16)
        chosen = torch.rand(rows, experts + 2).argsort(1)[:, :choices].int() - 1
        chosen[0] = torch.arange(choices) - 1
        self.routes = Routes(chosen.contiguous(), torch.rand(rows, choices))

    def with_shared(self):
        """Adds an unquantized shared expert as the last choice of each row but the second."""
        hidden = self.x.shape[1]
        width = self.stacks.width
        gate_up = torch.randn(2 * width, hidden, dtype=BF16) * hidden**-0.5
        down = torch.randn(hidden, width, dtype=BF16) * width**-0.5
        self.gate_ups.append([Raw("plain", [gate_up])])
        self.downs.append([Raw("plain", [down])])
        self.stacks = self.stacks._replace(shared_gate_up=gate_up, shared_down=down)
        self.routes = self.routes_with_shared(self.routes)
        return self

    def routes_with_shared(self, routes):
        shared = len(self.stacks.down_values)
        chosen = F.pad(routes.chosen.masked_fill(routes.chosen == shared, shared + 1), (0, 1), value=shared)
        chosen[1:2, -1] = -1
        return Routes(chosen, torch.cat([routes.weights, torch.rand(len(chosen), 1) + 0.5], dim=1))

    def run(self, op, rows=slice(None)):
        routes = Routes(self.routes.chosen[rows], self.routes.weights[rows])
        return op(Operand(self.x[rows], None), routes, self.stacks, 1.5, BF16)

    def expected(self, factors=None):
        out = torch.zeros_like(self.x, dtype=torch.float64)
        for expert in range(len(self.downs)):
            gate_up = torch.cat([part.meaning() for part in self.gate_ups[expert]])
            down = self.downs[expert][0].meaning()
            if factors:
                gate_up += factors[1][expert].double() @ factors[0][expert].double()
                down += factors[3][expert].double() @ factors[2][expert].double()
            rows, choice = (self.routes.chosen == expert).nonzero(as_tuple=True)
            gate, up = (self.x[rows].double() @ gate_up.T).chunk(2, dim=1)
            hidden = F.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)
            out[rows] += hidden @ down.T * self.routes.weights[rows, choice, None]
        return out


@pytest.mark.parametrize(
    ("kind", "rows", "sizes"),
    [
        ("nvfp4", 1, (3, 1024, 32)),  # ungrouped, and in splits
        ("nvfp4", 40, (2, 128, 96)),
        ("mxfp4", 5, (3, 128, 64)),
        ("int4-32-asymmetric", 5, (3, 128, 64)),
        ("channel-fp8", 2, (3, 128, 64)),
        slow("nvfp4", 6, (3, 1024, 128)),
        slow("w4afp8", 300, (2, 640, 128)),
        *(on_gpu("nvfp4", rows, (256, 6144, 256, 8)) for rows in (1, 4, 16, 64, 256, 4096, 8192)),
        *(on_gpu(kind, rows, (32, 6144, 512, 8)) for kind in KEYS for rows in (2, 64, 2048)),
    ],
    ids=str,
)
def test_experts(path, kind, rows, sizes):
    layer = Layer(kind, rows, *sizes)
    assert error(layer.run(path(packed_experts)), layer.expected()) < 0.008


@pytest.mark.parametrize("kind", ["nvfp4", *(slow(kind) for kind in KEYS if kind != "nvfp4")])
def test_a_program_of_a_short_product_takes_several_tiles(backend, launches, monkeypatch, kind):
    monkeypatch.setattr("dsa_runtime.kernels.packed_gemm.multiprocessors", lambda device: 1)
    layer = Layer(kind, 5, 3, 480, 160)
    assert error(layer.run(packed_experts.pick(backend)), layer.expected()) < 0.008
    assert backend is not tuned_backend() or launches[-1][1]["TILES"] == 2


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(2, (3, 128, 64)), (5, (3, 128, 64)), *(on_gpu(rows, (256, 6144, 256, 8)) for rows in (1, 16, 64, 4096))],
    ids=str,
)
def test_experts_with_an_unquantized_shared_one(path, rows, sizes):
    layer = Layer("nvfp4", rows, *sizes).with_shared()
    assert error(layer.run(path(packed_experts)), layer.expected()) < 0.008


def test_experts_of_which_one_stack_is_unquantized(path):
    layer = Layer("nvfp4", 5, 3, 128, 64)
    down = torch.stack([raw.meaning() for [raw] in layer.downs]).to(BF16)
    layer.stacks = PackedExperts(*layer.stacks.gate_up, *PackedWeight(down, None, None, None, PLAIN))
    assert error(layer.run(path(packed_experts)), layer.expected()) < 0.008


@pytest.mark.parametrize(("rows", "sizes"), [(5, (3, 128, 64)), on_gpu(300, (32, 6144, 256))], ids=str)
def test_adapted_experts(path, rows, sizes):
    experts, hidden, width = sizes
    layer = Layer("nvfp4", rows, *sizes)
    shapes = (8, hidden), (2 * width, 8), (8, width), (hidden, 8)
    factors = [torch.randn(experts, *shape, dtype=BF16) * shape[1] ** -0.5 for shape in shapes]
    found = path(adapted_packed_experts)(layer.x, factors, Operand(layer.x, None), layer.routes, layer.stacks, 1.5)
    assert error(found, layer.expected(factors)) < 0.01 < 0.5 < error(found, layer.expected())


@pytest.mark.parametrize(("rows", "sizes"), [(18, (2, 1024, 32)), on_gpu(3000, (16, 6144, 256))], ids=str)
def test_an_invariant_row_has_the_same_bits_in_any_batch(backend, launches, rows, sizes):
    if backend is not tuned_backend():
        pytest.skip("a reference is invariant only one row at a time")
    layer = Layer("nvfp4", rows, *sizes).with_shared()
    experts = packed_experts.pick(backend, invariant=True)
    linear = packed_linear.pick(backend, invariant=True)
    weight = packed_matrix(layer.gate_ups[0], sizes[1])
    all_mixed = layer.run(experts)
    all_products = linear(layer.x, None, weight, torch.float32)
    for count in (1, rows // 30 + 3):
        assert same_bits(layer.run(experts, slice(count)), all_mixed[:count])
        assert same_bits(linear(layer.x[:count], None, weight, torch.float32), all_products[:count])
    assert {splits for (_, splits), _ in launches} == {1}  # rounding to BF16 mostly hides another order of the sum


@pytest.mark.gpu
def test_a_callers_graph_follows_new_routes(backend):
    if backend is not tuned_backend():
        pytest.skip("the references read device values on the host")
    layer = Layer("nvfp4", 16, 32, 6144, 256, 8)
    experts = packed_experts.pick(backend)
    layer.run(experts)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = layer.run(experts)
    layer.routes.chosen.copy_(torch.rand(16, 32).argsort(1)[:, :8])
    graph.replay()
    assert error(found, layer.expected()) < 0.008
