"""Times the round's graphs at start-up."""

import time

from dsa_runtime.engine.orders import Orders
from dsa_runtime.engine.ranks import OneRank
from dsa_runtime.speculation.dspark.budget import Cell, RowBudget

REPLAYS = 2  # the faster counts, since the first launch of a graph also uploads it


def calibrate(ranks: OneRank, seconds: float) -> RowBudget:
    """No round is begun after `seconds`."""
    region, measured = ranks.runner.round, dict[Cell, float]()
    budget, deadline = RowBudget(region.rows, region.contexts, region.widths), time.monotonic() + seconds
    for cell in budget.cells():
        times: list[float] = []
        while len(times) < REPLAYS and time.monotonic() < deadline:
            results = ranks.carry_out(Orders.rehearsed(*cell))
            ranks.wait(results)
            assert results.forecast is not None
            times.append(results.forecast.stopwatch.seconds)
        if len(times) < REPLAYS:
            break
        measured[cell] = min(times)
    region.launches = 0
    budget.start_from(measured)
    return budget
