"""The sampler of passes in which some request has a bias, a penalty, `min_tokens` or a grammar."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.parallel.collectives import Group
from dsa_runtime.sampling.drafts import Drafts, window_drafts
from dsa_runtime.sampling.logits_processor import LogitsProcessor
from dsa_runtime.sampling.mask_mailbox import MaskMailbox
from dsa_runtime.sampling.mask_relay import MaskRelay
from dsa_runtime.sampling.request_table import RequestTable
from dsa_runtime.sampling.sampler import CANDIDATES, Sampler, SamplerOps, Verdict


class ProcessingSampler(Sampler):
    """Samples from processed logits, and reports the model's own logprobs.

    A row's logits depend only on its request's text and on the drafts that the row follows. So if those are accepted,
    it samples what plain decoding would, and drafts still never change the text.

    Of the ranks that have the same rows, only the first has masks, and the others take its samples. If each rank ran
    the grammars, one could miss a deadline that the others met, and they would go on with different tokens.
    """

    def __init__(
        self,
        ops: SamplerOps,
        table: RequestTable,
        processor: LogitsProcessor,
        mailbox: MaskMailbox | MaskRelay | None,
        groups: Sequence[Group],
    ) -> None:
        super().__init__(ops, table)
        self.processor = processor
        self.mailbox = mailbox
        self.groups = groups

    def announce(self, batch: Batch) -> None:
        if self.mailbox is not None:
            parts = batch.requests[:, None], self.processor.new_tokens[batch.requests], window_drafts(batch)
            self.mailbox.ask(torch.cat(parts, dim=1))

    def accept(self, states: Tensor, batch: Batch, depth: int) -> Verdict:
        verdict = super().accept(states, batch, depth)
        self.processor.record(batch.requests[verdict.last_rows], verdict.results[..., 0])
        return verdict

    def _sample(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        requests = batch.requests
        positions = batch.positions + 1
        drafts = window_drafts(batch)
        no_alternatives = torch.zeros_like(self.table.top_logprobs)
        greedy = self.settings._replace(temperature=torch.zeros_like(self.settings.temperature))
        tokens, logprobs = self.ops.sample(logits, requests, positions, greedy, self.table.top_logprobs, CANDIDATES)

        masks = None if self.mailbox is None else self.mailbox.await_masks(len(logits))
        processed = self.processor(logits, requests, positions, drafts, masks)
        samples, _ = self.ops.sample(processed, requests, positions, self.settings, no_alternatives, CANDIDATES)
        chosen = samples[:, 0].contiguous()
        for group in self.groups:
            chosen = group.gather(chosen)[: len(chosen)]

        tokens[:, 0] = chosen
        logprobs[:, 0] = self.ops.logprob(logits, chosen)
        return tokens, logprobs

    def _for_drafting(self, logits: Tensor, requests: Tensor, positions: Tensor, drafts: Drafts) -> Tensor:
        """Without masks, which come too late for the drafter."""
        return self.processor(logits, requests, positions, drafts.by_row(requests))
