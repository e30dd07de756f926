"""From final states to tokens, under each request's settings in the request table."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.config.sampling_params import MAX_TOP_LOGPROBS
from dsa_runtime.memory.sizing import LOGIT_ROWS
from dsa_runtime.ops.sample import logprob, propose, sample
from dsa_runtime.ops.window import accept
from dsa_runtime.sampling.request_table import RequestTable

CANDIDATES = 1 + MAX_TOP_LOGPROBS  # the sample, then the likeliest tokens
RESULT_WORDS = 2 * CANDIDATES  # a token's result: their ids, then the bits of their logprobs


class Verdict(NamedTuple):
    """What the op `accept` returns, and each row's sample."""

    results: Tensor
    homes: Tensor
    last_rows: Tensor
    tokens: Tensor


class Sample(NamedTuple):
    token: int
    logprob: float
    likeliest: dict[int, float]


def unpack(results: Tensor, alternatives: int) -> list[list[Sample]]:
    """Each request's new tokens, from results that have reached the host. None has more than these alternatives."""
    words, end = results.numpy(), 1 + alternatives
    ids, logprobs = words[..., :end].tolist(), words.view("float32")[..., CANDIDATES : CANDIDATES + end].tolist()
    return [
        [
            Sample(tokens[0], values[0], {t: value for t, value in zip(tokens[1:], values[1:], strict=True) if t >= 0})
            for tokens, values in zip(*request, strict=True)
            if tokens[0] >= 0
        ]
        for request in zip(ids, logprobs, strict=True)
    ]


class Sampler:
    def __init__(self, logits: Callable[[Tensor], Tensor], table: RequestTable, tuned: bool, invariant: bool) -> None:
        self.logits, self.table = logits, table
        self._sample, self._propose, self._accept = sample.pick(tuned), propose.pick(tuned), accept.pick(tuned)
        self._logprob = logprob.pick(tuned, invariant)
        (temperature, top_p, min_p), (top_k, seed, self._alternatives) = table.filters, table.draws
        self._settings = temperature, top_k, top_p, min_p, seed

    def accept(self, states: Tensor, batch: Batch, depth: int) -> Verdict:
        """Sample after every row, keep the drafts that agree with the samples, and advance the requests."""
        table, logits = self.table, self.logits(states)
        samples, logprobs = self._sample(
            logits, batch.requests, batch.positions + 1, *self._settings, self._alternatives, CANDIDATES
        )
        verdict = self._accept(
            samples, logprobs, depth, batch.row_starts, batch.tokens, batch.positions, batch.requests, batch.slots,
            batch.ancestors, batch.max_query_len, table.lengths, table.last_tokens, table.running, table.limits,
            table.stops,
        )  # fmt: skip
        return Verdict(*verdict, samples[:, 0])

    def propose(self, states: Tensor, requests: Tensor, positions: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """A drafter's `count` best guesses at the samples for `positions`, with their log chances."""
        return self._propose(self.logits(states), requests, positions, *self._settings, count)

    def guess(self, logits: Tensor, requests: Tensor, positions: Tensor) -> Tensor:
        """The best guess alone, from a drafter's own logits."""
        return self._propose(logits, requests, positions, *self._settings, 1)[0][:, 0]

    def score(self, states: Tensor, targets: Tensor) -> Tensor:
        """The logprob of each row's target."""
        parts = zip(states.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True)
        return torch.cat([self._logprob(self.logits(part), wanted) for part, wanted in parts])
