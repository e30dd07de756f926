from itertools import product

import pytest
import torch

from dsa_runtime.kernels.arguments import RowFields
from dsa_runtime.ops.allot import allot
from tests.tensors import I32, both_backends, on_gpu, tuned_backend

pytestmark = pytest.mark.usefixtures("on_device")


def windows_of(backend, survival, rows, reserved=0, idle=()):
    """Also checks that each request's first rows are packed in order."""
    count, full = len(survival), survival.shape[1] + 1
    fields = torch.arange(5 * count * full, dtype=I32).view(5, count, full)
    fields[3, list(idle)] = -1
    starts, packed = allot.pick(backend)(
        survival, rows, reserved, RowFields(*(field.flatten().clone() for field in fields))
    )
    windows = starts.diff().tolist()
    assert starts[0] == 0 and torch.equal(packed, torch.cat([fields[:, n, :w] for n, w in enumerate(windows)], dim=1))
    return windows


@both_backends
@pytest.mark.parametrize("rows", range(3, 13))
def test_against_brute_force(backend, rows):
    """Chances that are powers of two add up exactly, and tie often."""
    torch.manual_seed(rows)
    survival = (0.5 ** torch.randint(3, (3, 3))).cumprod(1)
    chances = survival.tolist()

    def merit(windows):
        drafts = [(position, request) for request, window in enumerate(windows) for position in range(window - 1)]
        return -sum(chances[request][position] for position, request in drafts), sorted(drafts)

    best = min((windows for windows in product(range(1, 5), repeat=3) if sum(windows) == rows), key=merit)
    assert windows_of(backend, survival, rows) == list(best)


@both_backends
def test_equal_chances_give_equal_windows_and_nan_counts_as_zero(backend):
    assert windows_of(backend, torch.ones(4, 7), 14) == [4, 4, 3, 3]
    assert windows_of(backend, torch.tensor([[torch.nan, torch.nan], [1e-30, 0.0]]), 4) == [2, 2]
    assert windows_of(backend, torch.tensor([[torch.nan, torch.nan], [0.5, 1e-30]]), 4) == [1, 3]


@both_backends
def test_padding_keeps_only_what_is_reserved(backend):
    survival = torch.tensor([[0.9] * 4, [0.0] * 4, [0.5] * 4])
    assert windows_of(backend, survival, 9, 0, [1]) == [5, 1, 3]
    assert windows_of(backend, survival, 9, 2, [1]) == [5, 3, 1]


@pytest.mark.parametrize(("count", "drafts"), [(33, 8), on_gpu(64, 7), on_gpu(1000, 15)])
def test_many_requests(count, drafts):
    survival = torch.rand(count, drafts).cumprod(1)
    expected = 1 + (survival >= survival.flatten().topk(2 * count).values[-1]).sum(1)
    assert windows_of(tuned_backend(), survival, 3 * count) == expected.tolist()
