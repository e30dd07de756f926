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
from dsa_runtime.scheduler.output import PADDING_ENTRY, JointPass, PrefillChunk, PromptRows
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
        prompts = PromptRows.of(chunks)
        starts = [0, *accumulate(prompts.chunk_lengths)]
        ends = [end - 1 for end in prompts.prompt_ends]
        with stage("prefill"):
            batch = self._batch(prompts, starts) if chunks else self._padding_row()
            batch = replace(batch, most_rows=joint.most_rows)
            # Those that make up the number of last rows all name one more row, which the model does not run.
            missing_ends = joint.most_requests - len(ends)
            padded = batch.followed_by(self._padding_row()) if missing_ends else batch
            last_rows = self._upload(ends + [len(batch.tokens)] * missing_ends)
            next_tokens = self._upload(prompts.next_tokens + [0] * (len(padded.tokens) - len(prompts.tokens)))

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

    def _batch(self, prompts: PromptRows, starts: list[int]) -> Batch:
        batch = self.table.committed_rows(
            tokens=self._upload(prompts.tokens),
            positions=self._upload(prompts.positions),
            entries=self._upload(prompts.entries),
            row_starts=self._upload(starts),
            max_seq_len=max(prompts.positions) + 1,
            max_query_len=max(prompts.chunk_lengths),
        )
        if prompts.entries[0] == PADDING_ENTRY:  # as in the warm-up
            return batch.with_padding(batch.requests == PADDING_ENTRY)
        return batch

    def _padding_row(self) -> Batch:
        padding_entry = self._upload([PADDING_ENTRY])
        return replace(self.table.new_rows(padding_entry, padding_entry[:, None], max_seq_len=1), committed=True)

    def _upload(self, values: Sequence[int]) -> Tensor:
        return upload(values, torch.int32, self.table.device)


def _scored_rows(chunk: PrefillChunk, first_row: int) -> range:
    return range(first_row, first_row + chunk.scored_rows)
