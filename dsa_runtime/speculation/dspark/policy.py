"""DSpark on the host: it sizes each round from the drafter's confidences, and counts what came of that."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.scheduler.output import SchedulerOutput, StepOutput
from dsa_runtime.speculation.dspark.budget import Cell, RowBudget
from dsa_runtime.speculation.policy import RoundTimer, WindowPolicy

REPLAYS = 2  # of a timed round; the faster counts, since the first launch of a graph also uploads it
LATE_ROUNDS = 3  # in a row show that the host is slower than the device. Any round after a pause is late
FULL_ROUNDS = 128  # that then run with full windows, before the budget is asked again


class ConfidencePolicy(WindowPolicy):
    """Chooses among the widths by a `RowBudget`, unless the settings have fixed one.

    While the device waits for the host, fewer rows save no time, and the budget's arithmetic lengthens every step. So
    windows are then full, and the budget is left alone.
    """

    def __init__(self, speculative: SpeculativeConfig, request_buckets: Sequence[int], sizes: Sequence[int]) -> None:
        super().__init__(speculative, request_buckets, sizes)
        self.budget = RowBudget(request_buckets, sizes, speculative.widths) if speculative.calibrates else None
        self._rounds_by_rows = Counter[int]()  # single requests' rounds
        self._predicted = np.zeros(speculative.depth)  # by position, the sum of the chances of drafts that got a row
        self._late_rounds = 0  # in a row
        self._has_counted_round = False  # every data-parallel group reports the same round
        self._full_rounds_left = 0

    def calibrate(self, time_round: RoundTimer | None) -> dict[str, str]:
        if self.budget is None:
            return {}
        cells = self.budget.cells()
        measured = {} if time_round is None else _measure(cells, time_round, self.speculative.calibration_s or 0)
        self.budget.start_from(measured)
        return {"budget": f"{len(measured)} of {len(cells)} rounds timed"}

    def choose_width(self, requests: int, max_seq_len: int) -> int:
        self._has_counted_round = False
        if self.budget is None:
            return min(self.speculative.widths, default=0)
        if self._full_rounds_left:
            self._full_rounds_left -= 1
            return self.speculative.rows
        return self.budget.choose(requests, max_seq_len)

    def observe(self, step: SchedulerOutput, output: StepOutput, unfinished: Sequence[bool]) -> None:
        if output.forecast is None:
            return
        survival = np.array(output.forecast.survival, np.float32)
        window_rows = np.array(output.forecast.window_rows)[list(unfinished)]
        got_a_row = np.arange(1, self.speculative.rows) < window_rows[:, None]
        self._rounds_by_rows.update(window_rows.tolist())
        self._predicted += (survival[list(unfinished)] * got_a_row).sum(0)

        if not self._has_counted_round:
            self._late_rounds = self._late_rounds + 1 if output.forecast.was_late else 0
            self._has_counted_round = True
        if self._late_rounds >= LATE_ROUNDS:
            self._full_rounds_left = FULL_ROUNDS
        if self._full_rounds_left:
            return
        # A data-parallel group's round takes as long as that of the group with the most requests.
        is_fullest = step.joint is None or len(step.decode) == step.joint.most_decoding
        if self.budget is not None and is_fullest and output.forecast.seconds is not None:
            self.budget.observe(step.max_seq_len, step.width, survival, output.forecast.seconds)

    def report(self) -> dict[str, Any]:
        by_rows = {rows: self._rounds_by_rows[rows] for rows in range(1, self.speculative.rows + 1)}
        rounds = sum(by_rows.values())
        full_window = self.speculative.block + 1
        return {
            "rounds_by_rows": list(by_rows.values()),
            "predicted_by_position": [total / rounds if rounds else None for total in self._predicted.tolist()],
            "rows_saved": sum((full_window - rows) * count for rows, count in by_rows.items()),
        }


def _measure(cells: Sequence[Cell], time_round: RoundTimer, seconds: float) -> dict[Cell, float]:
    """The times of as many cells as there is time for. No round is begun after `seconds`."""
    deadline = time.monotonic() + seconds
    measured: dict[Cell, float] = {}
    for cell in cells:
        times = []
        for _ in range(REPLAYS):
            if time.monotonic() >= deadline:
                return measured
            times.append(time_round(*cell))
        measured[cell] = min(times)
    return measured
