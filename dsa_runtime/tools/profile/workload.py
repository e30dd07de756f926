"""The stated workload, step by step."""

import random
import time
from typing import Any

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.engine.setup import Setup
from dsa_runtime.errors import DsaError
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.tools.stepper import Stepper

CONTEXT_IN_TOP_KS = 16  # the default context: 32K for the published models


class Workload:
    """A decode step is one round for the whole batch. A prefill step computes all of the batch's prompts."""

    def __init__(self, setup: Setup) -> None:
        """Refuses what cannot run, before the weights load."""
        own, capacity, window = setup.settings.profile, setup.capacity, setup.window
        self.setup, self.phase, self.batch = setup, own.phase, own.batch
        room = min(capacity.max_context, capacity.pages // own.batch * PAGE)
        self.context = own.context or max(min(CONTEXT_IN_TOP_KS * setup.source.shapes.index_topk, room), 1)
        self.steps = own.steps or (20 if own.phase == "decode" else 3)
        self.width: int | None = None
        self.warm_up = 3 if own.phase == "decode" else 1
        # Every round must use the same graph, so the requests end at the context instead of starting there.
        rounds = self.warm_up + 2 * self.steps + 2 + window.calibrates
        self.new_tokens = rounds * (window.depth + 1) + 2 * window.reach if own.phase == "decode" else 1
        if own.batch > setup.settings.scheduler.max_requests:
            raise DsaError(f"profile.batch={own.batch} exceeds scheduler.max_requests. Raise that too.")
        if self.context > capacity.max_context or own.batch * cdiv(self.context, PAGE) > capacity.pages:
            raise DsaError(
                f"profile.batch={own.batch} with profile.context={self.context} does not fit: the cache holds "
                f"{capacity.tokens:,} tokens, at most {capacity.max_context:,} in a request. Lower them."
            )
        if self.context <= self.new_tokens:
            raise DsaError(
                f"profile.context={self.context} leaves no room for a prompt beside {self.new_tokens} new tokens. "
                "Raise it, or lower profile.steps."
            )

    def __str__(self) -> str:
        batch = f"{self.batch} request{'s' * (self.batch > 1)}"
        rows = f", {self.width} rows a request" if self.width else ""
        return f"{self.phase}, {batch} of up to {self.context:,} random tokens, {self.steps} steps{rows}"

    def begin(self, engine: Stepper) -> None:
        chance, vocab = random.Random(0), range(self.setup.source.shapes.vocab)
        self.engine = engine
        self._prompts = [chance.choices(vocab, k=self.context - self.new_tokens) for _ in range(self.batch)]
        if self.phase == "decode":
            self._prefill()
        self.run(self.warm_up)
        if self.phase == "decode" and (width := engine.usual_width(self.batch, self.context)):
            self.width = width
            engine.pin_width(width)
            self.run(1)

    def run(self, steps: int) -> float:
        """Returns the seconds of a step, on the host's clock."""
        self.engine.runner.synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            self.engine.step() if self.phase == "decode" else self._prefill()
        self.engine.runner.synchronize()
        seconds = time.perf_counter() - started
        for error in filter(None, (request.error for request in self._requests)):
            raise error
        return seconds / steps

    def report(self, step_seconds: float) -> dict[str, Any]:
        stats = self.engine.stats()
        workload = {key: getattr(self, key) for key in ("phase", "batch", "context", "steps")} | {"text": str(self)}
        return {
            "path": stats["path"],
            "workload": workload,
            "step_us": step_seconds * 1e6,
            "memory": stats["memory_phases"],
        }

    def _prefill(self) -> None:
        given = self.setup.sampling
        filters = {key: getattr(given, key) for key in ("temperature", "top_p", "top_k", "min_p", "top_logprobs")}
        params = SamplingParams(max_tokens=self.new_tokens, ignore_eos=True, seed=0, **filters)
        self._requests = self.engine.start(self._prompts, params)
        self.engine.prefill(self._requests)
