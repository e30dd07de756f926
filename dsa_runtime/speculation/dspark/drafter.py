"""Drafting a block in one pass, and giving a round's rows to the drafts that are likeliest to be accepted."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.graphs.region import download
from dsa_runtime.graphs.stopwatch import Stopwatch
from dsa_runtime.kernels.arguments import DraftBlocks, DraftCache, RowFields
from dsa_runtime.ops.allot import allot
from dsa_runtime.ops.sample import logprob
from dsa_runtime.sampling.drafts import Drafts
from dsa_runtime.scheduler.output import DraftForecast
from dsa_runtime.speculation.drafter import Drafter, DrafterParts, PendingForecast, Results


class BlockDrafter(Drafter):
    """Runs DSpark's model, which drafts all of a request's tokens at once and says how sure it is of each."""

    def __init__(self, parts: DrafterParts) -> None:
        super().__init__(parts)
        assert parts.model.dspark is not None
        self.model = parts.model.dspark

        by_layer = {layer: DraftCache(pages, self.table.pages) for layer, pages in parts.kv_cache.draft.items()}
        for layer, pages in parts.kv_cache.sliding_draft.items():
            by_layer[layer] = DraftCache(pages, self.table.sliding_pages)
        self.caches = [by_layer[layer] for layer in sorted(by_layer)]

        backend = parts.build.variant.backend
        self.logprob = logprob.pick(backend, invariant=True)  # the form with the fewest launches
        self.allot = allot.pick(backend)

        # Of the latest round: each draft's chance that it and all before it are accepted, and each request's rows.
        ledger = parts.build.weights.ledger
        entries = len(self.table.lengths)
        self.survival = ledger.zeros("drafter state", (entries, self.speculative.depth), torch.float32)
        self.window_rows = ledger.empty("drafter state", (entries,), torch.int32).fill_(self.speculative.rows)

    def observe(self, batch: Batch, states: Tensor, next_tokens: Tensor, last_rows: Tensor) -> None:
        self.model.write_keys(states, batch, self.caches)

    def draft(self, entries: Tensor, max_seq_len: int) -> Batch:
        lengths = self.table.lengths[entries] * self.table.running[entries]
        tokens = [self.table.last_tokens[entries]]
        blocks = DraftBlocks(entries, lengths, max_seq_len)
        states = self.model(tokens[0], self.speculative.block, blocks, self.caches)[:, : self.speculative.depth]
        logits_by_draft = self.sampler.logits(states.transpose(0, 1).flatten(0, 1)).split(len(entries))

        logprobs = []
        for ahead, logits in enumerate(logits_by_draft, start=1):
            corrected = self.model.corrected(logits, tokens[-1])
            drafts = Drafts([draft[:, None] for draft in tokens[1:]])
            tokens.append(self.sampler.guess(corrected, entries, lengths + ahead, drafts))
            if self.model.logprob_weight:  # not the sampler's chance, which nears 1 as the temperature falls
                logprobs.append(self.logprob(corrected, tokens[-1]))

        chain = torch.stack(tokens, dim=1)
        batch = self.table.new_rows(entries, chain, max_seq_len)
        is_live = batch.slots.view_as(chain)[:, 1:] >= 0
        confidences = self.model.confidences(states, chain[:, :-1], logprobs)
        self.survival[: len(entries)] = confidences.cumprod(1).nan_to_num(0) * is_live
        return batch

    def shorten(self, batch: Batch, width: int) -> Batch:
        requests = len(batch.row_starts) - 1
        # A width that the user fixed is for the requests that run, so padding keeps its share of the rows.
        reserved = 0 if self.speculative.calibrates else width - 1
        fields = RowFields(batch.tokens, batch.positions, batch.requests, batch.slots, batch.prefix_lens)
        row_starts, kept = self.allot(self.survival[:requests], requests * width, reserved, fields)
        torch.sub(row_starts[1:], row_starts[:-1], out=self.window_rows[:requests])
        return replace(batch, row_starts=row_starts, **RowFields(*kept)._asdict())

    def run_round(self, launch: Callable[[], Results], requests: int) -> tuple[Results, PendingForecast]:
        with Stopwatch(self.table.device) as stopwatch:
            results = launch()
        was_late = stopwatch.has_begun()
        survival = download(self.survival[:requests])
        window_rows = download(self.window_rows[:requests])
        return results, lambda: DraftForecast(survival.tolist(), window_rows.tolist(), stopwatch.seconds, was_late)
