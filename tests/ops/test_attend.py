import pytest
import torch

from dsa_runtime.kernels.arguments import CacheTarget, Norm, Rope
from dsa_runtime.ops.attention import attend, store_latent
from dsa_runtime.ops.rowwise import rope
from tests.tensors import (
    BF16,
    FP8,
    I32,
    angle_table,
    both_backends,
    error,
    ints,
    latent_cache,
    on_gpu,
    poisoned,
    tuned_backend,
)

pytestmark = pytest.mark.usefixtures("on_device")
LARGE = [(1, 8), (96, 8), (200, 8), (3, 16), (6, 64), (40, 64), (70, 40), (600, 128)]
both_caches = pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "bf16"])


def read(cache, slots):
    """Slots as float64 [n, 576], from the raw bytes."""
    rows = cache.flatten(0, 1)[slots]
    if cache.dtype != torch.uint8:
        return rows.double()
    scales = rows[:, 512:528].view(torch.float32).repeat_interleave(128, dim=1)
    return torch.cat([rows[:, :512].view(FP8).double() * scales, rows[:, 528:].view(BF16).double()], dim=1)


def run(backend, queries, cache, selection):
    return attend.pick(backend)(queries[..., :512].contiguous(), queries[..., 512:].contiguous(), cache, selection, 0.1)


def check(out, queries, cache, selection):
    for row in range(0, len(out), max(len(out) // 16, 1)):
        keys = read(cache, selection[row][selection[row] >= 0])
        if len(keys):
            assert error(out[row], (queries[row].double() @ keys.T * 0.1).softmax(1) @ keys[:, :512]) < 6e-3
        else:
            assert not out[row].any()


@both_backends
@both_caches
@pytest.mark.parametrize(
    ("rows", "heads", "k"),
    [(2, 8, 200), (1, 20, 48), (1, 128, 64), *(on_gpu(r, h, 2048) for r, h in LARGE)],
)
def test_attend(backend, fp8, rows, heads, k):
    cache, queries = latent_cache(64, fp8), torch.randn(rows, heads, 576, dtype=BF16)
    selection = torch.randint(64, 64 * 64, (rows, k), dtype=I32)
    check(run(backend, queries, cache, selection), queries, cache, selection)


@both_backends
@both_caches
@pytest.mark.parametrize("sms", [132, on_gpu(8), 1])
@pytest.mark.parametrize("heads", [8, on_gpu(12), on_gpu(40)])
def test_empty_tiles_and_rows_over_a_poisoned_cache(backend, fp8, sms, heads, monkeypatch):
    for module in ("attend", "hopper.attend"):
        monkeypatch.setattr(f"dsa_runtime.kernels.{module}.multiprocessors", lambda device: sms)
    cache, queries = latent_cache(4, fp8), torch.randn(4, heads, 576, dtype=BF16)
    cache[0], cache[3] = poisoned((2, *cache.shape[1:]), cache.dtype)
    selection = torch.randint(64, 192, (4, 384), dtype=I32)
    selection[0, :130] = selection[1] = selection[2, 1:] = selection[3, ::2] = -1
    check(run(backend, queries, cache, selection), queries, cache, selection)


@both_caches
@pytest.mark.parametrize(
    ("rows", "heads", "k"), [(2, 8, 67), *(on_gpu(r, h, 2051) for r, h in LARGE[::3] + LARGE[2::3])]
)
def test_without_rope(path, fp8, rows, heads, k):
    cache, count = poisoned((8, 64, 528 if fp8 else 512), torch.uint8 if fp8 else BF16), 40 if k < 100 else 448
    raw, slots = torch.randn(count, 512, dtype=BF16), torch.arange(64, 64 + count, dtype=I32)
    path(store_latent)(
        raw, Norm(torch.ones(512), 0.0), Rope(torch.empty(1, 0), 0 * slots), CacheTarget(slots, cache, 0), True
    )
    assert error(read(cache, slots), raw.double() / raw.double().square().mean(1, keepdim=True).sqrt()) < 3e-2
    queries, selection = torch.randn(rows, heads, 512, dtype=BF16), slots[torch.randint(count, (rows, k))]
    selection[0, 5:] = -1
    check(path(attend)(queries, queries.new_empty(rows, heads, 0), cache, selection, 0.1), queries, cache, selection)


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("gain", [3e-5, 1e-2, 100])
def test_latents_of_any_likely_size(heads, gain):
    cache, queries = latent_cache(2), torch.randn(1, heads, 576, dtype=BF16)
    cache[..., 512:528].view(torch.float32).mul_(gain)
    queries[..., :512] /= gain
    selection = torch.arange(64, 128, dtype=I32)[None]
    check(run(tuned_backend(), queries, cache, selection), queries, cache, selection)


def write(backend, raw, slots, cache, reserved=0, interleaved=True):
    gain, positions = torch.linspace(0.5, 2, 512), torch.arange(len(raw), dtype=I32) + 5
    target = CacheTarget(ints(slots), cache, reserved)
    store_latent.pick(backend)(raw, Norm(gain, 1e-5), Rope(angle_table(16), positions), target, interleaved)
    latent = raw[:, :512].double()
    rotated = rope.reference(raw[:, None, 512:].float(), angle_table(16), positions, interleaved)[:, 0]
    return torch.cat([latent / (latent.square().mean(1, keepdim=True) + 1e-5).sqrt() * gain, rotated], dim=1)


@both_backends
@both_caches
@pytest.mark.parametrize("interleaved", [True, False])
def test_store_latent(backend, fp8, interleaved):
    cache, slots = latent_cache(3, fp8), [64, 191, 70]
    expected = write(backend, torch.randn(3, 704, dtype=BF16)[:, 128:], slots, cache, 0, interleaved)
    stored = read(cache, slots)
    assert error(stored[:, :512], expected[:, :512]) < (3e-2 if fp8 else 3e-3)
    assert error(stored[:, 512:], expected[:, 512:]) < 3e-3


@both_backends
@both_caches
@pytest.mark.parametrize(("reserved", "changed"), [(0, [2]), (-1, [0, 2]), (2, [0])])
def test_the_writer_skips_the_reserved_and_negative_slots(backend, fp8, reserved, changed):
    cache, raw = latent_cache(2, fp8), torch.randn(3, 576, dtype=BF16)
    before, raw[0] = cache.clone(), torch.nan
    write(backend, raw, [0, 2, -1], cache, reserved)
    assert (cache != before).flatten(0, 1).any(1).nonzero().flatten().tolist() == changed


@both_caches
def test_slots_beyond_32_bit_offsets(fp8):
    cache = torch.empty(2**31 // (64 * 576) + 2, 64, 656 if fp8 else 576, dtype=torch.uint8 if fp8 else BF16)
    slots, queries = [len(cache) * 64 - 1, len(cache) * 64 - 9], torch.randn(1, 8, 576, dtype=BF16)
    expected = write(tuned_backend(), torch.randn(2, 576, dtype=BF16), slots, cache)
    assert error(read(cache, slots), expected) < 3e-2
    check(run(tuned_backend(), queries, cache, ints([slots])), queries, cache, ints([slots]))
