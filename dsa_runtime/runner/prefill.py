"""The device's side of prefill. Nothing here reads a device value on the host."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.graphs.region import upload
from dsa_runtime.sampling.sampler import Sampler


class Chunk(NamedTuple):
    """Consecutive tokens of one request's prefill."""

    entry: int
    start: int
    tokens: list[int]
    following: int | None  # the token after them; without one, the final row chooses it
    scored: int  # the leading rows that give the logprob of the token after them


class Prefill:
    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        sampler: Sampler,
        absorb: Callable[[Batch, Tensor, Tensor, Tensor], None],
    ) -> None:
        """`absorb` is the drafter's."""
        self.forward, self.sampler, self.absorb, self.table = forward, sampler, absorb, sampler.table

    def __call__(self, chunks: Sequence[Chunk], occupied: Tensor | None = None) -> tuple[Tensor | None, Tensor | None]:
        """Returns the results of the chunks that choose a token, and the logprobs of all scored rows."""

        def ints(values: Sequence[int]) -> Tensor:
            return upload(values, torch.int32, self.table.device)

        starts = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
        scored = [first + i for chunk, first in zip(chunks, starts, strict=False) for i in range(chunk.scored)]
        with stage("prefill"):
            last_rows = ints([end - 1 for c, end in zip(chunks, starts[1:], strict=True) if c.following is None])
            following = ints([token for chunk in chunks for token in (*chunk.tokens[1:], chunk.following or 0)])
            batch = self.table.committed_rows(
                ints([token for chunk in chunks for token in chunk.tokens]),
                ints([chunk.start + i for chunk in chunks for i in range(len(chunk.tokens))]),
                ints([chunk.entry for chunk in chunks for _ in chunk.tokens]),
                ints(starts),
                context=max(chunk.start + len(chunk.tokens) for chunk in chunks),
                window=max(len(chunk.tokens) for chunk in chunks),
            )
            states, results, logprobs = self.forward(replace(batch, occupied=occupied)), None, None
            if len(last_rows):
                with stage("accept"):
                    verdict = self.sampler.accept(states[last_rows], batch.take(last_rows), depth=0)
                    results, following[last_rows] = verdict.results, verdict.tokens
            with stage("commit"):
                self.absorb(batch, states, following, last_rows)
            if scored:
                rows = ints(scored)
                logprobs = self.sampler.score(states[rows], following[rows])
        return results, logprobs
