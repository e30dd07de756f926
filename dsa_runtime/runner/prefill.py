"""The device's side of prefill. Nothing here reads a device value on the host."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.batch import Batch, Forward
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.graphs.region import upload
from dsa_runtime.sampling.sampler import Sampler, Scores
from dsa_runtime.scheduler.output import PADDING_ENTRY, JointPass, PrefillChunk
from dsa_runtime.speculation.drafter import Drafter


class PrefillResults(NamedTuple):
    first_tokens: Tensor | None  # the sampler's results, for the chunks that are their requests' last
    prompt_scores: Scores | None  # for all scored rows


class Prefill:
    """Runs a step's chunks as one batch, samples where a prompt ends, and lets the drafter see the rows."""

    def __init__(self, sampler: Sampler, drafter: Drafter) -> None:
        self.sampler = sampler
        self.drafter = drafter
        self.table = sampler.table

    def __call__(self, forward: Forward, chunks: Sequence[PrefillChunk], joint: JointPass) -> PrefillResults:
        """A data-parallel group may have no chunks, or fewer prompts that end than another. It then runs padding."""
        first_tokens = prompt_scores = None
        starts = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
        ends = [end - 1 for chunk, end in zip(chunks, starts[1:], strict=True) if chunk.is_last]
        with stage("prefill"):
            batch = self._batch(chunks, starts) if chunks else self._padding_row()
            batch = replace(batch, most_rows=joint.most_rows)
            # Those that make up the number of last rows all name one more row, which the model does not run.
            missing_ends = joint.most_requests - len(ends)
            padded = batch.followed_by(self._padding_row()) if missing_ends else batch
            last_rows = self._upload(ends + [len(batch.tokens)] * missing_ends)
            following = [token for chunk in chunks for token in chunk.next_tokens]
            next_tokens = self._upload(following + [0] * (len(padded.tokens) - len(following)))

            prompt_ends = padded.take(last_rows) if len(last_rows) else None
            if prompt_ends is not None:
                self.sampler.announce(prompt_ends)
            states = forward(batch)
            if missing_ends:
                states = F.pad(states, (0, 0, 0, 1))

            if prompt_ends is not None:
                with stage("accept"):
                    verdict = self.sampler.accept(states[last_rows], prompt_ends, depth=0)
                    first_tokens = verdict.results[: len(ends)]
                    next_tokens[last_rows] = verdict.tokens
            with stage("commit"):
                self.drafter.observe(padded, states, next_tokens, last_rows)

            scored = [row for chunk, start in zip(chunks, starts, strict=False) for row in _scored_rows(chunk, start)]
            if scored:
                rows = self._upload(scored)
                top_count = max(chunk.top_logprobs for chunk in chunks)
                prompt_scores = self.sampler.score(states[rows], next_tokens[rows], top_count)
        return PrefillResults(first_tokens, prompt_scores)

    def _batch(self, chunks: Sequence[PrefillChunk], starts: list[int]) -> Batch:
        batch = self.table.committed_rows(
            tokens=self._upload([token for chunk in chunks for token in chunk.tokens]),
            positions=self._upload([position for chunk in chunks for position in range(chunk.start, chunk.end)]),
            entries=self._upload([chunk.entry for chunk in chunks for _ in chunk.tokens]),
            row_starts=self._upload(starts),
            max_seq_len=max(chunk.end for chunk in chunks),
            max_query_len=max(len(chunk.tokens) for chunk in chunks),
        )
        if chunks[0].entry == PADDING_ENTRY:  # as in the warm-up
            return batch.with_padding(batch.requests == PADDING_ENTRY)
        return batch

    def _padding_row(self) -> Batch:
        padding_entry = self._upload([PADDING_ENTRY])
        return replace(self.table.new_rows(padding_entry, padding_entry[:, None], max_seq_len=1), committed=True)

    def _upload(self, values: Sequence[int]) -> Tensor:
        return upload(values, torch.int32, self.table.device)


def _scored_rows(chunk: PrefillChunk, first_row: int) -> range:
    return range(first_row, first_row + chunk.scored_rows)
