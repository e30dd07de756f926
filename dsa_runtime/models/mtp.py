"""The multi-token prediction layer: from the state at position i and token i + 1, a state that predicts token i + 2."""

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.block import Block
from dsa_runtime.models.parts import Build, Linear, Norm, SublayerInput
from dsa_runtime.models.residual import Sum
from dsa_runtime.ops.rowwise import rms_norm


class Mtp(nn.Module):
    """A MoE block with its own indexer and caches. It shares the model's embedding and head."""

    def __init__(self, build: Build, table: Tensor, embedding: nn.Module) -> None:
        super().__init__()
        s, weights, layer = build.shapes, build.weights, build.shapes.mtp_layers.start
        name = build.layer(layer)
        self.embedding, self.communicator, self.eps = embedding, build.communicator, s.eps
        self.token_gain = weights.vector(f"{name}.enorm.weight", s.hidden)
        self.state_gain = weights.vector(f"{name}.hnorm.weight", s.hidden)
        self.projection = Linear(build, [(f"{name}.eh_proj.weight", s.hidden)], 2 * s.hidden)
        self.block = Block(build, layer, table)
        self.residual, self.norm = Sum(build, f"{name}.shared_head.norm"), build.pick(rms_norm)

    def merge(self, tokens: Tensor, states: Tensor) -> Tensor:
        """The block's input, from normalized states and the tokens that follow them."""
        embedded = self.norm(self.communicator.all_reduce(self.embedding(tokens)), self.token_gain, self.eps)
        return self.projection(torch.cat([embedded, self.norm(states, self.state_gain, self.eps)], dim=1))

    def write_keys(self, merged: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        """All that a row needs if nothing is drafted from it, since this is the only layer."""
        attention, entered = self.block.attention, self._enter(merged)
        assert isinstance(attention, Attention)
        attention.write_keys(entered.hidden, entered.operand, batch, kv_cache)

    def forward(
        self, merged: Tensor, batch: Batch, kv_cache: KvCache, selection: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Normalized states, and the selection that they used. Without one, the layer's own indexer makes it."""
        share, residual, selection = self.block(self._enter(merged), batch, kv_cache, selection)
        return self.residual.end(share, residual).hidden, selection

    def _enter(self, merged: Tensor) -> SublayerInput:
        """Every rank has the whole of `merged`, so there is nothing to sum."""
        norm = self.block.attention_entry
        assert isinstance(norm, Norm)
        hidden, operand = norm(merged)
        return SublayerInput(hidden, operand, merged)
