"""From final states to tokens, under each request's settings in the request table."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.config.sampling_params import MAX_TOP_LOGPROBS
from dsa_runtime.kernels.arguments import RequestProgress, SamplingSettings, VerifiedRows
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.memory.sizing import LOGIT_ROWS
from dsa_runtime.ops.sample import logprob, propose, sample
from dsa_runtime.ops.verify import accept
from dsa_runtime.sampling.drafts import Drafts
from dsa_runtime.sampling.request_table import RequestTable
from dsa_runtime.scheduler.output import Sample

CANDIDATES = 1 + MAX_TOP_LOGPROBS  # the sample, then the likeliest tokens
RESULT_WORDS = 2 * CANDIDATES  # a token's result: their ids, then the bits of their logprobs


class Verdict(NamedTuple):
    """What became of a batch's rows."""

    results: Tensor  # int32 [requests, depth + 1, RESULT_WORDS]: the new tokens, for `unpack`
    final_slots: Tensor  # for each row, its slot once the accepted ones lie in order, or -1 if it was rejected
    last_rows: Tensor  # each request's last accepted row
    tokens: Tensor  # the sample after each row


class Scores(NamedTuple):
    """What the model thought of the given token after each row."""

    logprobs: Tensor  # [rows]
    top_tokens: Tensor | None = None  # [rows, count]: the likeliest tokens, best first, if any were asked for
    top_logprobs: Tensor | None = None


def unpack(results: Tensor, max_top_logprobs: int) -> list[list[Sample]]:
    """Each request's new tokens, from results that have reached the host."""
    ids = results.numpy()
    is_token = ids[..., 0] >= 0  # -1 stands for no token
    ids = ids[is_token]
    logprobs = ids.view("float32")[:, CANDIDATES:]
    columns = [ids[:, 0].tolist(), logprobs[:, 0].tolist()]
    if max_top_logprobs:
        likeliest = slice(1, 1 + max_top_logprobs)
        columns.append(list(map(_top_logprobs, ids[:, likeliest].tolist(), logprobs[:, likeliest].tolist())))
    samples = list(map(Sample, *columns))
    ends = is_token.sum(1).cumsum().tolist()
    return [samples[start:end] for start, end in pairwise([0, *ends])]


def _top_logprobs(tokens: list[int], logprobs: list[float]) -> dict[int, float]:
    return {token: logprob for token, logprob in zip(tokens, logprobs, strict=True) if token >= 0}


class SamplerOps(NamedTuple):
    """The model's head, and the ops that follow it."""

    logits: Callable[[Tensor], Tensor]
    sample: Callable[..., tuple[Tensor, Tensor]]
    propose: Callable[..., tuple[Tensor, Tensor]]
    logprob: Callable[[Tensor, Tensor], Tensor]
    accept: Callable[..., tuple[Tensor, Tensor, Tensor]]

    @classmethod
    def pick(cls, logits: Callable[[Tensor], Tensor], backend: Backend, invariant: bool) -> "SamplerOps":
        return cls(
            logits, sample.pick(backend), propose.pick(backend), logprob.pick(backend, invariant), accept.pick(backend)
        )


class Sampler:
    """Samples for the model and for its drafter, with the same noise."""

    def __init__(self, ops: SamplerOps, table: RequestTable) -> None:
        self.ops = ops
        self.logits = ops.logits
        self.table = table
        self.settings = SamplingSettings(table.temperature, table.top_k, table.top_p, table.min_p, table.seeds)
        self._progress = RequestProgress(table.lengths, table.last_tokens, table.running, table.limits, table.stops)

    def announce(self, batch: Batch) -> None:
        """Hear of the rows that `accept` will get, before the model runs them. Only token masks need that."""

    def accept(self, states: Tensor, batch: Batch, depth: int) -> Verdict:
        """Sample after every row, keep the drafts that agree with the samples, and advance the requests."""
        samples, logprobs = self._sample(self.logits(states), batch)
        rows = VerifiedRows(
            row_starts=batch.row_starts,
            tokens=batch.tokens,
            positions=batch.positions,
            requests=batch.requests,
            slots=batch.slots,
            ancestors=batch.ancestors,
            max_query_len=batch.max_query_len,
        )
        verdict = self.ops.accept(samples, logprobs, depth, rows, self._progress)
        return Verdict(*verdict, samples[:, 0])

    def propose(
        self, states: Tensor, requests: Tensor, positions: Tensor, drafts: Drafts, count: int
    ) -> tuple[Tensor, Tensor]:
        """A drafter's `count` best guesses at the samples for `positions`, after `drafts`, with their log chances."""
        logits = self._for_drafting(self.logits(states), requests, positions, drafts)
        return self.ops.propose(logits, requests, positions, self.settings, count)

    def guess(self, logits: Tensor, requests: Tensor, positions: Tensor, drafts: Drafts) -> Tensor:
        """The best guess alone, which is the sample from a drafter's own logits."""
        logits = self._for_drafting(logits, requests, positions, drafts)
        return self.ops.sample(logits, requests, positions, self.settings, self.table.top_logprobs, 1)[0][:, 0]

    def score(self, states: Tensor, targets: Tensor, top_count: int) -> Scores:
        """The logprob of each row's target, and the row's `top_count` likeliest tokens."""
        logprobs = []
        top_tokens = []
        top_logprobs = []
        for part, wanted in zip(states.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True):
            logits = self.logits(part)
            logprobs.append(self.ops.logprob(logits, wanted))
            if top_count:
                top_logits, tokens = logits.topk(min(top_count, logits.shape[1]))
                # From the same op as the target's, so that the two are equal where the target is the likeliest.
                best_logprob = self.ops.logprob(logits, tokens[:, 0].int().contiguous())
                top_tokens.append(tokens)
                top_logprobs.append(best_logprob[:, None] + (top_logits - top_logits[:, :1]))
            del logits  # the memory plan has no room for two parts' logits
        if not top_count:
            return Scores(torch.cat(logprobs))
        return Scores(torch.cat(logprobs), torch.cat(top_tokens), torch.cat(top_logprobs))

    def _sample(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's sample and its likeliest tokens, with their logprobs."""
        alternatives = self.table.top_logprobs
        return self.ops.sample(logits, batch.requests, batch.positions + 1, self.settings, alternatives, CANDIDATES)

    def _for_drafting(self, logits: Tensor, requests: Tensor, positions: Tensor, drafts: Drafts) -> Tensor:
        """The logits from which a drafter guesses."""
        return logits
