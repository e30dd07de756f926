"""One layer: attention, then a dense MLP or experts."""

from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.pools import Pools
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.mlp import Mlp, Moe
from dsa_runtime.models.parts import Build
from dsa_runtime.ops.rowwise import add_rms_norm


class Block(nn.Module):
    """Each residual addition is left to the next norm, which fuses it."""

    def __init__(self, build: Build, layer: int, table: Tensor, has_experts: bool) -> None:
        super().__init__()
        s, name = build.shapes, f"model.layers.{layer}"
        self.attention_gain = build.weights.vector(f"{name}.input_layernorm.weight", s.hidden)
        self.attention = Attention(build, layer, table)
        self.mlp_gain = build.weights.vector(f"{name}.post_attention_layernorm.weight", s.hidden)
        self.mlp = Moe(build, f"{name}.mlp") if has_experts else Mlp(build, f"{name}.mlp", s.dense_width)
        self.eps, self.add_norm = s.eps, add_rms_norm.pick(build.variant.tuned)

    def forward(
        self, update: Tensor, residual: Tensor, batch: Batch, pools: Pools, selection: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, residual = self.add_norm(update, residual, self.attention_gain, self.eps)
        update, used = self.attention(x, batch, pools, selection)
        x, residual = self.add_norm(update, residual, self.mlp_gain, self.eps)
        return self.mlp(x), residual, used
