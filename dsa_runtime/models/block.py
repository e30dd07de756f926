"""One layer: attention or a recurrence, then a dense MLP or experts."""

from typing import Any

from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.kda import Kda
from dsa_runtime.models.mlp import Mlp, Moe
from dsa_runtime.models.parts import Build, Norm, SublayerInput
from dsa_runtime.models.residual import Entry, HyperConnection


class Block(nn.Module):
    def __init__(self, build: Build, layer: int, table: Tensor) -> None:
        super().__init__()
        s, name, is_mtp = build.shapes, build.layer(layer), layer in build.shapes.mtp_layers

        def entry(norm: str, connection: str) -> Entry:
            own = Norm(build, f"{name}.{norm}", s.hidden)
            return own if s.hyper is None or is_mtp else HyperConnection(build, f"{name}.{connection}", own)

        self.attention_entry = entry("input_layernorm", "hc_attn")
        self.attention = Kda(build, layer) if layer in s.recurrent_layers else Attention(build, layer, table)
        self.mlp_entry = entry("post_attention_layernorm", "hc_ffn")
        has_experts = is_mtp or s.has_experts[layer]
        self.mlp = Moe(build, f"{name}.mlp") if has_experts else Mlp(build, f"{name}.mlp", s.dense_width)

    def forward(
        self, entered: SublayerInput, batch: Batch, kv_cache: KvCache, selection: Tensor | None
    ) -> tuple[Tensor, Any, Tensor]:
        """From what `attention_entry` made: this rank's share of the MLP's output, the residual and the selection."""
        share, selection = self.attention(entered.hidden, entered.operand, batch, kv_cache, selection)
        hidden, operand, residual = self.mlp_entry.of_sum(share, entered.residual)
        return self.mlp(hidden, operand), residual, selection
