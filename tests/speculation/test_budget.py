"""The budget, against made-up machines."""

from collections import Counter

import numpy as np
import pytest

from dsa_runtime.speculation.dspark.budget import Cell, RowBudget

REQUESTS, CONTEXTS, WIDTHS = [1, 8, 64], [2048, 8192, 32768], [2, 3, 4, 6, 8]
SURVIVAL = np.float32(0.7) ** np.arange(1, 8, dtype=np.float32)


def cost(cell, row_seconds=1e-4):
    return 0.01 + cell.requests * cell.width * (row_seconds + 1e-9 * cell.context)


def best_width(requests, context, row_seconds=1e-4):
    return max(WIDTHS, key=lambda w: (1 + SURVIVAL[: w - 1].sum()) / cost(Cell(requests, context, w), row_seconds))


def run(budget, requests, context, rounds, row_seconds=1e-4):
    chosen = []
    for _ in range(rounds):
        chosen.append(width := budget.choose(requests, context))
        budget.observe(
            context, width, np.tile(SURVIVAL, (requests, 1)), cost(Cell(requests, context, width), row_seconds)
        )
    return chosen


def calibrated(cells=None):
    budget = RowBudget(REQUESTS, CONTEXTS, WIDTHS)
    budget.start_from({cell: cost(cell) for cell in budget.cells()[:cells]})
    return budget


def test_a_measurement_that_is_cut_short_predicts_the_rest():
    budget = calibrated(cells=8)
    assert (cell := Cell(8, 8192, 4)) not in budget.measured
    assert budget.seconds(cell) == pytest.approx(cost(cell), rel=1e-3)


@pytest.mark.parametrize(("requests", "width"), [(1, 8), (8, 6), (64, 2)])
def test_the_budget_shrinks_with_load(requests, width):
    assert best_width(requests, 8192) == width
    assert run(calibrated(), requests, 8000, 3) == [8, width, width]


def test_real_rounds_correct_a_wrong_measurement():
    [(usual, count)] = Counter(run(calibrated(), 64, 8192, 3000, row_seconds=0)[-640:]).most_common(1)
    assert usual == best_width(64, 8192, row_seconds=0) == 6 and count == 630


@pytest.mark.parametrize("cells", [0, 3])
@pytest.mark.parametrize("requests", REQUESTS)
def test_it_learns_in_ten_rounds_what_was_not_measured(cells, requests):
    assert run(calibrated(cells), requests, 8192, 20)[10:] == [best_width(requests, 8192)] * 10


def test_one_stalled_round_changes_nothing():
    run(budget := calibrated(), 64, 8192, 5)
    budget.observe(8192, 2, np.tile(SURVIVAL, (64, 1)), 100.0)
    assert run(budget, 64, 8192, 5) == [2] * 5
