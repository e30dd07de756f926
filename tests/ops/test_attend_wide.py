"""What is peculiar to the kernel for 64 heads at a time. test_attend.py has the contract that all kernels share."""

import pytest
import torch

from dsa_runtime import ops
from dsa_runtime.kernels.hopper.nvrtc import Kernel
from tests.ops.test_attend import both_caches, check, read
from tests.tensors import BF16, I32, latent_cache, poisoned, same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]


def attend_and_check(queries, cache, selection):
    log_sums = poisoned(queries.shape[:2], torch.float32)
    out = ops.attend(queries[..., :512], queries[..., 512:], cache, selection, 0.1, log_sums=log_sums)
    check(out, queries, cache, selection)
    for row in range(4):
        logits = queries[row].double() @ read(cache, selection[row][selection[row] >= 0]).T * 0.1
        torch.testing.assert_close(log_sums[row].double(), logits.logsumexp(1), atol=1e-2, rtol=1e-3)


@both_caches
@pytest.mark.parametrize("splits", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("heads", [40, 128])
def test_any_split_of_rows_with_empty_tiles(fp8, splits, heads, monkeypatch):
    monkeypatch.setattr("dsa_runtime.kernels.hopper.attend.wide_splits", lambda *_: splits)
    cache, queries = latent_cache(9, fp8), torch.randn(12, heads, 576, dtype=BF16)
    cache[0] = poisoned(cache.shape[1:], cache.dtype)
    selection = torch.randint(64, 9 * 64, (12, 901), dtype=I32)
    selection[0, :400] = selection[1] = selection[2, 1:] = selection[3, ::2] = -1
    attend_and_check(queries, cache, selection)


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
@pytest.mark.parametrize("rows", [12, 140])
def test_overlapping_launches_give_the_bits_of_a_run_that_waits(fp8, rows):
    cache, selection = latent_cache(64, fp8), torch.randint(64 * 64, (rows, 2000), dtype=I32)
    first, rotated = torch.randn(rows, 64, 576, dtype=BF16).split([512, 64], dim=2)

    def layers():
        queries = first
        for _ in range(8):
            queries = ops.attend(queries, rotated, cache, selection, 0.1)
        return queries

    assert_same_without_overlap(layers)


def assert_same_without_overlap(layers):
    """Each of `layers` takes the output of the one before as its queries, so a kernel that starts too early shows."""
    launch = Kernel.__call__

    def launch_and_wait(*arguments):
        launch(*arguments)
        torch.cuda.synchronize()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "__call__", launch_and_wait)
        expected = layers()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = layers()
    for _ in range(5):
        graph.replay()
        assert same_bits(found, expected)
