"""Drafting a block in one pass, and giving a round's rows to the drafts that are likeliest to be accepted."""

from dataclasses import replace

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.draft_cache import DraftCache
from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.models.dspark import Blocks, DSpark
from dsa_runtime.models.parts import Build
from dsa_runtime.ops.allot import allot
from dsa_runtime.ops.sample import logprob
from dsa_runtime.sampling.sampler import Sampler


class BlockDrafter:
    def __init__(
        self, build: Build, model: DSpark, contexts: list[DraftCache], sampler: Sampler, window: SpeculativeConfig
    ) -> None:
        self.model, self.contexts, self.window = model, contexts, window
        self.sampler, self.table = sampler, sampler.table
        self.logprob = logprob.pick(build.variant.tuned, invariant=True)  # the form with the fewest launches
        self.allot, ledger, requests = allot.pick(build.variant.tuned), build.weights.ledger, len(self.table.lengths)
        # Of the latest round: each draft's chance that it and all before it are accepted, and each request's rows.
        self.survival = ledger.zeros("drafter state", (requests, window.depth), torch.float32)
        self.windows = ledger.empty("drafter state", (requests,), torch.int32).fill_(window.rows)

    def absorb(self, batch: Batch, states: Tensor, following: Tensor, last_rows: Tensor) -> None:
        self.model.write_keys(states, batch, self.contexts)

    def draft(self, entries: Tensor, context: int) -> Batch:
        table, model, depth = self.table, self.model, self.window.depth
        lengths, tokens = table.lengths[entries] * table.running[entries], [table.last_tokens[entries]]
        states = model(tokens[0], self.window.block, Blocks(entries, lengths, context), self.contexts)[:, :depth]
        logits = self.sampler.logits(states.transpose(0, 1).flatten(0, 1)).split(len(entries))
        logprobs = []
        for ahead, own in enumerate(logits, 1):
            corrected = model.corrected(own, tokens[-1])
            tokens.append(self.sampler.guess(corrected, entries, lengths + ahead))
            if model.logprob_weight:  # not the sampler's chance, which nears 1 as the temperature falls
                logprobs.append(self.logprob(corrected, tokens[-1]))
        chain = torch.stack(tokens, dim=1)
        batch = table.new_rows(entries, chain, context)
        live = batch.slots.view_as(chain)[:, 1:] >= 0
        confidences = model.confidences(states, chain[:, :-1], logprobs)
        self.survival[: len(entries)] = confidences.cumprod(1).nan_to_num(0) * live
        return batch

    def pack(self, batch: Batch, width: int) -> Batch:
        """The likeliest of `draft`'s rows, `width` for each request on average."""
        count = len(batch.row_starts) - 1
        # A budget that the user fixed is for the requests that run, so padding keeps its share.
        reserved = 0 if self.window.calibrates else width - 1
        fields = {name: getattr(batch, name) for name in ("tokens", "positions", "requests", "slots", "prefix_lens")}
        starts, packed = self.allot(self.survival[:count], count * width, reserved, *fields.values())
        torch.sub(starts[1:], starts[:-1], out=self.windows[:count])
        return replace(batch, row_starts=starts, **dict(zip(fields, packed, strict=True)))
