"""Attention over the unions of row groups gives each row what its own selection would."""

from collections import defaultdict

import pytest
import torch

from dsa_runtime.kernels.arguments import Unions
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.unions import most_share
from dsa_runtime.ops.unions import MOST_PAGES, SLOTS, attend_unions, unite
from tests.ops.overlap import assert_same_without_overlap
from tests.ops.test_attend import both_caches, read
from tests.tensors import BF16, I32, both_backends, error, latent_cache, on_gpu, poisoned, tuned_backend

pytestmark = pytest.mark.usefixtures("on_device")
both_group_sizes = pytest.mark.parametrize("group_rows", [4, 8])
PAGES = 600
# The rows and the context of each request. A context of 0 stands for padding rows.
SMALL_BATCH = [(3, 40), (13, 60), (2, 0), (9, 3000), (10, 0), (6, 6)]
WINDOWS = [(4, 2100)] * 15 + [(4, 0)]
MIXED_ROUND = [(4, 9000), (4, 70), (4, 0), (301, 301), (200, 4000), (17, 20000), (30, 0)]


def random_selection(requests, k):
    """Each row takes random ones of the keys that it sees, in ascending order. Page 0 is never used."""
    free_pages = torch.randperm(PAGES - 1) + 1
    selection = torch.full((sum(rows for rows, _ in requests), k), -1, dtype=I32)
    row = 0
    for rows, context in requests:
        pages, free_pages = free_pages.tensor_split([-(-context // 64)])
        for seen in range(context - rows + 1, context + 1):
            positions = torch.randperm(max(seen, 0))[:k].sort().values
            selection[row, : len(positions)] = pages[positions // 64] * 64 + positions % 64
            row += 1
    return selection


def expected_union(rows, heads, group_rows):
    bits_each = 1 if heads <= 8 else 2
    masks = defaultdict(int)
    for number, row in enumerate(rows):
        for slot in set(row) - {-1}:
            masks[slot] |= (2**bits_each - 1) * 2 ** (number * bits_each)
    if len(masks) > most_share(group_rows) * sum(slot >= 0 for row in rows for slot in row):
        return None
    pages = list(dict.fromkeys(slot // 64 for row in rows for slot in row if slot >= 0))
    slots = (slot for page in pages for slot in range(64 * page, 64 * page + 64))
    return [slot * 256 + masks[slot] for slot in slots if slot in masks]


def skip_without_unions(backend):
    if backend is Backend.TRITON:
        pytest.skip("only Hopper has a kernel that unites")


def unions_of(backend, selection, heads, group_rows):
    return Unions(*unite.pick(backend)(selection, heads, group_rows), group_rows)


def run(backend, queries, cache, selection, group_rows):
    unions = unions_of(backend, selection, queries.shape[1], group_rows)
    return attend_unions.pick(backend)(queries[..., :512], queries[..., 512:], cache, selection, unions, 0.1)


def check_row(found, queries, cache, slots):
    keys = read(cache, slots[slots >= 0])
    if len(keys):
        assert error(found, (queries.double() @ keys.T * 0.1).softmax(1) @ keys[:, :512]) < 6e-3
    else:
        assert not found.any()


@both_backends
@pytest.mark.parametrize(("heads", "group_rows"), [(5, 8), (5, 4), (16, 4)])
@pytest.mark.parametrize(("requests", "k"), [(SMALL_BATCH, 48), on_gpu(MIXED_ROUND, 2051)])
def test_unite(backend, heads, group_rows, requests, k):
    skip_without_unions(backend)
    selection = random_selection(requests, k)
    entries, lengths = unite.pick(backend)(selection, heads, group_rows)
    assert (lengths > 0).any() and (lengths < 0).any()
    for rows, found, length in zip(selection.split(group_rows), entries.tolist(), lengths.tolist(), strict=True):
        expected = expected_union(rows.tolist(), heads, group_rows)
        assert length == (-1 if expected is None else len(expected))
        assert found[: max(length, 0)] == (expected or []) and not any(found[max(length, 0) :])


@both_backends
def test_a_row_group_beyond_a_limit_has_no_union(backend):
    skip_without_unions(backend)
    lists = torch.full((4, MOST_PAGES + 1), -1, dtype=I32)
    lists[0, 0] = SLOTS - 1
    lists[1, 0] = SLOTS
    lists[2, :MOST_PAGES] = torch.arange(MOST_PAGES) * 6400
    lists[3] = torch.arange(MOST_PAGES + 1) * 6400
    entries, lengths = unite.pick(backend)(lists.repeat_interleave(8, dim=0), 8, 8)
    assert lengths.tolist() == [1, -1, MOST_PAGES, -1]
    assert entries[0, 0] == 2**31 - 1


@both_backends
@both_caches
@pytest.mark.parametrize(
    ("requests", "heads", "group_rows", "k"),
    [
        ([(3, 40), (2, 0), (4, 20)], 8, 8, 32),
        on_gpu(SMALL_BATCH, 5, 8, 48),
        on_gpu(SMALL_BATCH, 5, 4, 48),
        on_gpu(WINDOWS, 8, 8, 2048),
        on_gpu(WINDOWS, 8, 4, 2048),
        on_gpu(MIXED_ROUND, 8, 8, 2048),
        on_gpu(MIXED_ROUND, 8, 4, 2048),
        on_gpu(MIXED_ROUND, 16, 4, 2051),
        on_gpu([(1500, 3500)], 8, 8, 2048),
    ],
)
def test_attend_over_a_cache_whose_other_slots_are_nan(backend, fp8, requests, heads, group_rows, k):
    selection = random_selection(requests, k)
    used = selection[selection >= 0].unique()
    values = latent_cache(8, fp8).flatten(0, 1)
    cache = poisoned((PAGES, 64, values.shape[1]), values.dtype)
    cache.flatten(0, 1)[used] = values[torch.randint(len(values), used.shape)]
    queries = torch.randn(len(selection), heads, 576, dtype=BF16)
    out = run(backend, queries, cache, selection, group_rows)
    for row in range(0, len(out), 1 + len(out) // 600 * 6):
        check_row(out[row], queries[row], cache, selection[row])


@pytest.mark.gpu
@both_caches
@both_group_sizes
@pytest.mark.parametrize("broken", ["value", "infinity", "rotated value", "query"])
def test_a_nan_reaches_no_other_row_of_its_row_group(fp8, group_rows, broken):
    cache, queries = latent_cache(PAGES, fp8), torch.randn(16, 8, 576, dtype=BF16)
    selection = random_selection([(16, 200)], 256)
    slot = cache.flatten(0, 1)[int(selection[5, 189])]  # row 5's own key, which the earlier rows do not see
    if broken == "query":
        queries[5:] = torch.nan
    elif broken == "value":
        slot[300] = 255 if fp8 else torch.nan
    elif broken == "rotated value":
        slot[-2:] = 255 if fp8 else torch.nan
    elif fp8:
        slot[512:516].view(torch.float32).fill_(torch.inf)
    else:
        slot[7] = torch.inf
        queries[..., 7].abs_()  # a score of -inf would rightly give the key no weight
    out = run(tuned_backend(), queries, cache, selection, group_rows)
    for row in range(5):
        check_row(out[row], queries[row], cache, selection[row])
    assert all(out[row].isnan().any() for row in range(5, 16))


@pytest.mark.gpu
@both_group_sizes
def test_the_bits_do_not_depend_on_which_pages_a_request_has(group_rows):
    cache, selection = latent_cache(PAGES), random_selection(MIXED_ROUND, 2048)
    queries, moved_to = torch.randn(len(selection), 8, 576, dtype=BF16), torch.randperm(PAGES)
    moved = torch.where(selection < 0, -1, moved_to[selection // 64] * 64 + selection % 64).int()
    found = run(tuned_backend(), queries, cache[moved_to.argsort()], moved, group_rows)
    assert torch.equal(found, run(tuned_backend(), queries, cache, selection, group_rows))


@pytest.mark.gpu
@both_group_sizes
def test_overlapping_launches_give_the_bits_of_a_run_that_waits(group_rows):
    cache, selection = latent_cache(PAGES), random_selection(MIXED_ROUND, 2048)
    first, rotated = torch.randn(len(selection), 8, 576, dtype=BF16).split([512, 64], dim=2)

    def layers():
        queries = first
        for _ in range(3):
            unions = unions_of(tuned_backend(), selection, 8, group_rows)
            for _ in range(4):
                queries = attend_unions.pick(tuned_backend())(queries, rotated, cache, selection, unions, 0.1)
        return queries

    assert_same_without_overlap(layers, replays=5)
