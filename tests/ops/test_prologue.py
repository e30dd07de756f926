import pytest
import torch

from dsa_runtime.graphs.streams import trace
from dsa_runtime.kernels.arguments import CacheTarget, IndexFormat, KeyWeights, QueryProjection, Rope
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.ops.indexer import hadamard_matrix, prologue, prologue_keys, store_index
from dsa_runtime.ops.rowwise import quantize
from tests.tensors import (
    BF16,
    FP8,
    I32,
    angle_table,
    both_backends,
    error,
    index_cache,
    ints,
    on_gpu,
    random_weight,
    same_bits,
    tuned_backend,
)

pytestmark = pytest.mark.usefixtures("on_device")


class Case:
    def __init__(self, rows=3, hidden=256, rank=128, heads=32, quant="fp8", interleaved=True, hadamard=False):
        self.x, self.weight = torch.randn(rows, hidden, dtype=BF16), random_weight(128 + heads, hidden, False)[0]
        self.gain, self.bias, self.table = torch.randn(128), torch.randn(128), angle_table(5000)
        self.positions, self.slots = (
            torch.randint(5000, (rows,), dtype=I32),
            torch.randperm(rows + 64, dtype=I32)[:rows] + 64,
        )
        self.weights = KeyWeights(self.weight, self.gain, self.bias)
        self.cache = index_cache(rows // 64 + 3, quant != "none")
        self.form = interleaved, IndexFormat(hadamard, ue8m0=quant == "ue8m0")
        latent = quantize.reference(torch.randn(rows, rank), False)
        self.query = QueryProjection(*latent, *random_weight(heads * 128, rank, True))

    def key_side(self, cache, reserved=0):
        target = CacheTarget(self.slots, cache, reserved)
        return self.x, self.weights, Rope(self.table, self.positions), target, *self.form

    def run(self, backend, cache, reserved=0):
        return prologue.pick(backend)(*self.key_side(cache, reserved), self.query, self.x.is_cuda)

    def keys(self, cache):
        page, offset = self.slots.long() // 64, self.slots.long() % 64
        keys = cache[:, :8192].unflatten(1, (64, 128))[page, offset]
        if cache.dtype != torch.uint8:
            return keys.float()
        return keys.view(FP8).float() * cache[:, 8192:].view(torch.float32)[page, offset, None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interleaved": False, "hadamard": True, "quant": "ue8m0", "heads": 64},
        {"hadamard": True, "quant": "none"},
        {"interleaved": False, "rows": 35, "hidden": 208, "heads": 8},
        *(on_gpu({"rows": rows, "hidden": 6144, "rank": 2048}) for rows in (1, 13, 32, 96, 4096)),
        on_gpu({"rows": 20, "hidden": 7168, "rank": 1536, "heads": 64, "interleaved": False}),
        on_gpu({"rows": 300, "hidden": 7168, "rank": 1536, "heads": 64, "interleaved": False}),
    ],
    ids=str,
)
def test_the_kernels_match_plain_torch(options):
    case = Case(**options)
    ours, theirs, keys_only = case.cache.clone(), case.cache.clone(), case.cache.clone()
    (queries, gates), expected = case.run(tuned_backend(), ours), case.run(Backend.REFERENCE, theirs)
    # A last-bit difference before quantization moves an occasional value by a whole FP8 step.
    assert error(queries.float() * gates[..., None], expected[0].float() * expected[1][..., None]) < 1e-2
    assert error(case.keys(ours), case.keys(theirs)) < 5e-3
    prologue_keys.pick(tuned_backend())(*case.key_side(keys_only))
    assert same_bits(keys_only, ours)


def test_hadamard_has_sylvester_order():
    signs = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)])
    torch.testing.assert_close(hadamard_matrix(128, signs.device), signs / 128**0.5)


@both_backends
@pytest.mark.parametrize("quant", ["fp8", "none"])
@pytest.mark.parametrize("writer", ["prologue", "prologue_keys", "store_index"])
@pytest.mark.parametrize(("reserved", "changed"), [(0, [2]), (-1, [0, 2])])
def test_writers_skip_the_reserved_and_negative_slots(backend, quant, writer, reserved, changed):
    case = Case(quant=quant, heads=8)
    case.x[0], case.slots, cache = torch.nan, ints([0, 2, -1]), case.cache.clone()
    if writer == "prologue":
        case.run(backend, cache, reserved)
    elif writer == "prologue_keys":
        prologue_keys.pick(backend)(*case.key_side(cache, reserved))
    else:
        keys = case.x[:, :128].contiguous()
        operand = quantize.reference(keys, False) if quant == "fp8" else (keys, None)
        store_index.pick(backend)(*operand, CacheTarget(case.slots, cache, reserved))
    differs = cache != case.cache
    by_slot = differs[:, :8192].reshape(-1, 128).any(1) | differs[:, 8192:].reshape(len(cache) * 64, -1).any(1)
    assert by_slot.nonzero().flatten().tolist() == changed


def test_pages_beyond_32_bit_offsets():
    case, far = Case(heads=8), 2**31 // 8448 + 7
    case.run(tuned_backend(), case.cache)
    near, cache = case.keys(case.cache), torch.empty(far + 3, 8448, dtype=torch.uint8)
    case.slots += far * 64
    case.run(tuned_backend(), cache)
    assert torch.equal(case.keys(cache), near)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "count"), [(1, 2), (4096, 4)])
def test_it_takes_few_kernels(rows, count):
    case = Case(rows, hidden=6144, rank=2048, hadamard=True)
    case.run(tuned_backend(), case.cache)
    assert sum(event.get("cat") == "kernel" for event in trace(lambda: case.run(tuned_backend(), case.cache))) == count
