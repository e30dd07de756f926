"""What the device does in a step. Nothing here reads a device value on the host."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.graphs.region import upload
from dsa_runtime.memory.sizing import LOGIT_ROWS
from dsa_runtime.ops.sample import sample
from dsa_runtime.step.params import MAX_TOP_LOGPROBS
from dsa_runtime.step.table import RequestTable

CANDIDATES = 1 + MAX_TOP_LOGPROBS  # the sample, then the likeliest tokens
RESULT_WORDS = 2 * CANDIDATES  # a row of results: their ids, then the bits of their logprobs


class Chunk(NamedTuple):
    """Consecutive tokens of one request's prefill."""

    entry: int
    start: int
    tokens: list[int]
    last: bool  # its final row chooses the next token
    targets: list[int]  # the tokens that follow its leading rows, where their logprobs are wanted


class Sample(NamedTuple):
    token: int
    logprob: float
    likeliest: dict[int, float]


def unpack(results: Tensor) -> list[Sample]:
    """Read rows of results that have reached the host."""
    ids, logprobs = results[:, :CANDIDATES].tolist(), results[:, CANDIDATES:].view(torch.float32).tolist()
    return [
        Sample(
            row[0], values[0], {token: value for token, value in zip(row[1:], values[1:], strict=True) if token >= 0}
        )
        for row, values in zip(ids, logprobs, strict=True)
    ]


class Steps:
    def __init__(
        self, forward: Callable[[Batch], Tensor], logits: Callable[[Tensor], Tensor], table: RequestTable, tuned: bool
    ) -> None:
        self.forward, self.logits, self.table = forward, logits, table
        self.sample = sample.pick(tuned)

    def decode(self, entries: Tensor, context: int) -> Tensor:
        """Advance each request by a token. The result of a request that had already stopped means nothing."""
        batch = self.table.next_rows(entries, context)
        return self._choose(self.forward(batch), batch.requests, batch.prefix)

    def prefill(self, chunks: Sequence[Chunk]) -> tuple[Tensor | None, Tensor | None]:
        """Returns the results of the chunks that are their requests' last, and the logprobs of all targets."""

        def ints(values: Sequence[int]) -> Tensor:
            return upload(values, torch.int32, self.table.device)

        starts = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
        last_rows = [end - 1 for chunk, end in zip(chunks, starts[1:], strict=True) if chunk.last]
        scored = [first + i for chunk, first in zip(chunks, starts, strict=False) for i in range(len(chunk.targets))]
        with stage("prefill"):
            batch = self.table.batch(
                ints([token for chunk in chunks for token in chunk.tokens]),
                ints([chunk.start + i for chunk in chunks for i in range(len(chunk.tokens))]),
                ints([chunk.entry for chunk in chunks for _ in chunk.tokens]),
                ints(starts),
                context=max(chunk.start + len(chunk.tokens) for chunk in chunks),
                window=max(len(chunk.tokens) for chunk in chunks),
            )
            states, results, logprobs = self.forward(batch), None, None
            if last_rows:
                rows = ints(last_rows)
                results = self._choose(states[rows], batch.requests[rows], batch.prefix[rows])
            if scored:
                logprobs = self._score(states[ints(scored)], ints([t for chunk in chunks for t in chunk.targets]))
        return results, logprobs

    def _choose(self, states: Tensor, entries: Tensor, positions: Tensor) -> Tensor:
        (temperature, top_p, min_p), (top_k, seed, alternatives) = self.table.filters, self.table.draws
        settings = temperature, top_k, top_p, min_p, seed, alternatives
        tokens, logprobs = self.sample(self.logits(states), entries, positions, *settings, CANDIDATES)
        self.table.append(entries, tokens[:, 0], positions)
        return torch.cat([tokens, logprobs.view(torch.int32)], dim=1)

    def _score(self, states: Tensor, targets: Tensor) -> Tensor:
        parts = zip(states.split(LOGIT_ROWS), targets.long()[:, None].split(LOGIT_ROWS), strict=True)
        return torch.cat([self.logits(part).log_softmax(1).gather(1, wanted)[:, 0] for part, wanted in parts])
