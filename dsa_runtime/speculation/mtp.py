"""Drafting with the checkpoint's MTP layer, as a chain or as a tree.

Its row at position i needs token i + 1, so its cache covers the same positions as the model's, in the same slots.

Rows are gathered with `index_select`. Indexing would take another kernel each time, to widen the int32 indices.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.ops.exact_topk import exact_topk
from dsa_runtime.sampling.drafts import Drafts
from dsa_runtime.speculation.drafter import Drafter, DrafterParts


class DraftRows(NamedTuple):
    """Rows that the MTP layer has run, and from which the next drafts are guessed."""

    states: Tensor  # [rows, hidden]
    requests: Tensor
    positions: Tensor  # of the tokens to guess


class MtpDrafter(Drafter):
    """What the chain and the tree share: running the layer, and keeping its output at each request's last row."""

    def __init__(self, parts: DrafterParts) -> None:
        super().__init__(parts)
        assert parts.model.mtp is not None
        self.layer = parts.model.mtp
        self.kv_cache = parts.kv_cache

        shapes = parts.build.shapes
        weights = parts.build.weights
        entries = len(self.table.lengths)
        self.states = weights.ledger.zeros("drafter state", (entries, shapes.hidden), weights.dtype)
        self.selections = None  # kept only if later draft steps reuse the first one's
        if shapes.mtp.reuses_selection:
            shape = entries, shapes.indexer.selection_width
            self.selections = weights.ledger.empty("drafter state", shape, torch.int32).fill_(-1)

    def observe(self, batch: Batch, states: Tensor, next_tokens: Tensor, last_rows: Tensor) -> None:
        merged = self.layer.merge(next_tokens, states)
        self.layer.write_keys(merged, batch, self.kv_cache)
        if len(last_rows):
            last = batch.take(last_rows)
            already_written = replace(last, slots=torch.full_like(last.slots, -1))
            last_states, selection = self.layer(merged.index_select(0, last_rows), already_written, self.kv_cache, None)
            entries = last.requests.long()
            self.states.index_copy_(0, entries, last_states)
            if self.selections is not None:
                self.selections.index_copy_(0, entries, selection)

    def _last_tokens(self, entries: Tensor) -> Tensor:
        """The first token of each window, as [requests, 1]."""
        return self.table.last_tokens.index_select(0, entries)[:, None]

    def _start(self, entries: Tensor) -> DraftRows:
        """The rows that `observe` has already run."""
        positions = self.table.lengths.index_select(0, entries) + 1
        return DraftRows(self.states.index_select(0, entries), entries, positions)

    def _expand(self, entries: Tensor, drafts: Drafts, states: Tensor, max_seq_len: int) -> DraftRows:
        """Run the latest step's drafts, which take the layer's slots after those of the earlier ones."""
        *earlier, latest = drafts.tokens
        first = sum(tokens.shape[1] for tokens in earlier)
        batch = self.table.new_rows(entries, latest, max_seq_len, first, drafts.lineages)
        selection = None if self.selections is None else self.selections.index_select(0, batch.requests)
        states, _ = self.layer(self.layer.merge(batch.tokens, states), batch, self.kv_cache, selection)
        return DraftRows(states, batch.requests, batch.positions + 2)


class ChainDrafter(MtpDrafter):
    """Each draft follows the one before."""

    def draft(self, entries: Tensor, max_seq_len: int) -> Batch:
        rows = self._start(entries)
        tokens = [self._guess(rows, Drafts())]
        for _ in range(self.speculative.depth - 1):
            drafts = Drafts(tuple(tokens))
            rows = self._expand(entries, drafts, rows.states, max_seq_len)
            tokens.append(self._guess(rows, drafts))
        return self.table.new_rows(entries, torch.cat([self._last_tokens(entries), *tokens], dim=1), max_seq_len)

    def _guess(self, rows: DraftRows, drafts: Drafts) -> Tensor:
        """Each request's next draft, as [requests, 1]."""
        return self.sampler.guess(self.sampler.logits(rows.states), rows.requests, rows.positions, drafts)[:, None]


class _Nodes(NamedTuple):
    """Nodes of the requests' trees, all [requests, nodes]."""

    tokens: Tensor
    scores: Tensor  # the log chance of the node's whole path
    lineages: Tensor  # a bit for each ancestor, by the order in which nodes were expanded


class TreeDrafter(MtpDrafter):
    """Each level expands its likeliest nodes, and the likeliest of all levels are verified.

    A node's score is its path's log chance, so a child never outranks its parent. Ties go to the earlier node.
    """

    def __init__(self, parts: DrafterParts) -> None:
        super().__init__(parts)
        self.topk = exact_topk.pick(parts.build.variant.backend)

    def draft(self, entries: Tensor, max_seq_len: int) -> Batch:
        bits = 1 << torch.arange(64, device=entries.device)
        nodes, expanded = self._grow(entries, max_seq_len, bits)
        chosen = self._best(nodes.scores, self.speculative.rows - 1)

        # Row 0 is the request's last token, from which all descend. The chosen nodes follow it.
        row_bits = bits[1 : self.speculative.rows]
        ancestors = (row_bits | 1).expand(len(entries), -1)
        if expanded:
            bits_of_expanded = ((torch.cat(expanded, dim=1)[..., None] == chosen[:, None]) * row_bits).sum(2)
            descends = nodes.lineages.gather(1, chosen)[..., None] & bits[: bits_of_expanded.shape[1]] != 0
            ancestors = ancestors | (descends * bits_of_expanded[:, None]).sum(2)
        tokens = torch.cat([self._last_tokens(entries), nodes.tokens.gather(1, chosen)], dim=1)
        return self.table.new_rows(entries, tokens, max_seq_len, 0, F.pad(ancestors, (1, 0), value=1))

    def _grow(self, entries: Tensor, max_seq_len: int, bits: Tensor) -> tuple[_Nodes, list[Tensor]]:
        """The nodes of all levels, and for each level but the last, the numbers of those that were expanded."""
        requests = len(entries)
        branching = self.speculative.branching
        rows = self._start(entries)
        tokens, scores = self.sampler.propose(*rows, Drafts(), branching)
        level = _Nodes(tokens, scores, torch.zeros_like(tokens, dtype=torch.int64))
        levels = [level]
        expanded = []
        expanded_tokens = []
        earlier_nodes = 0

        for first in range(0, (self.speculative.depth - 1) * branching, branching):
            best = self._best(level.scores, branching)
            expanded.append(best + earlier_nodes)
            earlier_nodes += level.scores.shape[1]

            states = rows.states.unflatten(0, (requests, -1))
            parent_states = states.take_along_dim(best[..., None] // branching, 1)
            lineages = level.lineages.gather(1, best) | bits[first : first + branching]
            expanded_tokens.append(level.tokens.gather(1, best))
            drafts = Drafts(tuple(expanded_tokens), lineages)
            rows = self._expand(entries, drafts, parent_states.flatten(0, 1), max_seq_len)
            tokens, log_chances = self.sampler.propose(*rows, drafts, branching)
            scores = (level.scores.gather(1, best).view(-1, 1) + log_chances).view(requests, -1)
            level = _Nodes(tokens.view(requests, -1), scores, lineages.repeat_interleave(branching, dim=1))
            levels.append(level)
        return _Nodes(*(torch.cat(field, dim=1) for field in zip(*levels, strict=True))), expanded

    def _best(self, scores: Tensor, count: int) -> Tensor:
        lengths = scores.new_full(scores.shape[:1], scores.shape[1], dtype=torch.int32)
        return self.topk(scores, lengths, count).long()
