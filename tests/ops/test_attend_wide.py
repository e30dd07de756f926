"""What is peculiar to the kernel for 64 heads at a time. test_attend.py has the contract that all kernels share."""

import pytest
import torch

from dsa_runtime import ops
from dsa_runtime.kernels.hopper.attend_schedule import in_clusters, in_waves, spread
from tests.ops.overlap import assert_same_without_overlap
from tests.ops.test_attend import both_caches, read
from tests.tensors import BF16, FP8, I32, latent_cache, poisoned

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]

SCHEDULES = {
    **{
        f"clusters of {size}": lambda jobs, tiles, *_, size=size: in_clusters(jobs, size)
        for size in (1, 2, 3, 5, 8, 16)
    },
    "one block": lambda jobs, tiles, *_: in_waves(jobs, 1),
    "waves": lambda jobs, tiles, *_: in_waves(jobs, 5),
    "spread thinly": lambda jobs, tiles, *_: spread(jobs, tiles, 400, 1),
    "spread across jobs": lambda jobs, tiles, *_: spread(jobs, tiles, 60, 7),
    "waves, then spread": lambda jobs, tiles, *_: spread(jobs, tiles, 7, 11),
}


def attend_and_check(queries, cache, selection, scale=0.1):
    log_sums = poisoned(queries.shape[:2], torch.float32)
    out = ops.attend(queries[..., :512], queries[..., 512:], cache, selection, scale, log_sums=log_sums)
    for row, slots in enumerate(selection):
        keys = read(cache, slots[slots >= 0])
        logits = queries[row].double() @ keys.T * scale
        expected = logits.softmax(1) @ keys[:, :512]
        assert (out[row] - expected).norm() <= 6e-3 * expected.norm(), row
        torch.testing.assert_close(log_sums[row].double(), logits.logsumexp(1), atol=1e-2, rtol=1e-3)


def use_schedule(monkeypatch, name):
    monkeypatch.setattr("dsa_runtime.kernels.hopper.attend.fastest", SCHEDULES[name])


@both_caches
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("heads", [40, 128])
def test_any_schedule_for_rows_with_empty_tiles(fp8, schedule, heads, monkeypatch):
    use_schedule(monkeypatch, schedule)
    cache, queries = latent_cache(9, fp8), torch.randn(12, heads, 576, dtype=BF16)
    cache[0] = poisoned(cache.shape[1:], cache.dtype)
    selection = torch.randint(64, 9 * 64, (12, 901), dtype=I32)
    selection[0, :400] = selection[1] = selection[2, 1:] = selection[3, ::2] = selection[8, 300:] = -1
    attend_and_check(queries, cache, selection)


@both_caches
def test_a_block_keeps_apart_rows_of_any_length_and_size(fp8, monkeypatch):
    """The scorer prepares a row's queries while the adders are still at up to three earlier rows."""
    use_schedule(monkeypatch, "one block")
    cache, queries = latent_cache(9, fp8), torch.randn(120, 64, 576, dtype=BF16)
    queries *= 2 ** (-6 * torch.rand(120, 1, 1))
    lengths = torch.tensor([0, 1, 64, 64, 64, 65, 192, 256, 300])[torch.randint(9, (120, 1))]
    selection = torch.randint(9 * 64, (120, 300), dtype=I32).masked_fill(torch.arange(300) >= lengths, -1)
    attend_and_check(queries, cache, selection)


@both_caches
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_a_scale_that_is_not_positive(fp8, scale):
    selection = torch.randint(-1, 64, (12, 100), dtype=I32)
    attend_and_check(torch.randn(12, 64, 576, dtype=BF16), latent_cache(1, fp8), selection, scale)


def test_fp8_keys_meet_every_bit_of_the_queries():
    """A key with a single 1 scores one column. The columns' sizes differ by up to 2^13."""
    cache = torch.zeros(8, 64, 656, dtype=torch.uint8)
    cache.view(512, 656)[:, :512].view(FP8).copy_(torch.eye(512))
    cache[..., 512:528].view(torch.float32).fill_(1)
    queries = (1 + torch.rand(512, 64, 576)) * 2.0 ** -torch.randint(13, (576,)) * torch.randn(512, 64, 576).sign()
    queries, log_sums = queries.to(BF16), poisoned((512, 64), torch.float32)
    selection = torch.arange(512, dtype=I32)[:, None]
    ops.attend(queries[..., :512], queries[..., 512:], cache, selection, 1024.0, log_sums=log_sums)
    expected = 1024 * queries[..., :512].float().diagonal(dim1=0, dim2=2).T
    torch.testing.assert_close(log_sums, expected, atol=1e-5, rtol=1e-5)


@both_caches
@pytest.mark.parametrize("rows", [12, 140])
@pytest.mark.parametrize("descending", [False, True])
def test_scores_that_rise_or_fall_from_tile_to_tile(fp8, rows, descending):
    """The running maximum follows the scores only where a weight would overflow. Each head has a slope of its own."""
    cache, queries = latent_cache(32, fp8), torch.randn(rows, 64, 576, dtype=BF16)
    cache.view(BF16).flatten(0, 1)[:, -1] = torch.linspace(-30, 30, 2048)
    queries[..., -1] = torch.linspace(0, 40, 64)
    slots = torch.arange(2048, dtype=I32)
    attend_and_check(queries, cache, (slots.flip(0) if descending else slots).repeat(rows, 1))


@pytest.mark.parametrize("gain", [1e-12, 3e-5, 100, 1e12])
def test_fp8_keys_far_outside_float16(gain):
    """The sizes also differ between the keys, between a key's groups of columns, and between the heads."""
    cache, queries = latent_cache(8), torch.randn(12, 64, 576, dtype=BF16)
    cache[..., 512:528].view(torch.float32).mul_(gain * 2 ** (-8 * torch.rand(8, 64, 1) - 4 * torch.rand(8, 64, 4)))
    queries[..., :512] *= 2 ** (-30 * torch.rand(12, 64, 1) ** 4) / gain
    attend_and_check(queries, cache, torch.randint(8 * 64, (12, 300), dtype=I32))


@both_caches
@pytest.mark.parametrize("rows", [3, 12, 80, 140, 264])
def test_overlapping_launches_give_the_bits_of_a_run_that_waits(fp8, rows):
    cache, selection = latent_cache(64, fp8), torch.randint(64 * 64, (rows, 2000), dtype=I32)
    first, rotated = torch.randn(rows, 64, 576, dtype=BF16).split([512, 64], dim=2)

    def layers():
        queries = first
        for _ in range(8):
            queries = ops.attend(queries, rotated, cache, selection, 0.1)
        return queries

    assert_same_without_overlap(layers, replays=5)
