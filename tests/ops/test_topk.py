import math

import pytest
import torch

from dsa_runtime import DsaError, ops
from dsa_runtime.ops.exact_topk import exact_topk
from tests.marks import slow
from tests.tensors import I32, both_backends, ints, on_gpu

pytestmark = pytest.mark.usefixtures("on_device")


def oracle(scores, lengths, k):
    """The contract in plain Python. The sort is stable, and Python's zeros are equal."""
    rows = []
    for row, length in zip(scores.tolist(), lengths.tolist(), strict=True):
        ranks = [(1, 0.0) if math.isnan(score) else (0, -score) for score in row[: max(length, 0)]]
        best = sorted(sorted(range(len(ranks)), key=ranks.__getitem__)[:k])
        rows.append(best + [-1] * (k - len(best)))
    return rows


def check(backend, scores, k, lengths=None):
    lengths = ints([scores.shape[1]] * len(scores) if lengths is None else lengths)
    torch.full((len(scores), k), 12345, dtype=I32)  # poisons the block that the output is likely to get
    assert exact_topk.pick(backend)(scores, lengths, k).tolist() == oracle(scores, lengths, k)


@both_backends
@pytest.mark.parametrize(("width", "k"), [(1, 1), (5, 16), (1003, 100), (8192, 2048), (20001, 2048), (70000, 8192)])
def test_random_rows_of_every_length(backend, width, k):
    lengths = [-3, 0, 1, k - 1, k, k + 1, width // 2, width, width + 9]
    check(backend, torch.randn(len(lengths), width), k, lengths)


@both_backends
@pytest.mark.parametrize("width", [8192, 2**20])
def test_near_ties_with_the_best_last(backend, width):
    # Within 0.01% lie only about 1,600 float32 values, so the spread is as small as 8,192 distinct ones allow.
    distinct = (torch.arange(8192, dtype=I32) + 0x3FFF0000).view(torch.float32)
    for tail in (distinct, torch.linspace(1, 1.0001, 8192)):
        check(backend, torch.cat([tail[:1].expand(width - 8192), tail])[None], 2048)


@pytest.mark.parametrize("backend", ["reference", slow("tuned")], indirect=True)
def test_ties_go_to_the_lowest_position_on_every_run(backend):
    scores = torch.zeros(1, 8420)
    scores[0, ::3] = -0.0
    scores[0, torch.randperm(8420)[:100]] = torch.rand(100) + 1
    check(backend, scores, 2048)
    assert len({tuple(exact_topk.pick(backend)(scores, ints([8420]), 2048)[0].tolist()) for _ in range(25)}) == 1


@both_backends
@pytest.mark.parametrize("width", [300, 20000])
def test_nan_infinity_and_subnormals(backend, width):
    scores = torch.randn(6, width)
    scores[0, 5] = scores[1, 40:] = scores[2] = torch.nan
    scores[3] = torch.tensor([torch.nan, -torch.inf, -torch.nan, 1.0] + [torch.nan] * 6).repeat(width // 10)
    scores[4] = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38, 0.0]).repeat(width // 5)
    scores[5] = torch.randint(-50, 50, (width,)) * 1e-44
    check(backend, scores, width // 4)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(1, 8192), (3, 32768), (2, 131072), (1, 2**20), (60, 32768), (300, 40000)])
def test_scores_that_mislead_the_first_guess(rows, width):
    """Against the reference, which the cases above hold to the oracle, since these are too many for Python."""
    normal, column = torch.randn(rows, width), torch.arange(width)
    for scores in (
        *(normal * size + shift for size, shift in ((1, 0), (1e-30, 0), (1e30, 0), (1e-4, -5), (0, 0), (0, 7))),
        *(normal.mul(8).exp(), -normal.mul(8).exp(), normal.round(), normal.mul(200).round(), normal.relu() * 1e-42),
        *(normal.sort().values, -normal.sort().values, normal + 1e3 * (column % (width // 32) < 100)),
        *(normal.masked_fill(normal < cut, bad) for cut in (1, 3) for bad in (torch.nan, -torch.inf, torch.inf)),
        torch.randint(-(2**31), 2**31, (rows, width), dtype=I32).view(torch.float32),
    ):
        for lengths in (torch.full((rows,), width, dtype=I32), torch.randint(1500, width, (rows,), dtype=I32)):
            assert torch.equal(ops.topk(scores, lengths, 2048), exact_topk.reference(scores, lengths, 2048))


@pytest.mark.parametrize("rows", [on_gpu(2049)])
def test_offsets_beyond_32_bits(rows):
    scores = torch.zeros(rows, 2**20)
    scores[-1] = torch.randn(2**20)
    lengths = torch.full((rows,), 2**20, dtype=I32)
    assert ops.topk(scores, lengths, 2048)[-2:].tolist() == oracle(scores[-2:], lengths[-2:], 2048)


def test_the_public_function_takes_views_and_empty_input():
    scores, lengths = torch.randn(40, 6).T, ints([[40, 0], [9, 0], [3, 0], [0, 0], [40, 0], [7, 0]])[:, 0]
    assert ops.topk(scores, lengths, 5).tolist() == oracle(scores, lengths, 5)
    assert ops.topk(torch.zeros(2, 0), ints([0, 0]), 2).tolist() == [[-1, -1]] * 2
    assert ops.topk(torch.zeros(0, 8), ints([]), 2).shape == (0, 2)


def test_the_public_function_names_a_mistake():
    scores, lengths = torch.zeros(2, 8), ints([8, 8])
    for arguments, cause in [
        ((scores.half(), lengths, 2), "scores must be 2-D torch.float32"),
        ((scores[0], lengths, 2), "scores must be 2-D"),
        ((scores, lengths.long(), 2), "lengths must be 1-D torch.int32"),
        ((scores, [8, 8], 2), "lengths must be a tensor"),
        ((scores, lengths[:1], 2), "2 rows, but lengths has 1"),
        ((scores, lengths, 0), "k must be a positive integer"),
    ]:
        with pytest.raises(DsaError, match=cause):
            ops.topk(*arguments)
