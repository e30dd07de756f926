"""What other engines need of the exported stages: their own buffers, index types and layouts, and log-sum-exps."""

import pytest
import torch
import torch.nn.functional as F

from dsa_runtime import DsaError, ops
from dsa_runtime.graphs.streams import trace
from tests.ops.test_attend import read
from tests.ops.test_prologue import Case as PrologueCase
from tests.ops.test_public import arguments
from tests.ops.test_select import Case as SelectCase
from tests.tensors import BF16, FP8, I32, error, latent_cache, on_gpu, poisoned, same_bits

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture
def each_backend(backend, monkeypatch):
    """The public ops run each backend in turn, so that on a CPU they reach Triton's interpreter too."""
    for name in ("prologue", "select", "attend"):
        monkeypatch.setattr(f"dsa_runtime.ops.public.{name}.backend_of", lambda cache: backend)


def by_column(scales):
    """As DeepGEMM lays them out. The padding is NaN."""
    return F.pad(scales.T, (0, -len(scales) % 4), value=torch.nan).contiguous().T[: len(scales)]


def run_prologue(case, cache, latent_scale, positions, slots, **options):
    latent, _, *query_weights = case.query
    weights = case.weight, case.gain, case.bias, latent, latent_scale, *query_weights, case.table
    return ops.prologue(case.x, *weights, positions, slots, cache, **options)


@pytest.mark.parametrize("rows", [1, 6, *map(on_gpu, (13, 32, 70, 130, 4096))])
def test_the_prologue_takes_int64_scales_by_column_and_out(each_backend, rows):
    case = PrologueCase(rows, hidden=512, rank=512)
    plain_cache, cache = case.cache.clone(), case.cache.clone()
    expected = run_prologue(case, plain_cache, case.query.latent_scale, case.positions, case.slots)
    out = tuple(poisoned(result.shape, result.dtype) for result in expected)
    scales = by_column(case.query.latent_scale)
    found = run_prologue(case, cache, scales, case.positions.long(), case.slots.long(), out=out)
    assert found[0] is out[0] and found[1] is out[1]
    assert all(map(same_bits, (*found, cache), (*expected, plain_cache)))


@pytest.mark.parametrize(("requests", "lengths"), [(torch.int64, I32), (I32, torch.int64)])
@pytest.mark.parametrize(
    ("shape", "k"), [([(3, 200), (3, 70)], 48), ([(2, 60), (1, 0)], 64), on_gpu([(4, 40000), (4, 3000)] * 4, 2048)]
)
def test_select_takes_int64_out_and_scratch(each_backend, requests, lengths, shape, k):
    case = SelectCase(shape)
    out, words = poisoned((len(case.prefix), k), I32).fill_(7), 3 * (case.context + 64)
    fence = poisoned((words + 64,), torch.float32)
    inputs = case.queries, case.gates, case.cache, case.table, case.requests.to(requests), case.prefix.to(lengths)
    assert ops.select(*inputs, k=k, window=case.window, out=out, scratch=fence[:words]) is out
    case.check(out, k)
    assert fence[words:].isnan().all()


@pytest.mark.parametrize("k", [48, 256])
def test_select_gives_positions(each_backend, k):
    case = SelectCase([(2, 200), (1, 0), (2, 30)])
    inputs = case.queries, case.gates, case.cache, case.table, case.requests, case.prefix
    positions = ops.select(*inputs, k=k, as_positions=True)
    slots = case.slots(case.requests[:, None], positions.clamp_min(0))
    case.check(slots.masked_fill(positions < 0, -1), k)


@pytest.mark.parametrize("layout", ["scaled", "bf16", "plain"])
@pytest.mark.parametrize(
    ("rows", "heads", "k"),
    [
        (2, 8, 32),
        (2, 5, 100),
        *(on_gpu(rows, heads, 2048) for rows, heads in [(2, 8), (200, 7), (3, 12), (200, 16), (40, 64), (70, 40)]),
    ],
)
def test_attend_gives_log_sums(each_backend, layout, rows, heads, k):
    options = {}
    if layout == "plain":
        cache = torch.randn(3, 64, 576).mul(50).to(FP8)
        values = cache.flatten(0, 1).double() * 0.02
        options = {"cache_scale": 0.02}
    else:
        cache = latent_cache(3, fp8=layout == "scaled")
        values = read(cache, torch.arange(192))
    queries, slots = torch.randn(rows, heads, 576, dtype=BF16), torch.randint(-1, 192, (rows, k), dtype=I32)
    slots[0] = -1
    out, log_sums = poisoned((rows, heads, 512), BF16), poisoned((rows, heads), torch.float32)
    assert ops.attend(*queries.split([512, 64], 2), cache, slots, 0.1, out=out, log_sums=log_sums, **options) is out

    keys = values[slots[1:]]
    logits = (queries[1:].double() @ keys.mT * 0.1).masked_fill(slots[1:, None] < 0, -torch.inf)
    assert error(out[1:], logits.softmax(2) @ keys[..., :512]) < 6e-3
    assert (log_sums[1:] - logits.logsumexp(2)).abs().max() < 3e-2
    assert not out[0].any() and log_sums[0].isneginf().all()


