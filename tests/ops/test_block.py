import pytest
import torch
import torch.nn.functional as F

from dsa_runtime.kernels.arguments import DraftBlocks, DraftCache, HeadRotation
from dsa_runtime.ops.draft_attention import attend_block, store_context
from tests.tensors import BF16, I32, both_backends, error, ints, on_gpu, poisoned, same_bits

pytestmark = pytest.mark.usefixtures("on_device")

EPS, AMPLITUDE = 1e-6, 1.2


def turned(x, gain, frequencies, positions):
    """In float64, with the halves as complex numbers: [heads, rows, dim]."""
    x = F.rms_norm(x.double().unflatten(1, (-1, len(gain))), gain.shape, gain.double(), EPS)
    angles = (positions[:, None, None] * frequencies).double()
    x = torch.complex(*x.chunk(2, dim=2)) * (1j * angles).exp() * AMPLITUDE
    return torch.cat([x.real, x.imag], dim=2).transpose(0, 1)


@both_backends
@pytest.mark.parametrize(
    ("heads", "key_heads", "dim", "size", "lengths", "window", "causal"),
    [
        (4, 2, 64, 7, [0, 126, 191], 128, False),
        (3, 3, 32, 3, [300, 5], 2**30, True),
        (6, 1, 32, 15, [530], 400, False),
        on_gpu(64, 8, 128, 7, [0, 2047, 2048, 9000], 2048, False),
        on_gpu(8, 1, 128, 7, [20000], 2**30, True),
    ],
)
def test_against_float64_over_a_poisoned_pool(backend, heads, key_heads, dim, size, lengths, window, causal):
    count, pages, keys = len(lengths), max(lengths) // 64 + 1, key_heads * dim
    table = F.pad(torch.randperm(count * pages, dtype=I32).view(count, pages) + 1, (0, 0, 1, 0))
    pool, entries = poisoned((1 + count * pages, 64, 2 * keys), BF16), ints([*range(count, 0, -1)])
    (query_gain, key_gain), frequencies = 1 + torch.randn(2, dim) / 4, 1e4 ** -torch.linspace(0, 1, dim // 2)
    rotation, cache = HeadRotation(EPS, frequencies, AMPLITUDE), DraftCache(pool, table)
    texts = [torch.randn(length + size, 2 * keys, dtype=BF16) for length in lengths]
    for entry, length, text in zip(entries, lengths, texts, strict=True):
        positions = torch.arange(max(length - window + 1, 0), length + 1, dtype=I32)
        rows = entry.repeat(len(positions)), positions, torch.where(positions < length, 64, -1).int()
        store_context.pick(backend)(text[positions], key_gain, rotation, cache, *rows)
    assert pool.isfinite().all(2).sum() == sum(min(length, window - 1) for length in lengths)

    queries, before = torch.randn(count * size, heads * dim, dtype=BF16), pool.clone()
    key_values = torch.cat([text[-size:] for text in texts])
    blocks = DraftBlocks(entries, ints(lengths), max(lengths))
    found = attend_block.pick(backend)(
        queries, key_values, query_gain, key_gain, rotation, cache, blocks, window, causal
    )
    assert same_bits(pool, before)
    for out, rows, text in zip(found.split(size), queries.split(size), texts, strict=True):
        seen = torch.arange(len(text))
        back = seen[-size:, None] - seen
        q, k = turned(rows, query_gain, frequencies, seen[-size:]), turned(text[:, :keys], key_gain, frequencies, seen)
        v, visible = text[:, keys:].double().unflatten(1, (-1, dim)).transpose(0, 1), back < window
        expected = F.scaled_dot_product_attention(
            q, k, v, visible & (back >= 0) if causal else visible, enable_gqa=True
        )
        assert error(out, expected.transpose(0, 1).flatten(1)) < 8e-3
