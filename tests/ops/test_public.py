"""The exported stages, on caches in the shapes that other engines give them."""

import pytest
import torch

from dsa_runtime import DsaError, ops
from dsa_runtime.kernels.backend import Backend
from tests.ops.test_attend import check
from tests.ops.test_prologue import Case as PrologueCase
from tests.ops.test_select import Case as SelectCase
from tests.tensors import BF16, FP8, I32, error, latent_cache, same_bits

pytestmark = pytest.mark.usefixtures("on_device")

NAMES = ["prologue", "select", "attend"]


def arguments(name):
    """By name, in the op's order."""
    if name == "prologue":
        c = PrologueCase(hidden=512)
        names = "x key_gate_weight norm_weight norm_bias latent latent_scale query_weight query_scale rope_table"
        values = c.x, c.weight, c.gain, c.bias, *c.query, c.table
        where = {"positions": c.positions.long(), "slots": c.slots.long(), "cache": c.cache.view(-1, 64, 1, 132)}
        return dict(zip(names.split(), values, strict=True)) | where
    if name == "select":
        c = SelectCase([(2, 2200), (2, 90)])
        sight = {"page_table": c.table, "requests": c.requests, "lengths": c.prefix}
        return {"queries": c.queries, "gates": c.gates, "cache": c.cache} | sight
    queries, rotated = torch.randn(3, 8, 576, dtype=BF16).split([512, 64], dim=2)
    stored = {"cache": latent_cache(3).view(FP8).view(-1, 1, 656), "slots": torch.randint(-1, 192, (3, 70), dtype=I32)}
    return {"queries": queries, "rotated_queries": rotated} | stored | {"scale": 0.1}


def test_prologue():
    case = PrologueCase(hidden=512, interleaved=False, hadamard=True, quant="ue8m0")
    ours, theirs = case.cache.clone(), case.cache.clone()
    weights = case.weight, case.gain, case.bias, *case.query, case.table
    queries, gates = ops.prologue(
        case.x, *weights, case.positions.long(), case.slots, ours, interleaved=False, hadamard=True, ue8m0=True
    )
    expected = case.run(Backend.REFERENCE, theirs)
    assert error(queries.float() * gates[..., None], expected[0].float() * expected[1][..., None]) < 1e-2
    assert error(case.keys(ours), case.keys(theirs)) < 5e-3


@pytest.mark.parametrize(
    "options", [{"k": 48}, {"k": 48, "window": 6, "max_length": 200}, {"k": 200, "max_length": 200}]
)
def test_select(options):
    case = SelectCase([(6, 200), (6, 70)])
    table = torch.cat([case.table, case.table], dim=1)[:, :4]
    cache = case.cache.view(-1, 64, 1, 132)
    case.check(ops.select(case.queries, case.gates, cache, table, case.requests, case.prefix, **options), options["k"])


def test_a_padding_row_needs_no_pages():
    given = arguments("select")
    given["page_table"][1], given["lengths"][2:] = 2**20, 0
    assert (ops.select(**given)[2:] == -1).all()


def test_a_mistake_is_named_under_dynamic_shapes():
    given = arguments("attend") | {"cache": torch.zeros(128, 1, 512, dtype=BF16)}
    with pytest.raises(Exception, match="attend: cache must have the shape"):
        torch.compile(lambda: ops.attend(**given), dynamic=True, fullgraph=True, backend="eager")()


@pytest.mark.parametrize("fp8", [True, False])
def test_attend(fp8):
    cache, queries = latent_cache(3, fp8), torch.randn(8, 3, 576, dtype=BF16).transpose(0, 1)
    slots = torch.randint(-1, 192, (3, 70), dtype=I32)
    theirs = (cache.view(FP8) if fp8 else cache).flatten(0, 1)[:, None]
    check(ops.attend(*queries.split([512, 64], dim=2), theirs, slots, 0.1), queries, cache, slots)


@pytest.mark.parametrize("name", NAMES)
def test_no_rows(name):
    given = arguments(name)
    rows = {"x", "latent", "latent_scale", "positions", "slots", "queries", "rotated_queries", "gates", "requests"}
    out = getattr(ops, name)(*(value[:0] if key in {*rows, "lengths"} else value for key, value in given.items()))
    assert (out[0] if name == "prologue" else out).shape[0] == 0


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    op, given = getattr(ops, name), tuple(arguments(name).values())
    as_bytes = tuple(value.view(torch.uint8) if getattr(value, "dtype", None) == FP8 else value for value in given)
    assert list(torch.library.opcheck(op, as_bytes).values()) == ["SUCCESS"] * 4
    # torch's schema test cannot compare FP8 tensors.
    torch.library.opcheck(op, given, test_utils=("test_faketensor", "test_aot_dispatch_dynamic"))
    assert same_bits(op(*given)[0], op(*as_bytes)[0])


def chain(made, chosen, attended):
    queries, gates = ops.prologue(*made.values())
    slots = ops.select(queries, gates, made["cache"], *chosen, k=32, window=3)
    return ops.attend(**attended | {"slots": slots})


def chain_inputs():
    sight = torch.tensor([[1, 2]], dtype=I32), torch.zeros(3, dtype=I32), torch.tensor([126, 127, 128])
    return arguments("prologue"), sight, arguments("attend")


def test_a_compiled_chain():
    inputs = chain_inputs()
    cache = inputs[0]["cache"]
    before, expected, after = cache.clone(), chain(*inputs), cache.clone()
    cache.copy_(before)
    assert torch.equal(torch.compile(chain, fullgraph=True)(*inputs), expected)
    assert same_bits(cache, after) and not same_bits(cache, before)


@pytest.mark.gpu
def test_a_chain_in_the_callers_graph():
    inputs, graph = chain_inputs(), torch.cuda.CUDAGraph()
    first = chain(*inputs)
    with torch.cuda.graph(graph):
        out = chain(*inputs)
    inputs[0]["x"].normal_(), inputs[1][2].sub_(40)
    graph.replay()
    assert torch.equal(out, chain(*inputs)) and not torch.equal(out, first)


@pytest.mark.parametrize("name", NAMES)
def test_every_tensor_is_refused_by_name(name):
    given = arguments(name)
    for key, tensor in given.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        spread = torch.empty(*tensor.shape, 2, dtype=tensor.dtype)[..., 0]
        shifted = torch.empty(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape)
        mistakes = [(torch.empty_like(tensor, dtype=torch.float16), "dtype"), (spread, "strides")]
        mistakes += [(tensor.to("meta"), "device")] * (key != "cache")
        mistakes += [(shifted, "16 bytes")] * tensor.is_floating_point()
        mistakes += [(tensor[..., None].expand(*tensor.shape, 4).contiguous(), "shape")]
        for wrong, cause in mistakes:
            with pytest.raises(DsaError, match=f"{name}: {key} .*{cause}"):
                getattr(ops, name)(**given | {key: wrong})


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("prologue", {"latent_scale": None}, "latent_scale must be given for FP8"),
        ("select", {"k": 0}, "k must lie between 1 and 8192"),
        ("select", {"window": 0}, "window must be"),
        ("select", {"max_length": 10**6}, "max_length must"),
    ],
)
def test_other_mistakes(name, change, cause):
    with pytest.raises(DsaError, match=cause):
        getattr(ops, name)(**arguments(name) | change)
