"""Drafting with the checkpoint's MTP layer, as a chain or as a tree.

Its row at position i needs token i + 1, so its cache covers the same positions as the model's, in the same slots.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.models.mtp import Mtp
from dsa_runtime.models.parts import Build
from dsa_runtime.ops.exact_topk import exact_topk
from dsa_runtime.sampling.sampler import Sampler


class _MtpDrafter:
    def __init__(
        self, build: Build, layer: Mtp, kv_cache: KvCache, sampler: Sampler, window: SpeculativeConfig
    ) -> None:
        self.layer, self.kv_cache, self.sampler, self.table, self.window = (
            layer,
            kv_cache,
            sampler,
            sampler.table,
            window,
        )
        s, ledger, entries = build.shapes, build.weights.ledger, len(sampler.table.lengths)
        # For each request, the layer's output and selection at its last accepted row.
        self.states = ledger.zeros("drafter state", (entries, s.hidden), build.weights.dtype)
        self.selections = None
        if s.share_draft_index:
            self.selections = ledger.empty("drafter state", (entries, s.selection_width), torch.int32).fill_(-1)
        self.topk = exact_topk.pick(build.variant.tuned)

    def absorb(self, batch: Batch, states: Tensor, following: Tensor, last_rows: Tensor) -> None:
        merged = self.layer.merge(following, states)
        self.layer.write_keys(merged, batch, self.kv_cache)
        if len(last_rows):
            last = batch.take(last_rows)
            written = replace(last, slots=torch.full_like(last.slots, -1))
            self.states[last.requests], selection = self.layer(merged[last_rows], written, self.kv_cache, None)
            if self.selections is not None:
                self.selections[last.requests] = selection

    def _expand(
        self, entries: Tensor, tokens: Tensor, states: Tensor, context: int, first: int, ancestors: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the layer on drafts [requests, count]. Returns its states, and what `propose` makes of them."""
        batch = self.table.new_rows(entries, tokens, context, first, ancestors)
        shared = None if self.selections is None else self.selections[batch.requests]
        states, _ = self.layer(self.layer.merge(batch.tokens, states), batch, self.kv_cache, shared)
        return states, *self.sampler.propose(states, batch.requests, batch.positions + 2, self.window.branching)

    def _start(self, entries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `_expand`, for the row that `absorb` has already run."""
        states, positions = self.states[entries], self.table.lengths[entries] + 1
        return states, *self.sampler.propose(states, entries, positions, self.window.branching)


class ChainDrafter(_MtpDrafter):
    def draft(self, entries: Tensor, context: int) -> Batch:
        states, draft, _ = self._start(entries)
        tokens = [self.table.last_tokens[entries, None], draft]
        for step in range(self.window.depth - 1):
            states, draft, _ = self._expand(entries, draft, states, context, step)
            tokens.append(draft)
        return self.table.new_rows(entries, torch.cat(tokens, dim=1), context)


class TreeDrafter(_MtpDrafter):
    """Each level expands its likeliest nodes, and the likeliest of all levels are verified.

    A node's score is its path's log chance, so a child never outranks its parent. Ties go to the earlier node.
    """

    def draft(self, entries: Tensor, context: int) -> Batch:
        count, branching = len(entries), self.window.branching
        bit = 1 << torch.arange(64, device=entries.device)
        states, tokens, scores = self._start(entries)
        # Expanded nodes are numbered as they take the layer's cache entries. `lineage` has a bit for each ancestor.
        lineage = torch.zeros_like(tokens, dtype=torch.int64)
        levels, expanded, nodes = [(tokens, scores, lineage)], [], 0
        for first in range(0, (self.window.depth - 1) * branching, branching):
            best = self._best(scores, branching)
            expanded.append(best + nodes)
            nodes += scores.shape[1]
            parents = states.view(count, -1, states.shape[1]).take_along_dim(best[..., None] // branching, 1)
            lineage = lineage.gather(1, best) | bit[first : first + branching]
            states, tokens, chances = self._expand(
                entries, tokens.gather(1, best), parents.flatten(0, 1), context, first, lineage
            )
            scores = (scores.gather(1, best).view(-1, 1) + chances).view(count, -1)
            tokens, lineage = tokens.view(count, -1), lineage.repeat_interleave(branching, dim=1)
            levels.append((tokens, scores, lineage))

        tokens, scores, lineage = (torch.cat(parts, dim=1) for parts in zip(*levels, strict=True))
        chosen = self._best(scores, self.window.rows - 1)
        own = bit[1 : self.window.rows]
        ancestors = (own | 1).expand(count, -1)
        if expanded:  # translate lineages into the bits of the verified rows
            row_bits = ((torch.cat(expanded, dim=1)[..., None] == chosen[:, None]) * own).sum(2)
            descends = lineage.gather(1, chosen)[..., None] & bit[: row_bits.shape[1]] != 0
            ancestors = ancestors | (descends * row_bits[:, None]).sum(2)
        tokens = torch.cat([self.table.last_tokens[entries, None], tokens.gather(1, chosen)], dim=1)
        return self.table.new_rows(entries, tokens, context, 0, torch.nn.functional.pad(ancestors, (1, 0), value=1))

    def _best(self, scores: Tensor, count: int) -> Tensor:
        return self.topk(scores, scores.new_full(scores.shape[:1], scores.shape[1], dtype=torch.int32), count).long()
