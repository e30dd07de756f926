"""Paired comparisons of many figures at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Figures = NDArray[np.float64]
RESAMPLES = 4096  # up to 12 pairs, that is every permutation


class Change(NamedTuple):
    """Of b against a, as a share of a."""

    estimate: float
    low: float
    high: float
    p: float


def _size(differences: Figures, axis: int = -1) -> Figures:
    """It orders like |t|, and stays finite where all pairs differ alike."""
    spread = np.sqrt(np.mean(differences**2, axis))
    return np.abs(np.mean(differences, axis)) / np.maximum(spread, 1e-12)


def compare(a: Figures, b: Figures, level: float) -> list[Change]:
    """Positive figures [count, pairs].

    A p-value holds for all figures together: it is the chance that equal arms give so large a change in any of them.
    An interval holds for its own figure, and is widened as a t interval would be, since pairs are few.
    """
    differences, pairs = np.log(b / a), a.shape[1]
    test = stats.permutation_test(
        (differences,), _size, permutation_type="samples", vectorized=True, n_resamples=RESAMPLES, axis=-1, rng=0
    )
    as_large = (test.null_distribution.max(1)[:, None] >= test.statistic - 1e-9).sum(0)
    sampled = 2**pairs > RESAMPLES  # then the observed permutation counts too
    chances = (as_large + sampled) / (len(test.null_distribution) + sampled)
    tail = max(stats.norm.cdf(stats.t.ppf(level / 2, pairs - 1) * np.sqrt(pairs / (pairs - 1))), 1e-9)
    low, high = stats.bootstrap(
        (differences,),
        np.mean,
        axis=-1,
        n_resamples=RESAMPLES,
        confidence_level=1 - 2 * tail,
        method="percentile",
        rng=0,
    ).confidence_interval
    columns = *np.expm1([differences.mean(1), low, high]), chances
    return [Change(*row) for row in np.transpose(columns).tolist()]


def at_equal_acceptance(throughput: Figures, tokens_per_round: Figures) -> Figures:
    """Both [arm, pairs]. Takes out what acceptance explains within the arms, by least squares."""
    y, x = np.log(throughput), np.log(tokens_per_round)
    within_y, within_x = y - y.mean(1, keepdims=True), x - x.mean(1, keepdims=True)
    spread = (within_x**2).sum()
    slope = (
        (within_x * within_y).sum() / spread if spread > 1e-12 else 1.0
    )  # without evidence, rounds take equally long
    return np.exp(y - slope * (x - x.mean()))
