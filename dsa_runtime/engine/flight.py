"""A step between its launch and the host's reading of it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.engine.tally import Tally
from dsa_runtime.graphs.stopwatch import Stopwatch
from dsa_runtime.runner.prefill import Chunk
from dsa_runtime.sampling.sampler import unpack
from dsa_runtime.scheduler.request import Request
from dsa_runtime.scheduler.scheduler import Plan


class Forecast(NamedTuple):
    """What DSpark expected of a round, for each of its requests, and how long the round took."""

    survival: Tensor
    windows: Tensor
    stopwatch: Stopwatch


class Results(NamedTuple):
    """The host buffers that a step's results are on their way to."""

    decoded: Tensor | None
    first_tokens: Tensor | None
    prompt_logprobs: Tensor | None
    done: torch.cuda.Event | None
    forecast: Forecast | None


@dataclass
class Flight:
    plan: Plan
    chunks: list[Chunk]
    results: Results

    def land(self, tally: Tally) -> None:
        """Hand the results to the requests, once they are done."""
        decoded, first_tokens, prompt_logprobs, _, forecast = self.results
        if prompt_logprobs is not None:
            parts = prompt_logprobs.split([chunk.scored for chunk in self.chunks])
            for (request, start, _), part in zip(self.plan.prefill, parts, strict=True):
                if len(part) and not request.finish_reason:  # what a preempted request computes again, it already has
                    request.prompt_logprobs += part[len(request.prompt_logprobs) - start :].tolist()
        live = [row for row, request in enumerate(self.plan.decode) if not request.finish_reason]
        tally.yields.update(_deliver(self.plan.decode, decoded, rounds=1))
        if forecast is not None:
            tally.count_windows(forecast.survival.numpy()[live], forecast.windows.numpy()[live])
        prefilled = [span.request for span in self.plan.prefill if span.last]
        tally.first_tokens += sum(_deliver(prefilled, first_tokens, rounds=0))


def _deliver(requests: list[Request], results: Tensor | None, rounds: int) -> list[int]:
    """Returns how many tokens each request took, leaving out those that ended while the step was in flight."""
    if results is None:
        return []
    taken, alternatives = [], max(request.params.top_logprobs for request in requests)
    for request, samples in zip(requests, unpack(results, alternatives), strict=True):
        if not request.finish_reason:
            request.rounds += rounds
            before = len(request.tokens)
            for sample in samples:
                request.append(*sample)
                if request.finish_reason:  # the device runs past a stop string
                    break
            taken.append(len(request.tokens) - before)
    return taken
