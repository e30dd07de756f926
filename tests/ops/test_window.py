import random
from itertools import accumulate

import pytest
import torch

from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.kernels.arguments import NewRows, RequestPages, RequestProgress, VerifiedRows
from dsa_runtime.kernels.verify import plane_directory
from dsa_runtime.ops.verify import accept, lay_out, move_rows
from tests.tensors import I32, both_backends, index_cache, ints, latent_cache

pytestmark = pytest.mark.usefixtures("on_device")


@both_backends
def test_rows_cross_pages_and_end_at_the_limit(backend):
    #               padding, crossing a page, near its limit, stopped
    table = RequestPages(
        ints([0, 62, 10, 5]), ints([0, 1, 1, 0]), ints([0, 200, 14, 200]), ints([[0, 0], [7, 3], [5, 0], [2, 0]])
    )
    positions, requests, slots, prefix = lay_out.pick(backend)(NewRows(ints([1, 2, 3, 0]), None, 1, 3), table, 128)
    assert positions.tolist() == [63, 64, 65, 11, 12, 0] + [0] * 6
    assert requests.tolist() == [1, 1, 1, 2, 2, 0] + [0] * 6
    assert slots.tolist() == [511, 192, 193, 331, 332, -1] + [-1] * 6
    assert prefix.tolist() == [64, 65, 66, 12, 13, 0] + [0] * 6

    tree = torch.tensor([[0b1, 0b11, 0b101, 0b1101]])
    fields = lay_out.pick(backend)(NewRows(ints([1, 2]), tree.repeat(2, 1), 0, 4), table, 65)
    positions, requests, slots, prefix = (field.tolist() for field in fields)
    assert (positions, requests) == ([62, 63, 63, 0, 10, 11, 11, 12], [1, 1, 1, 0, 2, 2, 2, 2])
    assert (slots, prefix) == ([510, 511, 192, -1, 330, 331, 332, 333], [62, 62, 62, 0, 10, 10, 10, 10])


def random_paths(chance, rows, branching):
    """A tree, as each row's tokens from the root on. Parents come first."""
    paths = [(9,)]
    while len(paths) < rows:
        path = (*chance.choice(paths[-1:] if branching == 1 else paths), chance.randrange(3))
        if path not in paths and len(path) <= 8:
            paths.append(path)
    return paths


@both_backends
@pytest.mark.parametrize(
    ("sizes", "branching"), [([1, 1, 1, 1], 1), ([4], 1), ([3, 1, 8], 1), ([12, 5, 64], 3)], ids=str
)
def test_accept_walks_the_samples(backend, sizes, branching):
    chance, starts, lengths_seen = random.Random(0), [0, *accumulate(sizes)], set()
    for _ in range(12):
        trees = [random_paths(chance, size, branching) for size in sizes]
        rows = [(entry, tree, path) for entry, tree in enumerate(trees, start=1) for path in tree]
        # Mostly a token that some child has, so that long paths occur.
        children = [[p[-1] for p in tree if p[:-1] == path] for _, tree, path in rows]
        samples = ints([[chance.choice([*3 * tokens, 3, 4]), row] for row, tokens in enumerate(children)])
        masks = [sum(1 << i for i, p in enumerate(tree) if path[: len(p)] == p) for _, tree, path in rows]
        ancestors = None if branching == 1 else torch.tensor([(mask + 2**63) % 2**64 - 2**63 for mask in masks])
        state = torch.full((3, 5), -5, dtype=I32)
        limits, stops = (
            [chance.choice([102, 104, 999]) for _ in range(5)],
            [chance.choice([2, 4, -1]) for _ in range(5)],
        )
        slots, logprobs = torch.arange(len(rows), dtype=I32) + 64, torch.randn(len(rows), 2)
        tokens = ints([path[-1] for *_, path in rows])
        positions = ints([99 + len(path) for *_, path in rows])
        requests = ints([entry for entry, *_ in rows])
        verified = VerifiedRows(ints(starts), tokens, positions, requests, slots, ancestors, max(sizes))
        progress = RequestProgress(*state, ints(limits), ints([[-1] * 5, stops]))
        results, destinations, last_rows = accept.pick(backend)(samples, logprobs, 7, verified, progress)

        expected_destinations = [-1] * len(rows)
        for request, (tree, first) in enumerate(zip(trees, starts, strict=False)):
            text, walked, ended = (9,), [], False
            while text in tree and not ended:
                walked.append(first + tree.index(text))
                expected_destinations[walked[-1]] = 64 + first + len(walked) - 1
                text = (*text, int(samples[walked[-1], 0]))
                ended = text[-1] == stops[request + 1] or 100 + len(text) == limits[request + 1]
            kept = torch.cat([samples[walked], logprobs[walked].view(I32)], dim=1).tolist()
            assert results[request].tolist() == kept + [[-1] * 4] * (8 - len(walked))
            assert state[:, request + 1].tolist() == [100 + len(walked), text[-1], not ended]
            assert last_rows[request] == walked[-1]
            lengths_seen.add(len(walked))
        assert destinations.tolist() == expected_destinations
    assert len(lengths_seen) >= min(max(sizes), 3)


@both_backends
def test_padding_is_never_accepted(backend):
    state, zeros = torch.full((3, 2), -5, dtype=I32), ints([0] * 4)
    rows = VerifiedRows(ints([0, 2, 4]), zeros, ints([0, 0, 7, 8]), ints([0, 0, 1, 0]), ints([-1, -1, 71, -1]), None, 2)
    progress = RequestProgress(*state, ints([0, 99]), ints([[-1, -1]]))
    results, destinations, last_rows = accept.pick(backend)(zeros[:, None], torch.zeros(4, 1), 1, rows, progress)
    assert (results[..., 0].tolist(), destinations.tolist(), last_rows.tolist()) == (
        [[-1, -1], [0, -1]],
        [-1, -1, 71, -1],
        [0, 2],
    )
    assert state.tolist() == [[-5, 8], [-5, 0], [-5, 1]]


@both_backends
@pytest.mark.parametrize("fp8", [True, False])
def test_accepted_rows_move_in_every_cache(backend, fp8):
    latent, index = latent_cache(4, fp8), index_cache(4, fp8)

    def by_slot():
        keys, scales = index[:, :8192].reshape(256, -1), index[:, 8192:].reshape(256, -1)
        return torch.cat([latent.view(256, -1), keys, scales], dim=1)

    before, views = by_slot(), KvCache({0: latent}, {0: index}, torch.empty(0)).planes([0])
    slots, destinations = ints([190, 191, 64, 65, 66, 200, 201, -1]), ints([190, -1, 191, -1, 64, 200, 201, -1])
    move_rows.pick(backend)(views, torch.tensor(plane_directory(views)), ints([0, 5, 8]), slots, destinations)
    before[[191, 64]] = before[[64, 66]]
    assert torch.equal(by_slot(), before)
