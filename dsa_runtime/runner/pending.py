"""A step between its launch and the host's reading of it."""

from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_runtime.sampling.mask_maker import PendingFailures
from dsa_runtime.sampling.sampler import Scores, unpack
from dsa_runtime.scheduler.output import Sample, SchedulerOutput, StepOutput
from dsa_runtime.speculation.drafter import PendingForecast


@dataclass
class PendingStep:
    """A step that the device has been given, and the host buffers that its results are on their way to."""

    step: SchedulerOutput
    decoded: Tensor | None = None
    forecast: PendingForecast | None = None
    first_tokens: Tensor | None = None
    prompt_scores: Scores | None = None
    failures: PendingFailures = dict
    copies: Future[None] | None = None  # to and from the host tier; the step does not wait for them
    graph_launches: int = 0  # of the round
    done: torch.cuda.Event | None = None  # a CPU has finished the step when its launch returns

    def is_done(self) -> bool:
        return self.done is None or self.done.query()

    def output(self) -> StepOutput:
        """Wait for the step, and read its results."""
        if self.done is not None:
            self.done.synchronize()
        return StepOutput(
            decoded=self._samples(self.decoded),
            first_tokens=self._samples(self.first_tokens),
            prompt_logprobs=self._logprobs_by_chunk(),
            forecast=None if self.forecast is None else self.forecast(),
            prompt_top_logprobs=self._top_logprobs_by_entry(),
            failures=list(self.failures().items()),
        )

    def _samples(self, results: Tensor | None) -> list[list[Sample]]:
        return [] if results is None else unpack(results, self.step.max_top_logprobs)

    def _logprobs_by_chunk(self) -> list[list[float]]:
        if self.prompt_scores is None:
            return [[] for _ in self.step.prefill]
        parts = self.prompt_scores.logprobs.split([chunk.scored_rows for chunk in self.step.prefill])
        return [part.tolist() for part in parts]

    def _top_logprobs_by_entry(self) -> dict[int, list[dict[int, float]]]:
        scores = self.prompt_scores
        if scores is None or scores.top_tokens is None or scores.top_logprobs is None:
            return {}
        by_entry = {}
        start = 0
        for chunk in self.step.prefill:
            end = start + chunk.scored_rows
            if chunk.top_logprobs:
                tokens = scores.top_tokens[start:end, : chunk.top_logprobs].tolist()
                logprobs = scores.top_logprobs[start:end, : chunk.top_logprobs].tolist()
                by_entry[chunk.entry] = [dict(zip(*row, strict=True)) for row in zip(tokens, logprobs, strict=True)]
            start = end
        return by_entry
