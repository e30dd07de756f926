"""With more rows than fill the card once, `attend.cu` splits only those of its last wave."""

import pytest
import torch

from dsa_runtime.kernels.backend import Backend
from dsa_runtime.ops.attention import attend
from tests.ops.overlap import assert_same_without_overlap
from tests.ops.test_attend import both_caches, read, run
from tests.tensors import BF16, I32, error, latent_cache, same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]


@both_caches
@pytest.mark.parametrize(("rows", "heads", "k"), [(264, 8, 2048), (301, 5, 2051), (600, 8, 2432)])
def test_whole_rows_and_split_ones(fp8, rows, heads, k):
    cache = latent_cache(64, fp8)
    queries = torch.randn(rows, heads, 576, dtype=BF16)
    selection = torch.randint(64 * 64, (rows, k), dtype=I32)
    selection[1::5, 100:] = -1
    selection[2::7] = -1
    found = run(Backend.HOPPER, queries, cache, selection)
    assert not found[2::7].any()
    for row in set(range(rows)) - set(range(2, rows, 7)):
        keys = read(cache, selection[row][selection[row] >= 0])
        assert error(found[row], (queries[row].double() @ keys.T * 0.1).softmax(1) @ keys[:, :512]) < 6e-3, row


def test_the_invariant_form_treats_every_row_alike():
    queries = torch.randn(1, 8, 512, dtype=BF16).repeat(404, 1, 1)
    rotated = torch.randn(1, 8, 64, dtype=BF16).repeat(404, 1, 1)
    selection = torch.randint(64 * 64, (1, 2048), dtype=I32).repeat(404, 1)
    found = attend.pick(Backend.HOPPER, invariant=True)(queries, rotated, latent_cache(64), selection, 0.1)
    assert same_bits(found, found[:1].expand_as(found))


def test_overlapping_launches_give_the_bits_of_a_run_that_waits():
    cache = latent_cache(64)
    first, rotated = torch.randn(404, 8, 576, dtype=BF16).split([512, 64], dim=2)
    selection = torch.randint(64 * 64, (404, 2048), dtype=I32)

    def layers():
        queries = first
        for _ in range(4):
            queries = attend.pick(Backend.HOPPER)(queries, rotated, cache, selection, 0.1)
        return queries

    assert_same_without_overlap(layers, replays=10)
