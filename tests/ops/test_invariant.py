"""The invariant forms agree with the references, and give a row the same bits among any others.

The interpreter shows that the splits stay fixed. Only a GPU shows that its tiles round alike.
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from dsa_runtime.kernels.arguments import (
    Bounds,
    CacheTarget,
    ExpertWeights,
    Operand,
    QueryProjection,
    Rope,
    Routes,
    RoutingRule,
    VisibleKeys,
)
from dsa_runtime.ops.attention import attend
from dsa_runtime.ops.indexer import hadamard_matrix, prologue, prologue_keys, transform
from dsa_runtime.ops.linear import absorb, linear, per_head
from dsa_runtime.ops.moe import experts, route
from dsa_runtime.ops.rowwise import quantize, sum_parts
from dsa_runtime.ops.sample import logprob
from dsa_runtime.ops.selection import select
from tests.ops.test_prologue import Case
from tests.ops.test_select import Case as SelectCase
from tests.tensors import BF16, I32, angle_table, error, latent_cache, on_gpu, random_weight, same_bits, tuned_backend

pytestmark = pytest.mark.usefixtures("on_device")

COUNTS = 1, 2, 7, 20, 33, 100, 300, 600, 2100  # every tiling, and both sides of each switch to another kernel
sizes = pytest.mark.parametrize(("rows", "width"), [(34, 256), on_gpu(2100, 6144)])


@pytest.fixture
def splitting(monkeypatch):
    """In the interpreter, so few multiprocessors that a few rows already change the tuned forms' splits."""

    def pretend(count):
        for module in () if torch.cuda.is_available() else ("attend", "gemm"):
            monkeypatch.setattr(f"dsa_runtime.kernels.{module}.multiprocessors", lambda device: count)

    return pretend


