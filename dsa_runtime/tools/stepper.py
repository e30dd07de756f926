"""An engine that a tool steps by hand."""

from collections.abc import Sequence

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.engine.engine import Engine
from dsa_runtime.engine.intake import Prompt
from dsa_runtime.engine.setup import Setup
from dsa_runtime.parallel.all_reduce_choice import Choice
from dsa_runtime.runner.model_runner import ModelRunner
from dsa_runtime.scheduler.request import Request


class Stepper(Engine):
    @property
    def setup(self) -> Setup:
        return self._setup

    @property
    def runner(self) -> ModelRunner:
        assert self._runner is not None
        return self._runner

    @property
    def all_reduce(self) -> Choice | None:
        return self._all_reduce

    def start(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[Request]:
        """Queue requests that compute their whole prompts, since they share nothing with any other."""
        self.flush_cache()
        requests = [self._setup.request(prompt, params, str(number)) for number, prompt in enumerate(prompts)]
        self._enqueue(requests)
        return requests

    def pin_width(self, width: int) -> None:
        """Give every round of a calibrated budget these rows for each request."""
        assert self._budget is not None
        self._budget.pinned = width

    def usual_width(self, requests: int, context: int) -> int | None:
        """What a calibrated budget, if there is one, would choose now."""
        return None if self._budget is None else self._budget.choose(requests, context)

    def step(self) -> None:
        """Launch a step, and read the one before."""
        self._step()

    def prefill(self, requests: Sequence[Request]) -> None:
        """Step until each has its first token. None gets a second meanwhile."""
        self._scheduler.decoding = False
        while not all(request.deltas for request in requests):
            self._step()
        self._scheduler.decoding = True
