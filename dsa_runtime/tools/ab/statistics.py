"""Paired comparisons of many figures at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Figures = NDArray[np.float64]
RESAMPLES = 4096  # up to 12 pairs, that is every permutation


class Change(NamedTuple):
    """A figure's relative change from a to b, with its confidence interval and p-value."""

    estimate: float
    low: float
    high: float
    p: float


def _test_statistic(differences: Figures, axis: int = -1) -> Figures:
    """The mean over the root mean square. It ranks as Student's |t| does, but is finite if all pairs differ alike."""
    spread = np.sqrt(np.mean(differences**2, axis))
    return np.abs(np.mean(differences, axis)) / np.maximum(spread, 1e-12)


def compare(a: Figures, b: Figures, level: float) -> list[Change]:
    """The change in each figure. `a` and `b` are positive, and have the shape [figures, pairs].

    A p-value holds for all figures together: it is the chance that equal arms give so large a change in any of them.
    An interval holds for its own figure, and is widened as a t interval would be, since pairs are few.
    """
    differences = np.log(b / a)
    low, high = _intervals(differences, level)
    estimates, low, high = np.expm1([differences.mean(1), low, high])
    rows = np.transpose([estimates, low, high, _p_values(differences)]).tolist()
    return [Change(*row) for row in rows]


def _p_values(differences: Figures) -> Figures:
    """Swap the arms within pairs, and compare each figure with the largest of all figures under every such swap."""
    test = stats.permutation_test(
        (differences,),
        _test_statistic,
        permutation_type="samples",
        vectorized=True,
        n_resamples=RESAMPLES,
        axis=-1,
        rng=0,
    )
    largest = test.null_distribution.max(1)
    as_large = (largest[:, None] >= test.statistic - 1e-9).sum(0)
    if 2 ** differences.shape[1] > RESAMPLES:  # the permutations are only a sample, so the observed one counts too
        return (as_large + 1) / (len(largest) + 1)
    return as_large / len(largest)


def _intervals(differences: Figures, level: float) -> tuple[Figures, Figures]:
    """Bootstrap intervals of the means, with tails made smaller to allow for the few pairs."""
    pairs = differences.shape[1]
    t_quantile = stats.t.ppf(level / 2, pairs - 1)
    tail = max(stats.norm.cdf(t_quantile * np.sqrt(pairs / (pairs - 1))), 1e-9)
    return stats.bootstrap(
        (differences,),
        np.mean,
        axis=-1,
        n_resamples=RESAMPLES,
        confidence_level=1 - 2 * tail,
        method="percentile",
        rng=0,
    ).confidence_interval


def at_equal_acceptance(throughput: Figures, tokens_per_round: Figures) -> Figures:
    """The throughputs, had every trial gained the average number of tokens a round. All shapes are [arm, pairs].

    The effect of acceptance on throughput is fitted by least squares on the logarithms, within each arm.
    """
    x = np.log(tokens_per_round)
    y = np.log(throughput)
    x_within_arm = x - x.mean(1, keepdims=True)
    y_within_arm = y - y.mean(1, keepdims=True)
    spread = (x_within_arm**2).sum()
    slope = 1.0  # without evidence, all rounds take equally long
    if spread > 1e-12:
        slope = (x_within_arm * y_within_arm).sum() / spread
    return np.exp(y - slope * (x - x.mean()))
