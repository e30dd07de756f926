"""An SGLang with a process of its own, so that several can start at once and then share the card."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from tests.benchmarks.whole_rank.load import LONG, seconds_to_first_token

SMALL_CACHE = {
    "max_total_tokens": 2 * LONG,
    "mem_fraction_static": 0.97,  # SGLang counts what the others allocate meanwhile as its own
}
_rank = None  # set in the server's process alone


class Server:
    """It starts in the background. The first request waits for that, and fails if start-up did. Stderr says why."""

    def __init__(self, has_plugin, spec, folder):
        self._process = ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn"))
        self._start_up = self._process.submit(_start, has_plugin, spec, folder)

    def first_token_seconds(self, tokens):
        """The clock is in the server's process, so the way there and back is left out."""
        self._start_up.result()
        return self._process.submit(_first_token_seconds, tokens).result()

    def move_to(self, cores):
        """Move the scheduler's main thread, which launches the kernels."""
        os.sched_setaffinity(self._start_up.result(), cores)

    def close(self):
        with self._process:
            if self._start_up.exception() is None:
                self._process.submit(_close).result()


def _start(has_plugin, spec, folder):
    """Returns the scheduler's process id."""
    from tests.benchmarks.whole_rank import peer, peer_with_plugin

    global _rank
    peer.end_with_parent()
    rank_class = peer_with_plugin.Rank if has_plugin else peer.Rank
    _rank = rank_class(spec, folder, scheduler=partial(peer.run_scheduler, shares_the_card=True), **SMALL_CACHE)
    return _rank.engine.get_all_child_pids()[0]


def _first_token_seconds(tokens):
    return seconds_to_first_token(_rank, tokens)


def _close():
    _rank.close()
