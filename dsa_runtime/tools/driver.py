"""A front end for the tools, which step an engine by hand on one thread."""

from collections.abc import Sequence

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.input_processor import Prompt
from dsa_runtime.engine.output_processor import Output, OutputCollector, OutputProcessor


class Driver:
    """Runs an `EngineCore` step by step, and holds the switches that only a measurement needs."""

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.width: int | None = None  # that every round takes, in place of the window policy's choice
        self._outputs = OutputProcessor()

    def add(self, prompt: Prompt, params: SamplingParams, namespace: str | None = None) -> OutputCollector:
        request = self.core.inputs.process(prompt, params, namespace)
        collector = self._outputs.track(request)
        self.core.add_request(request)
        return collector

    def add_cold(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[OutputCollector]:
        """Queue requests that compute their whole prompts, since they share nothing with any other."""
        self.core.flush_cache()
        return [self.add(prompt, params, namespace=str(number)) for number, prompt in enumerate(prompts)]

    def step(self, decode: bool = True) -> None:
        """Launch a step, and read the one before."""
        try:
            self._outputs.process(self.core.step(decode, self.width))
        except BaseException as cause:
            self._outputs.process(self.core.reset(cause))
            raise

    def prefill(self, collectors: Sequence[OutputCollector]) -> None:
        """Step until each request has its first token. None gets a second meanwhile."""
        while not all(collector.deltas for collector in collectors):
            self.step(decode=False)

    def generate(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[Output]:
        collectors = [self.add(prompt, params) for prompt in prompts]
        self._finish(collectors)
        return [collector.output() for collector in collectors]

    def abort(self, collectors: Sequence[OutputCollector]) -> None:
        for collector in collectors:
            self.core.abort_request(collector.request.id)
        self._finish(collectors)

    def _finish(self, collectors: Sequence[OutputCollector]) -> None:
        while not all(collector.finish_reason for collector in collectors):
            self.step()
