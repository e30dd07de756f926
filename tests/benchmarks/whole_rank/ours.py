"""Our engine's rank, stepped on one thread as the server's engine thread steps it."""

import time
from collections import deque
from contextlib import ExitStack

from dsa_runtime import SamplingParams
from tests.benchmarks.test_rank import RANK
from tests.benchmarks.whole_rank.load import CACHE_TOKENS, MAX_REQUESTS, SAMPLED
from tests.stepping import driven


class Rank:
    def __init__(self, spec, folder, overrides=()):
        """`overrides` take the place of the benchmark's own for the same settings."""
        self._closing = ExitStack()
        limits = f"cache.tokens={CACHE_TOKENS}", f"scheduler.max_requests={MAX_REQUESTS}"
        self._driver = self._closing.enter_context(driven([*RANK, *limits, f"spec={spec}", *overrides]))

    def generate(self, prompts, tokens, sampling):
        collectors = [self._add(prompt, tokens, sampling, seed) for seed, prompt in enumerate(prompts)]
        while not all(collector.finish_reason for collector in collectors):
            self._driver.step()

    def full_rounds(self, prompts, tokens, sampling):
        collectors = [self._add(prompt, tokens, sampling, seed) for seed, prompt in enumerate(prompts)]
        while not (ended := [collector for collector in collectors if collector.finish_reason]):
            self._driver.step()
        self._driver.abort(collectors)
        return ended[0].output().rounds

    def stream(self, arrivals):
        coming = deque(sorted(enumerate(arrivals), key=lambda numbered: numbered[1].seconds))
        received = [[] for _ in arrivals]
        running = {}  # by number: a collector, and the tokens that it had after the last step
        started = time.perf_counter()
        while coming or running:
            while coming and coming[0][1].seconds <= time.perf_counter() - started:
                number, arrival = coming.popleft()
                running[number] = self._add(arrival.prompt, arrival.tokens, SAMPLED, number), 0
            self._driver.step()
            now = time.perf_counter() - started
            for number, (collector, seen) in list(running.items()):
                if collector.generated_tokens > seen:
                    received[number].append(now)
                    running[number] = collector, collector.generated_tokens
                if collector.finish_reason:
                    assert len(collector.output().token_ids) == arrivals[number].tokens
                    del running[number]
        return received

    def run(self, prompt, params):
        self._driver.generate([prompt], params)

    def late_compilations(self):
        return self._driver.core.stats()["late_compilations"]

    def close(self):
        self._closing.close()

    def _add(self, prompt, tokens, sampling, seed):
        return self._driver.add(prompt, SamplingParams(max_tokens=tokens, ignore_eos=True, seed=seed, **sampling))
