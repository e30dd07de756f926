import pytest
import torch
import torch.nn.functional as F
from scipy.linalg import hadamard

from dsa_runtime.kernels.arguments import (
    Bounds,
    IndexFormat,
    PoolRows,
    PoolWeights,
    QueryProjection,
    VisibleKeys,
    VisiblePrefixes,
)
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.select import scratch_words
from dsa_runtime.ops.pooled import pooled_keys, pooled_prologue, pooled_queries, select_pooled, store_pooled
from dsa_runtime.ops.selection import select_all
from tests.tensors import BF16, FP8, I32, error, ints, on_gpu, poisoned, same_bits

pytestmark = pytest.mark.usefixtures("on_device")


def empty_cache(pages, fp8):
    return poisoned((pages, 16 * 132), torch.uint8) if fp8 else poisoned((pages, 16 * 128), BF16)


def read(cache):
    """Float64 by pool, from the raw bytes: a page has 16 keys, then their scales."""
    keys = cache[:, : 16 * 128].unflatten(1, (16, 128))
    if cache.dtype == torch.uint8:
        keys = keys.view(FP8).double() * cache[:, 16 * 128 :].view(torch.float32)[..., None]
    return keys.double().flatten(0, 1)


@pytest.mark.parametrize(
    ("hidden", "fp8", "fused"),
    [(128, True, True), (128, False, False), on_gpu(4096, True, True), on_gpu(4096, False, True)],
)
def test_pools_are_written_whatever_the_steps(path, hidden, fp8, fused):
    """Two texts, in prefill chunks and in windows whose last rows are rejected. The cache is FP8 under Hadamard."""
    x, weight = torch.randn(2, 50, hidden, dtype=BF16), (torch.randn(288, hidden) * hidden**-0.5).to(BF16)
    (gain, bias), places, query_weight = torch.randn(2, 128), torch.randn(4, 128), torch.randn(4096, 128, dtype=BF16)
    cache, rings = empty_cache(3, fp8), poisoned((2, 4 + 6, 256), torch.float32)
    rotation = torch.tensor(hadamard(128) / 128**0.5) if fp8 else torch.eye(128).double()
    lengths, steps = [0, 0], [(17, 2, 0), (1, 1, 5), (2, 3, 3), (3, 0, 3), (1, 30 if hidden > 128 else 11, 0)]
    for number, (*counts, rejected) in enumerate(steps):
        where = [(n, lengths[n] + i, i < count) for n, count in enumerate(counts) for i in range(count + rejected)]
        requests, positions, kept = map(ints, zip(*where, strict=True))
        rows, slots = x[requests, positions] * (2 * kept[:, None] - 1), 64 + 64 * requests + positions
        slots[requests == 1] *= 1 if counts[1] else -1
        encoding = IndexFormat(hadamard=fp8, ue8m0=False)
        pool_rows = PoolRows(requests, positions, slots, max(counts) + rejected)
        side = PoolWeights(gain, bias, places), rings, pool_rows, cache, 0, encoding
        latent, product = torch.randn(len(rows), 128, dtype=BF16), rows.double() @ weight.double().T
        if not fused:
            path(store_pooled)(product[:, :256].float(), *side)
            queries, gates = path(pooled_queries)(latent @ query_weight.T, product[:, 256:].float(), cache, encoding)
        elif number % 2:
            path(pooled_keys)(rows, weight, *side)
        else:
            query = QueryProjection(latent, None, query_weight, None)
            queries, gates = path(pooled_prologue)(rows, weight, *side, query, rows.is_cuda)
        if number % 2 == 0:
            wanted = (latent.double() @ query_weight.double().T).view(-1, 32, 128) @ rotation
            assert error(queries.double() * gates[..., None], wanted * product[:, 256:, None] / 64) < (
                4e-2 if fp8 else 4e-3
            )
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]

    for request, length in enumerate(lengths):
        product = (x[request, : length // 4 * 4].double() @ weight.double().T).view(-1, 4, 288)
        keys = F.layer_norm(product[..., :128], [128], gain.double(), bias.double(), 1e-6)
        pools = ((product[..., 128:256] + places).softmax(1) * keys).sum(1) @ rotation
        for found, wanted in zip(read(cache)[16 + 16 * request :], pools, strict=False):
            assert error(found, wanted) < (4e-2 if fp8 else 4e-3)
    assert same_bits(cache[0], empty_cache(1, fp8)[0])


class Case:
    """Requests of (rows, context) on shuffled pages. Every pool that no row may see is NaN."""

    def __init__(self, shape, fp8):
        self.context, self.window = max(c for _, c in shape), max(r for r, _ in shape)
        pages = -(-self.context // 64)
        self.table = (torch.randperm(len(shape) * pages, dtype=I32) + 1).view(len(shape), pages)
        self.cache = empty_cache(1 + self.table.numel(), fp8)
        keys = self.cache[:, : 16 * 128].unflatten(1, (16, 128))
        for request, (_, context) in enumerate(shape):
            pools = self.slots(request, torch.arange(context // 4) * 4).long() // 4
            keys[pools // 16, pools % 16] = torch.randn(len(pools), 128).to(FP8 if fp8 else BF16).view(keys.dtype)
            if fp8:
                self.cache[:, 16 * 128 :].view(torch.float32)[pools // 16, pools % 16] = torch.rand(len(pools)) + 1
        self.requests = ints([request for request, (rows, _) in enumerate(shape) for _ in range(rows)])
        self.prefix = ints([context - back for rows, context in shape for back in reversed(range(rows))])
        self.queries = torch.randn(len(self.prefix), 32, 128).to(FP8 if fp8 else BF16)
        self.gates = torch.randn(len(self.prefix), 32)

    def slots(self, request, positions):
        return self.table[request, positions // 64] * 64 + positions % 64

    def select(self, op, k):
        words = max(scratch_words(self.context, k, backend, 4) for backend in (Backend.TRITON, Backend.HOPPER))
        visible = VisiblePrefixes(self.table, self.requests, self.prefix)
        scratch = poisoned((len(self.prefix) * words,), torch.float32)
        return op(self.queries, self.gates, self.cache, visible, scratch, Bounds(self.context, self.window), k, 4)


@pytest.mark.parametrize(
    ("shape", "fp8", "k"),
    [
        ([(4, 333), (1, 0), (2, 3), (1, 256)], True, 48),
        ([(6, 270)], False, 48),
        on_gpu([(6, 32768), (6, 2055)], True, 2048),
        on_gpu([(1, 201 * n) for n in range(200)], True, 2048),
        on_gpu([(700, 40001), (1, 2**20 - 1), (300, 2200)], True, 2048),
    ],
)
def test_select(path, shape, fp8, k):
    case = Case(shape, fp8)
    out, keys = case.select(path(select_pooled), k), read(case.cache)
    for row in range(0, len(out), max(len(out) // 23, 1)):
        length = int(case.prefix[row])
        slots = case.slots(case.requests[row], torch.arange(length))
        pools, tail = slots[: length // 4 * 4].view(-1, 4), slots[length // 4 * 4 :]
        scores = case.gates[row].double() @ (case.queries[row].double() @ keys[pools[:, 0] // 4].T).relu()
        picked = torch.isin(pools[:, 0], out[row])
        tokens = pools[picked].flatten().tolist() + tail.tolist()
        assert out[row].tolist() == tokens + [-1] * (k + 3 - len(tokens)) and picked.sum() == min(k, length) // 4
        if not picked.all():
            assert scores[picked].min() > scores[~picked].max() - 2e-3 * scores.std()


@pytest.mark.parametrize("k", [64, on_gpu(2048)])
def test_the_shortcut_equals_scoring_up_to_the_open_pools_end(path, k):
    case = Case([(1, 0), (2, 2), (6, k + 4)], True)
    short, scored = (
        path(select_all)(VisibleKeys(case.table, case.requests, case.prefix, None), k + 3),
        case.select(path(select_pooled), k),
    )
    assert torch.equal(short[:-1], scored[:-1]) and not torch.equal(short[-1], scored[-1])
