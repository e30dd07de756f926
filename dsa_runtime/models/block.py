"""One layer: attention, then a dense MLP or experts."""

from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.pools import Pools
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.mlp import Mlp, Moe
from dsa_runtime.models.parts import Build, Norm


class Block(nn.Module):
    """Each residual addition is left to the next norm, which fuses it."""

    def __init__(self, build: Build, layer: int, table: Tensor, has_experts: bool) -> None:
        super().__init__()
        s, name = build.shapes, f"model.layers.{layer}"
        self.attention_norm = Norm(build, f"{name}.input_layernorm", s.hidden)
        self.attention = Attention(build, layer, table)
        self.mlp_norm = Norm(build, f"{name}.post_attention_layernorm", s.hidden)
        self.mlp = Moe(build, f"{name}.mlp") if has_experts else Mlp(build, f"{name}.mlp", s.dense_width)

    def forward(
        self, update: Tensor, residual: Tensor, batch: Batch, pools: Pools, selection: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, made, residual = self.attention_norm.of_sum(update, residual)
        update, used = self.attention(x, made, batch, pools, selection)
        x, made, residual = self.mlp_norm.of_sum(update, residual)
        return self.mlp(x, made), residual, used
