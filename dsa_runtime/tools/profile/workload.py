"""The stated workload, step by step."""

import random
import time
from typing import Any

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.settings import ProfileSettings
from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.errors import DsaError
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.runner.capacity import Capacity
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.tools.driver import Driver

CONTEXT_IN_TOP_KS = 16  # the default context: 32K for the published models


class Workload:
    """A batch of random prompts. A decode step is one round for all of them, and a prefill step computes them all."""

    def __init__(self, profile: ProfileSettings, config: RunnerConfig, capacity: Capacity) -> None:
        """It refuses what cannot run, before the weights load."""
        self.config = config
        self.phase = profile.phase
        self.batch = profile.batch
        self._batch_of_a_group = cdiv(profile.batch, config.settings.parallel.running_groups)
        self.decodes = profile.phase == "decode"
        self.steps = profile.steps or (20 if self.decodes else 3)
        self.warm_up_steps = 3 if self.decodes else 1
        room = min(capacity.max_context, capacity.pages // self._batch_of_a_group * PAGE)
        self.context = profile.context or max(min(CONTEXT_IN_TOP_KS * config.shapes.indexer.top_k, room), 1)
        self.new_tokens = self._tokens_of_all_rounds() if self.decodes else 1
        self.width: int | None = None
        self.collectors: list[OutputCollector] = []
        self._refuse_unfit(capacity)

    def __str__(self) -> str:
        requests = "1 request" if self.batch == 1 else f"{self.batch} requests"
        if self.config.settings.parallel.running_groups > 1:
            requests += f" ({self._batch_of_a_group} in the profiled group)"
        text = f"{self.phase}, {requests} of up to {self.context:,} random tokens, {self.steps} steps"
        return f"{text}, {self.width} rows a request" if self.width else text

    def begin(self, driver: Driver) -> None:
        """Start the requests and warm up. A calibrated drafter is then held to its usual width."""
        self.driver = driver
        chance = random.Random(0)
        vocabulary = range(self.config.shapes.vocab)
        self._prompts = [chance.choices(vocabulary, k=self.context - self.new_tokens) for _ in range(self.batch)]
        if self.decodes:
            self._prefill()
        self.run(self.warm_up_steps)
        if self.decodes and self.config.speculative.calibrates:
            self.width = driver.width = driver.core.window_policy.choose_width(self._batch_of_a_group, self.context)
            self.run(1)

    def run(self, steps: int) -> float:
        """Returns the seconds of a step, on the host's clock."""
        run_step = self.driver.step if self.decodes else self._prefill
        self.driver.core.runner.synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            run_step()
        self.driver.core.runner.synchronize()
        seconds = time.perf_counter() - started
        for collector in self.collectors:
            if collector.error is not None:
                raise collector.error
        return seconds / steps

    def report(self, step_seconds: float) -> dict[str, Any]:
        stats = self.driver.core.stats()
        workload = {key: getattr(self, key) for key in ("phase", "batch", "context", "steps")} | {"text": str(self)}
        return {
            "path": stats["path"],
            "workload": workload,
            "step_us": step_seconds * 1e6,
            "memory": stats["memory_phases"],
        }

    def _tokens_of_all_rounds(self) -> int:
        """Every round must use the same graph, so the requests end at the context instead of starting there."""
        speculative = self.config.speculative
        rounds = self.warm_up_steps + 2 * self.steps + 2
        if speculative.calibrates:
            rounds += 1
        return rounds * (speculative.depth + 1) + 2 * speculative.reach

    def _refuse_unfit(self, capacity: Capacity) -> None:
        if self._batch_of_a_group > self.config.settings.scheduler.max_requests:
            raise DsaError(f"profile.batch={self.batch} exceeds scheduler.max_requests. Raise that too.")
        if self.context > capacity.max_context or self._batch_of_a_group * cdiv(self.context, PAGE) > capacity.pages:
            raise DsaError(
                f"profile.batch={self.batch} with profile.context={self.context} does not fit: the cache holds "
                f"{capacity.tokens:,} tokens, at most {capacity.max_context:,} in a request. Lower them."
            )
        if self.context <= self.new_tokens:
            raise DsaError(
                f"profile.context={self.context} leaves no room for a prompt beside {self.new_tokens} new tokens. "
                "Raise it, or lower profile.steps."
            )

    def _prefill(self) -> None:
        given = self.driver.core.inputs.default_params
        filters = {key: getattr(given, key) for key in ("temperature", "top_p", "top_k", "min_p", "top_logprobs")}
        params = SamplingParams(max_tokens=self.new_tokens, ignore_eos=True, seed=0, **filters)
        self.collectors = self.driver.add_cold(self._prompts, params)
        self.driver.prefill(self.collectors)
