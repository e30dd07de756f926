"""The multi-token prediction layer: from the state at position i and token i + 1, a state that predicts token i + 2."""

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.pools import Pools
from dsa_runtime.models.block import Block
from dsa_runtime.models.parts import Build, Linear
from dsa_runtime.ops.rowwise import add_rms_norm, rms_norm


class Mtp(nn.Module):
    """A MoE block with its own indexer and caches. It shares the model's embedding and head."""

    def __init__(self, build: Build, table: Tensor, embedding: nn.Module) -> None:
        super().__init__()
        s, weights, layer = build.shapes, build.weights, build.shapes.mtp_layers.start
        name = f"model.layers.{layer}"
        self.embedding, self.eps = embedding, s.eps
        self.token_gain = weights.vector(f"{name}.enorm.weight", s.hidden)
        self.state_gain = weights.vector(f"{name}.hnorm.weight", s.hidden)
        self.projection = Linear(build, [(f"{name}.eh_proj.weight", s.hidden)], 2 * s.hidden)
        self.block = Block(build, layer, table, has_experts=True)
        self.gain = weights.vector(f"{name}.shared_head.norm.weight", s.hidden)
        self.norm, self.add_norm = rms_norm.pick(build.variant.tuned), add_rms_norm.pick(build.variant.tuned)

    def merge(self, tokens: Tensor, states: Tensor) -> Tensor:
        """The block's input, from normalized states and the tokens that follow them."""
        embedded = self.norm(self.embedding(tokens), self.token_gain, self.eps)
        return self.projection(torch.cat([embedded, self.norm(states, self.state_gain, self.eps)], dim=1))

    def write_keys(self, merged: Tensor, batch: Batch, pools: Pools) -> None:
        """All that a row needs if nothing is drafted from it, since this is the only layer."""
        x, made = self.block.attention_norm(merged)
        self.block.attention.write_keys(x, made, batch, pools)

    def forward(self, merged: Tensor, batch: Batch, pools: Pools, selection: Tensor | None) -> tuple[Tensor, Tensor]:
        """Normalized states, and the selection that they used. Without one, the layer's own indexer makes it."""
        update, residual, selection = self.block(merged, torch.zeros_like(merged), batch, pools, selection)
        return self.add_norm(update, residual, self.gain, self.eps)[0], selection