def test_log_sums_without_any_slot():
    given = arguments("attend")
    log_sums = torch.zeros(3, 8)
    assert not ops.attend(**given | {"slots": given["slots"][:, :0]}, log_sums=log_sums).any()
    assert log_sums.isneginf().all()


def chain(made, sight, attended, buffers):
    queries, gates, slots, scratch, out, log_sums = buffers
    ops.prologue(*made.values(), out=(queries, gates))
    ops.select(queries, gates, made["cache"], *sight, k=32, window=3, out=slots, scratch=scratch)
    return ops.attend(**attended | {"slots": slots}, out=out, log_sums=log_sums)


def chain_inputs():
    sight = torch.tensor([[1, 2]], dtype=I32), torch.zeros(3, dtype=torch.int64), torch.tensor([126, 127, 128])
    queries, gates = torch.zeros(3, 32, 128, dtype=torch.uint8), torch.zeros(3, 32)
    results = torch.zeros(3, 8, 512, dtype=BF16), torch.zeros(3, 8)
    buffers = queries, gates, torch.zeros(3, 32, dtype=I32), torch.zeros(1024), *results
    return arguments("prologue"), sight, arguments("attend"), buffers


def test_a_compiled_chain_fills_the_buffers():
    *inputs, buffers = chain_inputs()
    fresh = tuple(buffer.clone() for buffer in buffers)
    chain(*inputs, buffers)
    torch.compile(chain, fullgraph=True, backend="aot_eager")(*inputs, fresh)
    assert fresh[-1].all() and same_bits(fresh[-1], buffers[-1]) and same_bits(fresh[-2], buffers[-2])


@pytest.mark.gpu
def test_the_few_kernels_of_a_chain_convert_and_copy_nothing():
    inputs = chain_inputs()
    chain(*inputs)
    launched = [
        event["name"] for event in trace(lambda: chain(*inputs)) if event.get("cat") in ("kernel", "gpu_memcpy")
    ]
    assert launched == ["project_kernel", "finish_kernel", "score_kernel", "topk_kernel", "attend_kernel"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("prologue", lambda: {"out": torch.zeros(2)}, "out must be a pair"),
        ("prologue", lambda: {"out": (torch.zeros(3, 32, 128).to(FP8), torch.zeros(3, 8))}, r"out\[1\] .* shape"),
        ("select", lambda: {"out": torch.zeros(4, 2048)}, "out must have the dtype"),
        ("select", lambda: {"out": torch.zeros(4, 8, dtype=I32)}, "out must have the shape"),
        ("select", lambda: {"scratch": torch.zeros(100)}, "scratch must hold at least one row's 2240 values, not 100"),
        ("select", lambda: {"scratch": torch.zeros(9999), "k": -1}, "k must lie between"),
        ("attend", lambda: {"out": torch.zeros(8, 3, 512, dtype=BF16).transpose(0, 1)}, "out must be contiguous"),
        ("attend", lambda: {"log_sums": torch.zeros(8, 3)}, "log_sums must have the shape"),
        ("attend", lambda: {"cache_scale": 2.0}, "cache_scale is only for FP8 slots of 576 bytes"),
        ("attend", lambda: {"cache_scale": float("nan")}, "cache_scale must be positive"),
    ],
)
def test_mistakes(name, change, cause):
    with pytest.raises(DsaError, match=f"{name}: {cause}"):
        getattr(ops, name)(**arguments(name) | change())


def test_scales_by_column_need_deepgemms_padding():
    case = PrologueCase(rows=6, rank=256)
    unpadded = case.query.latent_scale.T.contiguous().T
    with pytest.raises(DsaError, match="latent_scale must be contiguous"):
        run_prologue(case, case.cache, unpadded, case.positions, case.slots)
