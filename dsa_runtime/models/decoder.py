"""The decoder. The models differ only in their `Shapes`."""

from typing import Any

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.errors import blame
from dsa_runtime.models.block import Block
from dsa_runtime.models.dspark import DSpark
from dsa_runtime.models.kda import Kda
from dsa_runtime.models.mtp import Mtp
from dsa_runtime.models.parts import Build, Embedding, Head
from dsa_runtime.models.residual import HyperEnds, Sum
from dsa_runtime.models.rope import rope_table
from dsa_runtime.weights.checkpoint import MTP_PLACE


class Decoder(nn.Module):
    def __init__(self, build: Build, positions: int) -> None:
        super().__init__()
        s, weights = build.shapes, build.weights
        table = rope_table(weights.ledger, s, positions)
        embedding = weights.plain([(f"{s.prefix}.embed_tokens.weight", s.vocab)], s.hidden)
        self.communicator = build.communicator
        self.embedding = Embedding(build, embedding)
        self.blocks = nn.ModuleList(Block(build, layer, table) for layer in range(s.layers))
        norm = f"{s.prefix}.norm"
        self.residual: Any = Sum(build, norm) if s.hyper is None else HyperEnds(build, norm, s.hyper.streams)
        self.head = Head(build, embedding if s.tied_head else weights.plain([("lm_head.weight", s.vocab)], s.hidden))
        with blame(MTP_PLACE):
            self.mtp = Mtp(build.for_drafter(), table, self.embedding) if s.uses_mtp else None
        self.dspark = None if s.drafter is None else DSpark(build.for_drafter(), s.drafter, self.embedding)
        self.hidden, self.owns_indexer, self.taps = s.hidden, s.owns_indexer, s.drafter.taps if s.drafter else ()
        self.recurrences = [module for module in self.blocks.modules() if isinstance(module, Kda)]

    def forward(self, batch: Batch, kv_cache: KvCache) -> Tensor:
        """Write the rows' keys to the caches, and return their normalized final states [rows, hidden].

        The outputs of any layers that a drafter taps follow as further columns.
        """
        share = self.embedding(batch.tokens)
        residual, selection, tapped = self.residual.begin(share), None, []
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            entered = block.attention_entry.of_sum(share, residual)
            if layer - 1 in self.taps:  # a layer's output is whole only after the next one's entry
                tapped.append(entered.residual)
            share, residual, selection = block(
                entered, batch, kv_cache, None if self.owns_indexer[layer] else selection
            )
        states, _, residual = self.residual.end(share, residual)
        if len(self.blocks) - 1 in self.taps:
            tapped.append(residual)
        return torch.cat([states, *tapped], dim=1) if tapped else states

    def logits(self, states: Tensor) -> Tensor:
        return self.communicator.gather_logits(self.head(states[:, : self.hidden].contiguous()))
