"""The decoder of GLM-5.2 and DeepSeek-V3.2. The two differ only in their `Shapes`."""

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.pools import Pools
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.mlp import Mlp, Moe
from dsa_runtime.models.parts import Build
from dsa_runtime.models.rope import rope_table
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.rowwise import add_rms_norm


class Block(nn.Module):
    """Each residual addition is left to the next norm, which fuses it."""

    def __init__(self, build: Build, layer: int, table: Tensor) -> None:
        super().__init__()
        s, name = build.shapes, f"model.layers.{layer}"
        self.attention_gain = build.weights.vector(f"{name}.input_layernorm.weight", s.hidden)
        self.attention = Attention(build, layer, table)
        self.mlp_gain = build.weights.vector(f"{name}.post_attention_layernorm.weight", s.hidden)
        self.mlp = Moe(build, f"{name}.mlp") if s.has_experts[layer] else Mlp(build, f"{name}.mlp", s.dense_width)
        self.eps, self.add_norm = s.eps, add_rms_norm.pick(build.variant.tuned)

    def forward(
        self, update: Tensor, residual: Tensor, batch: Batch, pools: Pools, selection: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, residual = self.add_norm(update, residual, self.attention_gain, self.eps)
        update, used = self.attention(x, batch, pools, selection)
        x, residual = self.add_norm(update, residual, self.mlp_gain, self.eps)
        return self.mlp(x), residual, used


class Decoder(nn.Module):
    def __init__(self, build: Build, positions: int) -> None:
        super().__init__()
        s, weights = build.shapes, build.weights
        table = rope_table(weights.ledger, s, positions)
        self.embedding = weights.plain([("model.embed_tokens.weight", s.vocab)], s.hidden)
        self.blocks = nn.ModuleList(Block(build, layer, table) for layer in range(s.layers))
        self.gain = weights.vector("model.norm.weight", s.hidden)
        self.head = self.embedding if s.tied_head else weights.plain([("lm_head.weight", s.vocab)], s.hidden)
        self.eps = s.eps
        self.add_norm, self.linear = add_rms_norm.pick(build.variant.tuned), linear.pick(build.variant.tuned)

    def forward(self, batch: Batch, pools: Pools) -> Tensor:
        """Write the rows' keys to the caches, and return their normalized final states [rows, hidden]."""
        update = self.embedding[batch.tokens]
        residual, selection = torch.zeros_like(update), None
        for block in self.blocks:
            update, residual, selection = block(update, residual, batch, pools, selection)
        return self.add_norm(update, residual, self.gain, self.eps)[0]

    def logits(self, states: Tensor) -> Tensor:
        return self.linear(states, None, self.head, None, torch.float32)
