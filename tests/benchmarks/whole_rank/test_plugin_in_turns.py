"""Short prompts in SGLang, with and without our plugin, on four running servers that take turns.

A short prompt waits for the host, whose speed drifts by more than the plugin changes. In a lap, every server gets the
same prompt on the same core within a second, so the drift falls on both kinds alike. Two servers of each kind show how
far equal processes still differ.
"""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from tests.benchmarks.report import LEAST_SPEED_UP, milliseconds
from tests.benchmarks.whole_rank.load import LONG, prompt
from tests.benchmarks.whole_rank.peer_process import Server

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu, pytest.mark.timeout(0)]

TITLE = "Milliseconds to a first token, on four servers that take turns"
HAS_PLUGIN = False, False, True, True  # by server
WARM_UP_REQUESTS = 3  # the first may fill the cache, and any may compile
PAUSE_SECONDS = 0.03  # SGLang may run one more round after a request's last token


class Timings(NamedTuple):
    """Seconds by lap, and then by server."""

    plain: np.ndarray
    plugin: np.ndarray

    def row(self, cell):
        speed_ups = self.plain.mean(axis=1) / self.plugin.mean(axis=1)
        missed = ", missed" if np.median(speed_ups) < LEAST_SPEED_UP else ""
        return {
            "Cell": cell,
            "Laps": len(speed_ups),
            "Plain servers": each_servers_median(self.plain),
            "With the plugin": each_servers_median(self.plugin),
            "A lap's speed-up, median": f"{np.median(speed_ups):.3f}{missed}",
            "Its 95% interval": "{:.3f} to {:.3f}".format(*interval_of_median(speed_ups)),
        }


def each_servers_median(seconds):
    return ", ".join(map(milliseconds, np.median(seconds, axis=0)))


def interval_of_median(values):
    """The bootstrap's 95% confidence interval."""
    return stats.bootstrap((values,), np.median, n_resamples=10_000, method="percentile", rng=0).confidence_interval


def warm_up(servers, prefix, length):
    with ThreadPoolExecutor(len(servers)) as threads:
        for _ in range(WARM_UP_REQUESTS):
            tokens = prefix + prompt(length)
            for request in [threads.submit(server.first_token_seconds, tokens) for server in servers]:
                request.result()


def take_turns(servers, prefix, length, laps):
    """One request runs at a time. Each lap has its own core, and its own order of the servers."""
    warm_up(servers, prefix, length)
    chance = random.Random(0)
    cores = os.sched_getaffinity(0)
    seconds = np.empty((laps, len(servers)))
    for lap in range(laps):
        tokens = prefix + prompt(length)
        core = chance.choice(sorted(cores))
        for index in chance.sample(range(len(servers)), len(servers)):
            for server in servers:  # an idle scheduler polls, so it must leave the core
                server.move_to({core} if server is servers[index] else cores - {core})
            time.sleep(PAUSE_SECONDS)
            seconds[lap, index] = servers[index].first_token_seconds(tokens)
    for server in servers:
        server.move_to(cores)
    has_plugin = np.array(HAS_PLUGIN)
    return Timings(plain=seconds[:, ~has_plugin], plugin=seconds[:, has_plugin])


@pytest.fixture(scope="module", params=["none", "mtp"])
def spec(request):
    return request.param


@pytest.fixture(scope="module")
def servers(needs_sglang, spec, tmp_path_factory):
    with ExitStack() as running:
        yield [
            running.enter_context(closing(Server(has_plugin, spec, tmp_path_factory.mktemp("server"))))
            for has_plugin in HAS_PLUGIN
        ]


@pytest.fixture(scope="module", autouse=True)
def control(servers):
    """The plugin makes a prompt of 2K much faster. If all servers were alike, short ones would seem to lose nothing."""
    timings = take_turns(servers, prefix=[], length=2048, laps=5)
    fastest_plain = np.median(timings.plain, axis=0).min()
    slowest_plugin = np.median(timings.plugin, axis=0).max()
    assert fastest_plain > 1.2 * slowest_plugin, "the plugin is not on in its two servers alone"
    return timings


def test_the_control(control, spec, report):
    report(TITLE, control.row(f"2,048 tokens as the control, spec={spec}"))


@pytest.mark.parametrize(("cached", "length"), [(0, 16), (0, 100), (0, 500), (LONG, 300)])
def test_a_short_prompt(servers, spec, report, pytestconfig, cached, length):
    timings = take_turns(servers, prompt(cached), length, pytestconfig.getoption("laps"))
    cell = f"{length} after 32K cached" if cached else f"{length} tokens"
    report(TITLE, timings.row(f"{cell}, spec={spec}"))
