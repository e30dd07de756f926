"""What the plugin's hooks cost a short prompt, which they leave to SGLang's own kernels. It needs an H200.

Such a prompt waits for the host, whose speed may differ by half between two processes. So one SGLang answers every
request here, with the hooks and without them in turn.
"""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
from scipy import stats

from tests.benchmarks.whole_rank.load import LONG, prompt, seconds_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.whole_gpu,
    pytest.mark.timeout(0),
    pytest.mark.skipif(find_spec("sglang") is None, reason="SGLang is not installed"),
]

TITLE = "Milliseconds to a first token in one SGLang, without and with the plugin's hooks"
PAIRS = 60


@pytest.fixture(scope="module", params=["none", "mtp"])
def spec(request):
    return request.param


@pytest.fixture(scope="module")
def first_token_seconds(spec, request, tmp_path_factory):
    """first_token_seconds(tokens, hooked) times one request."""
    if request.config.getoption("rank"):
        pytest.skip("--rank is for our engine alone")
    from tests.benchmarks.whole_rank.peer_with_plugin import Rank, run_switchable_scheduler

    folder = tmp_path_factory.mktemp("rank")
    switch = folder / "plain"
    rank = Rank(spec, folder, scheduler=partial(run_switchable_scheduler, switch))

    def measure(tokens, hooked):
        if hooked:
            switch.unlink(missing_ok=True)
        else:
            switch.touch()
        return seconds_of(rank.generate, [tokens], 1, {})[0]

    yield measure
    rank.close()


def interval_of_median(values):
    """The bootstrap's 95% confidence interval."""
    return stats.bootstrap((values,), np.median, n_resamples=10_000, method="percentile", rng=0).confidence_interval


def test_the_switch_works(first_token_seconds, spec):
    """The plugin makes a long prompt much faster. With a dead switch, the short ones would seem to lose nothing."""
    hooked, plain = (min(first_token_seconds(prompt(8192), hooked) for _ in range(3)) for hooked in (True, False))
    print(f"8K tokens, spec={spec}: {plain * 1e3:.1f} ms without the hooks, and {hooked * 1e3:.1f} with them")
    assert plain > 1.2 * hooked


@pytest.mark.parametrize(("cached", "length"), [(0, 16), (0, 100), (0, 500), (LONG, 300)])
def test_a_short_prompt(first_token_seconds, spec, report, cached, length):
    prefix = prompt(cached)
    for hooked in True, False, True:  # the first fills the cache, and any may compile
        first_token_seconds(prefix + prompt(length), hooked)

    seconds = {False: [], True: []}
    for pair in range(PAIRS):
        for hooked in (False, True) if pair % 2 else (True, False):
            seconds[hooked].append(first_token_seconds(prefix + prompt(length), hooked))

    ratios = np.divide(seconds[True], seconds[False])
    cell = f"{length} after 32K cached" if cached else f"{length} tokens"
    row = {
        "Cell": f"{cell}, spec={spec}",
        "Without": f"{np.median(seconds[False]) * 1e3:.1f}",
        "With": f"{np.median(seconds[True]) * 1e3:.1f}",
        "A pair's ratio, median": f"{np.median(ratios):.3f}",
        "Its 95% interval": "{:.3f} to {:.3f}".format(*interval_of_median(ratios)),
    }
    report(TITLE, row)
