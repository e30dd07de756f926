"""The host picks a round's rows for the most tokens a second, from what earlier rounds promised and cost."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from math import exp, log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TRIAL_EVERY = 64  # rounds; one of them tries a neighbouring width, whose cost would otherwise never be corrected
FIRST_TRIES = 2  # of each width, where start-up measured too little; the first launch of a graph also uploads it
MOST_SURPRISE = 0.3  # in the log of a time, so that one stalled round does little harm


class Cell(NamedTuple):
    """One of the round's graphs."""

    requests: int
    context: int
    width: int  # its rows for each request, on average

    @property
    def terms(self) -> tuple[float, ...]:
        rows = self.requests * self.width
        return 1, self.requests, rows, rows**0.5, rows * self.context  # the root, as rows come to share experts


class RowBudget:
    """Estimates each graph's cost and each width's tokens, and picks the width with the best ratio."""

    def __init__(self, requests: Sequence[int], contexts: Sequence[int], widths: Sequence[int]) -> None:
        self.requests = requests
        self.contexts = contexts
        self.widths = widths
        self.measured: dict[Cell, float] = {}
        self._priors = dict.fromkeys(self.cells(), 1.0)
        # What real rounds add to a prior's log: a level for all widths of a bucket, and an offset for each.
        self._levels: dict[tuple[int, int], float] = {}
        self._offsets: defaultdict[Cell, float] = defaultdict(float)
        self._latest: dict[tuple[int, int], int] = {}
        self._gains: dict[int, NDArray[np.float64]] = {}  # by requests: a request's expected tokens at each width
        self._rounds: Counter[tuple[int, int]] = Counter()
        self._tries: Counter[Cell] = Counter()

    def cells(self) -> list[Cell]:
        """The corners come first, so that a measurement that is cut short still spans the rest."""
        return sorted(map(Cell._make, product(self.requests, self.contexts, self.widths)), key=self._inner_axes)

    def start_from(self, measured: Mapping[Cell, float]) -> None:
        """Seconds, for some cells. The others get a fit to those."""
        from scipy.optimize import nnls  # slow to import

        if measured:
            terms = np.array([np.divide(cell.terms, seconds) for cell, seconds in measured.items()])
            scales = terms.max(0)
            weights = nnls(terms / scales, np.ones(len(terms)))[0] / scales
            self.measured = dict(measured)
            if all(cell in measured for cell in self._priors if not self._inner_axes(cell)):
                self._tries = Counter(dict.fromkeys(self._priors, FIRST_TRIES))
            self._priors = {cell: float(weights @ cell.terms) for cell in self._priors} | self.measured

    def seconds(self, cell: Cell) -> float:
        return self._priors[cell] * exp(self._levels.get(cell[:2], 0) + self._offsets[cell])

    def choose(self, count: int, context: int) -> int:
        """The width for a round of `count` requests. Until one has ended, windows are full."""
        if not self._gains:
            return self.widths[-1]
        bucket = self._bucket(count, context)
        if untried := [width for width in self.widths if self._tries[Cell(*bucket, width)] < FIRST_TRIES]:
            return untried[-1]
        gains = self._gains[min(self._gains, key=lambda requests: abs(log(requests / bucket[0])))]
        best = int(np.argmax(gains / [self.seconds(Cell(*bucket, width)) for width in self.widths]))
        self._rounds[bucket] += 1
        trial, rest = divmod(self._rounds[bucket], TRIAL_EVERY)
        neighbours = [index for index in (best - 1, best + 1) if 0 <= index < len(self.widths)] or [best]
        return self.widths[best if rest else neighbours[trial % len(neighbours)]]

    def observe(self, context: int, width: int, survival: NDArray[np.float32], seconds: float) -> None:
        """Learn from a round that has ended. `survival` [requests, drafts] also has the drafts that got no row."""
        count = len(survival)
        bucket = self._bucket(count, context)
        likeliest = np.concatenate([[0], np.sort(survival, axis=None)[::-1].cumsum()])
        gains = 1 + likeliest[np.minimum(bucket[0] * np.subtract(self.widths, 1), survival.size)] / count
        known = self._gains.setdefault(bucket[0], gains)
        known += (gains - known) * min(max(count / 64, 0.05), 0.5)  # few requests are a noisy sample

        cell = Cell(*bucket, width)
        surprise = log(max(seconds, 1e-9) / self.seconds(cell))
        bounded = min(max(surprise, -MOST_SURPRISE), MOST_SURPRISE)
        if bucket not in self._levels:
            self._levels[bucket] = surprise
        elif self._tries[cell] < FIRST_TRIES:
            self._offsets[cell] += min(surprise, 0) if self._tries[cell] else surprise
        elif width == self._latest[bucket]:  # then the load has drifted, which moves all widths alike
            self._levels[bucket] += bounded / 4
        else:
            self._offsets[cell] += bounded / 2
        self._latest[bucket] = width
        self._tries[cell] += 1

    def _inner_axes(self, cell: Cell) -> int:
        axes = self.requests, self.contexts, self.widths
        return sum(size not in (axis[0], axis[-1]) for size, axis in zip(cell, axes, strict=True))

    def _bucket(self, count: int, context: int) -> tuple[int, int]:
        number = min(bisect_left(self.contexts, context), len(self.contexts) - 1)
        return self.requests[bisect_left(self.requests, count)], self.contexts[number]
