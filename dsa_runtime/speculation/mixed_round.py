"""The mixed round: a round whose pass of the model also takes prompt chunks, so that the weights are read once.

Its shapes depend only on its bucket. It has as many chunks as requests, and one more that takes the rows left over. A
chunk that is padding still has one row, since the chunked recurrence takes no empty sequence.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.batch import Batch, Forward
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.scheduler.output import PADDING_ENTRY
from dsa_runtime.speculation.round import Round

ROW_MULTIPLE = 4  # cuBLAS's block-scaled GEMM, which is the fastest on many rows, takes no other numbers of them

Vector = TypeVar("Vector")


class MixedInputs(NamedTuple, Generic[Vector]):
    """The requests that decode and the `PromptRows`, on the host or on the device. In all of them 0 is padding."""

    # By request
    decode_entries: Vector
    chunk_lengths: Vector
    prompt_ends: Vector
    # By prompt row
    entries: Vector
    tokens: Vector
    positions: Vector
    next_tokens: Vector  # 0 where it has yet to be sampled

    @staticmethod
    def of_lengths(requests: int, rows: int) -> "MixedInputs[int]":
        return MixedInputs(requests, requests, requests, rows, rows, rows, rows)


class MixedOutputs(NamedTuple):
    decoded: Tensor  # the round's results
    first_tokens: Tensor  # in the same form, those of the prompts that end
    prompt_states: Tensor  # [prompt rows, hidden], from which prompt logprobs are computed


@dataclass(frozen=True)
class MixedRound:
    round: Round
    width: int  # of its verify windows, as in `Round`
    hidden: int  # the model's

    def prompt_rows(self, requests: int, tokens: int) -> int:
        """How many a bucket has. They have room for the chunks that are padding."""
        window_rows = requests * (self.width or self.round.drafter.speculative.rows)
        return ROW_MULTIPLE * cdiv(window_rows + tokens + requests, ROW_MULTIPLE) - window_rows

    def most_prompt_rows(self, requests: int, tokens: int) -> int:
        """In any bucket up to this one."""
        return tokens + requests + ROW_MULTIPLE - 1

    def __call__(self, forward: Forward, inputs: MixedInputs[Tensor], max_seq_len: int) -> MixedOutputs:
        sampler = self.round.sampler
        requests = len(inputs.decode_entries)
        with stage("draft"):
            windows = self.round.draft(inputs.decode_entries, max_seq_len, self.width)
        window_rows = len(windows.tokens)
        prompts = self._prompt_batch(inputs, max_seq_len)
        last_rows = (inputs.prompt_ends - 1) % len(prompts.tokens)  # padding names the final row, which is padding too
        sampled_rows = windows.followed_by(prompts.take(last_rows))  # a prompt's last row is a window without drafts
        sampler.announce(sampled_rows)

        with stage("verify"):
            states = forward(windows.mixed_with(prompts))
        with stage("accept"):
            sampled_states = torch.cat([states[:window_rows], states[window_rows + last_rows]])
            verdict = sampler.accept(sampled_states, sampled_rows, self.round.depth)
        with stage("commit"):
            accepted = self.round.keep_accepted(windows, verdict.final_slots[:window_rows])
            after_prompt_rows = inputs.next_tokens.index_put((last_rows,), verdict.tokens[window_rows:])
            next_tokens = torch.cat([verdict.tokens[:window_rows], after_prompt_rows])
            rows_to_draft_from = torch.cat([verdict.last_rows[:requests], window_rows + last_rows])
            self.round.drafter.observe(accepted.followed_by(prompts), states, next_tokens, rows_to_draft_from)
        return MixedOutputs(verdict.results[:requests], verdict.results[requests:], states[window_rows:, : self.hidden])

    def _prompt_batch(self, inputs: MixedInputs[Tensor], max_seq_len: int) -> Batch:
        rows = len(inputs.tokens)
        chunk_ends = inputs.chunk_lengths.clamp(min=1).cumsum(0, dtype=torch.int32)
        batch = self.round.sampler.table.committed_rows(
            tokens=inputs.tokens,
            positions=inputs.positions,
            entries=inputs.entries,
            row_starts=F.pad(F.pad(chunk_ends, (1, 0)), (0, 1), value=rows),
            max_seq_len=max_seq_len,
            max_query_len=rows - len(chunk_ends),
        )
        return batch.with_padding(inputs.entries == PADDING_ENTRY)