def varies(form, rows, call, whole):
    """The last rows get another place in their tile, too."""
    counts = [count for count in COUNTS if count < rows] if whole[0].is_cuda else [1, min(rows // 4, 7)]
    return [
        count
        for count in counts
        for found, expected in zip(tree_leaves(call(form, slice(-count, None))), whole, strict=True)
        if not same_bits(found, expected[-count:])
    ]


def check(op, rows, call, bound=1e-2, control=False):
    """call(form, part) runs the op on a slice of the rows. `control` shows that the tuned form would fail."""
    tuned = op.pick(tuned_backend())
    invariant = op.pick(tuned_backend(), invariant=True)
    whole = tree_leaves(call(invariant, slice(rows)))
    for found, expected in zip(whole, tree_leaves(call(op.reference, slice(rows))), strict=True):
        assert not found.is_floating_point() or error(found.float(), expected.float()) < bound
    assert not varies(invariant, rows, call, whole)
    if whole[0].is_cuda and rows < 100:  # so few may all take one tiling there
        return
    assert not control or varies(tuned, rows, call, tree_leaves(call(tuned, slice(rows))))


def cut(part, *tensors):
    return [None if tensor is None else tensor[part].clone() for tensor in tensors]


def operand(rows, width, fp8):
    x = torch.randn(rows, width, dtype=BF16)
    return quantize.reference(x, False) if fp8 else (x, None)


@pytest.mark.parametrize(
    ("rows", "outputs", "width"), [(34, 128, 256), (9, 64, 4096), on_gpu(2100, 2624, 6144), on_gpu(2100, 6144, 2048)]
)
@pytest.mark.parametrize("fp8", [True, False])
def test_linear(rows, outputs, width, fp8):
    x, weight = operand(rows, width, fp8), random_weight(outputs, width, fp8)
    check(linear, rows, lambda form, part: form(*cut(part, *x), *weight, torch.float32))


@pytest.mark.parametrize("rows", [66, on_gpu(2100)])
def test_per_head(rows):
    x, weight = torch.randn(rows, 2, 256, dtype=BF16), torch.randn(2, 192, 64, dtype=BF16)
    table, positions = angle_table(100), torch.randint(100, (rows,), dtype=I32)
    check(per_head, rows, lambda form, part: form(x[part, :, :192], weight))
    check(absorb, rows, lambda form, part: form(x[part], weight, table, *cut(part, positions), True))


@pytest.mark.parametrize(("rows", "width", "count"), [(66, 1024, 8), on_gpu(2100, 6144, 256)])
def test_route(rows, width, count, splitting):
    splitting(6)
    x, gate, bias = torch.randn(rows, width, dtype=BF16), random_weight(count, width, False)[0], torch.zeros(count)
    rule = RoutingRule(k=4, groups=1, top_groups=1, normalize=True, scale=1.0)
    check(route, rows, lambda form, part: form(x[part], gate, bias, rule, 0, False), control=True)


@sizes
def test_experts(rows, width):
    x = operand(rows, width, True)
    routes = torch.rand(rows, 4).topk(2).indices.int(), torch.rand(rows, 2)
    stacks = [
        zip(*(random_weight(*shape, True) for _ in range(4)), strict=True) for shape in ((256, width), (width, 128))
    ]
    matrices = ExpertWeights(*(torch.stack(part) for stack in stacks for part in stack))

    def run(form, part):
        return form(Operand(*cut(part, *x)), Routes(*cut(part, *routes)), matrices, torch.inf, BF16)

    check(experts, rows, run)


@sizes
def test_prologue(rows, width, splitting):
    splitting(6)
    case = Case(rows, width, heads=8 if rows < 100 else 32)

    def run(form, part, with_queries=True):
        cache, (x, positions, slots) = case.cache.clone(), cut(part, case.x, case.positions, case.slots)
        key_side = x, case.weights, Rope(case.table, positions), CacheTarget(slots, cache, 0), *case.form
        if not with_queries:
            form(*key_side)
            return (), case.keys(cache)[part]
        query = QueryProjection(*cut(part, *case.query[:2]), *case.query[2:])
        return form(*key_side, query, False), case.keys(cache)[part]

    check(prologue, rows, run, 3e-2, control=True)
    keys_alone = run(prologue_keys.pick(tuned_backend(), invariant=True), slice(-1, None), with_queries=False)[1]
    assert same_bits(keys_alone, run(prologue.pick(tuned_backend(), invariant=True), slice(-2, None))[1][1:])


@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.parametrize(("rows", "heads", "k"), [(5, 8, 256), on_gpu(600, 8, 2048), on_gpu(600, 64, 2048)])
def test_attend(rows, heads, k, fp8, splitting, monkeypatch):
    splitting(1)
    monkeypatch.setattr("dsa_runtime.kernels.attend.SLICE_ROWS", 3)
    queries, cache = torch.randn(rows, heads, 576, dtype=BF16).split([512, 64], dim=2), latent_cache(64, fp8)
    selection = torch.randint(64, 64 * 64, (rows, k), dtype=I32)
    check(attend, rows, lambda form, part: form(*cut(part, *queries), cache, selection[part], 0.1), control=True)


@pytest.mark.parametrize("fp8", [True, False])
def test_select(fp8):
    case = SelectCase([(5, 200)], fp8=fp8)

    def run(part):
        queries, gates, requests, prefix = cut(part, case.queries, case.gates, case.requests, case.prefix)
        visible, bounds = VisibleKeys(case.table, requests, prefix, None), Bounds(case.context, len(prefix))
        return select.pick(tuned_backend(), invariant=True)(
            queries, gates, case.cache, visible, torch.empty(2**20), bounds, 32
        )

    case.check(whole := run(slice(None)), 32)
    assert torch.equal(run(slice(-1, None)), whole[-1:])


def test_the_small_ones():
    x, targets = torch.randn(9, 4099), torch.randint(4099, (9,), dtype=I32)
    check(logprob, 9, lambda form, part: form(*cut(part, x, targets)), 1e-6)
    check(transform, 9, lambda form, part: form(x[part, :128].clone(), hadamard_matrix(128, x.device)), 1e-6)
    assert same_bits(
        sum_parts.pick(tuned_backend())(x[:3].to(BF16)),
        (x[0].to(BF16).float() + x[1].to(BF16) + x[2].to(BF16)).to(BF16),
    )
