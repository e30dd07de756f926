import pytest
import torch

from dsa_runtime.kernels.arguments import Bounds, VisibleKeys
from dsa_runtime.kernels.backend import find_backend
from dsa_runtime.kernels.select import scratch_words
from dsa_runtime.ops.selection import select, select_all
from tests.tensors import BF16, FP8, I32, both_backends, index_cache, ints, on_gpu, poisoned, tuned_backend

pytestmark = pytest.mark.usefixtures("on_device")


class Case:
    """Requests of (rows, context) on shuffled pages. Everything that no row may see is NaN."""

    def __init__(self, shape, heads=32, fp8=True):
        self.context, self.window, self.fp8 = max(c for _, c in shape), max(r for r, _ in shape), fp8
        pages = -(-self.context // 64)
        self.table = (torch.randperm(len(shape) * pages, dtype=I32) + 1).view(len(shape), pages)
        self.cache = index_cache(1 + self.table.numel(), fp8)
        self.requests = ints([request for request, (rows, _) in enumerate(shape) for _ in range(rows)])
        self.prefix = ints([context - back for rows, context in shape for back in reversed(range(rows))])
        self.ancestors = None
        self.cache[0] = poisoned(self.cache.shape[1:], self.cache.dtype)
        for request, (_, context) in enumerate(shape):
            unwritten = self.slots(request, torch.arange(context, pages * 64)).long()
            keys = self.cache[:, : 64 * 128].unflatten(1, (64, 128))
            keys[unwritten // 64, unwritten % 64] = 255 if fp8 else torch.nan
        self.queries = torch.randn(len(self.prefix), heads, 128).to(FP8 if fp8 else BF16)
        self.gates = torch.randn(len(self.prefix), heads)

    def slots(self, request, positions):
        return self.table[request, positions // 64] * 64 + positions % 64

    def select(self, backend, k, scratch_rows=None):
        words = (scratch_rows or len(self.prefix)) * scratch_words(self.context, k, find_backend(self.cache.device))
        fence = poisoned((words + 64,), torch.float32)
        visible = VisibleKeys(self.table, self.requests, self.prefix, self.ancestors)
        out = select.pick(backend)(
            self.queries, self.gates, self.cache, visible, fence[:words], Bounds(self.context, self.window), k
        )
        assert fence[words:].isnan().all()
        return out

    def check(self, out, k):
        """In float64 from the raw bytes. Only scores within the tensor cores' rounding of the cut may go either way."""
        for row in range(0, len(out), max(len(out) // 24, 1)):
            length, bits = int(self.prefix[row]), 0 if self.ancestors is None else int(self.ancestors[row])
            positions = ints([*range(length), *(length + j for j in range(64) if bits >> j & 1)])
            slots = self.slots(self.requests[row], positions).long()
            keys = self.cache[:, : 64 * 128].unflatten(1, (64, 128))[slots // 64, slots % 64]
            if self.fp8:
                keys = keys.view(FP8).double() * self.cache[:, 8192:].view(torch.float32)[slots // 64, slots % 64, None]
            scores = self.gates[row].double() @ (self.queries[row].double() @ keys.double().T).relu()
            picked, count = torch.isin(slots, out[row]), min(k, len(slots))
            assert out[row].tolist() == slots[picked].tolist() + [-1] * (k - count)
            if count < len(slots):
                assert scores[picked].min() > scores[~picked].max() - 2e-3 * scores.std()


@both_backends
@pytest.mark.parametrize(
    ("shape", "heads", "fp8", "k"),
    [
        ([(1, 300), (1, 0), (1, 20), (1, 129)], 32, True, 48),
        ([(6, 200), (6, 70)], 32, False, 48),
        ([(9, 9), (1, 190), (3, 65), (2, 128)], 64, True, 48),
        ([(1, 8300)], 32, True, 2048),
        on_gpu([(4, 300 * n) for n in range(1, 40)] + [(4, 70000)], 32, True, 2048),
        on_gpu([(1, 50 * n) for n in range(200)], 64, True, 2048),
        on_gpu([(6, 32768)] * 16, 32, True, 2048),
        on_gpu([(700, 40000), (1, 131072), (300, 2100)], 64, True, 2048),
        on_gpu([(1, 2**20), (1, 5)], 32, True, 2048),
    ],
)
def test_select(backend, shape, heads, fp8, k):
    case = Case(shape, heads, fp8)
    case.check(case.select(backend, k), k)


@both_backends
def test_a_small_scratch_changes_nothing(backend):
    case = Case([(7, 200), (20, 130), (9, 150)])
    whole = case.select(backend, 32)
    assert torch.equal(case.select(backend, 32, scratch_rows=5), whole)
    assert torch.equal(case.select(backend, 32, scratch_rows=17), whole)


@pytest.mark.gpu
def test_long_prefills_take_no_memory_beyond_the_scratch():
    case = Case([(1024, 131072)] * 4)  # 2 GB of scores
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = case.select(tuned_backend(), 2048, scratch_rows=64)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + 4 * 64 * 131072 + 2**22
    case.check(out, 2048)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [[(1992, 4000)], [(6, 32768)] * 16], ids=["prefill", "verify"])
def test_every_run_selects_the_same(shape):
    """Without a fence, a page's successor overwrites it in shared memory in about one such prefill in three."""
    case = Case(shape)
    first = case.select(tuned_backend(), 2048)
    assert all(torch.equal(case.select(tuned_backend(), 2048), first) for _ in range(300))


def tree():
    case = Case([(5, 126)])
    case.prefix.fill_(62)
    case.ancestors = torch.tensor([0b1, 0b11, 0b101, 0b10101, -(2**63) + 1])
    return case


@both_backends
def test_rows_that_are_not_ancestors_are_never_picked(backend):
    case = tree()
    case.check(case.select(backend, 60), 60)


@pytest.mark.gpu
@pytest.mark.parametrize("prefix", [2040, 2047, 16350, 32704])
def test_ancestors_across_the_slices_of_a_cluster(prefix):
    case = Case([(5, 32768)])
    case.prefix.fill_(prefix)
    case.ancestors = torch.tensor([0b1, -1, 0b101, 0x5555 << 30, -(2**63) + 1])
    case.check(case.select(tuned_backend(), 2048), 2048)


@both_backends
def test_the_shortcut_equals_scoring(backend):
    for case in (Case([(1, 0), (1, 1), (4, 65), (2, 100)]), tree()):
        scored = case.select(backend, 100)
        case.check(scored, 100)
        visible = VisibleKeys(case.table, case.requests, case.prefix, case.ancestors)
        assert torch.equal(select_all.pick(backend)(visible, 100), scored)


def test_pages_beyond_32_bit_offsets():
    case, far = Case([(2, 200)]), 2**31 // 8448 + 7
    near = case.select(tuned_backend(), 48)
    cache = torch.empty(far + len(case.cache), 8448, dtype=torch.uint8)
    cache[far:] = case.cache
    case.cache, case.table = cache, case.table + far
    assert torch.equal(case.select(tuned_backend(), 48), near + far * 64)
