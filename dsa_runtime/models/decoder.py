"""The decoder of GLM-5.2 and DeepSeek-V3.2. The two differ only in their `Shapes`."""

from functools import partial

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.pools import Pools
from dsa_runtime.errors import blame
from dsa_runtime.models.block import Block
from dsa_runtime.models.checkpoint import MTP_PLACE
from dsa_runtime.models.mtp import Mtp
from dsa_runtime.models.parts import Build, Embedding, Head
from dsa_runtime.models.rope import rope_table
from dsa_runtime.ops.rowwise import add_rms_norm


class Decoder(nn.Module):
    def __init__(self, build: Build, positions: int) -> None:
        super().__init__()
        s, weights = build.shapes, build.weights
        table = rope_table(weights.ledger, s, positions)
        embedding = weights.plain([("model.embed_tokens.weight", s.vocab)], s.hidden)
        self.embedding: nn.Module = Embedding(embedding)
        self.blocks = nn.ModuleList(Block(build, layer, table, moe) for layer, moe in enumerate(s.has_experts))
        self.gain = weights.vector("model.norm.weight", s.hidden)
        self.head = Head(build, embedding if s.tied_head else weights.plain([("lm_head.weight", s.vocab)], s.hidden))
        with blame(MTP_PLACE):
            self.mtp = Mtp(build, table, self.embedding) if s.uses_mtp else None
        self.eps, self.owns_indexer = s.eps, s.owns_indexer
        self.add_norm = add_rms_norm.pick(build.variant.tuned)

    def forward(self, batch: Batch, pools: Pools) -> Tensor:
        """Write the rows' keys to the caches, and return their normalized final states [rows, hidden]."""
        update = self.embedding(batch.tokens)
        residual, selection = torch.zeros_like(update), None
        for layer, block in enumerate(self.blocks):
            run = partial(block, update, residual, batch, pools, None if self.owns_indexer[layer] else selection)
            update, residual, selection = pools.during(layer, run)
        return self.add_norm(update, residual, self.gain, self.eps)[0]

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states)
