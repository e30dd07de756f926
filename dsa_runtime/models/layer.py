"""One decoder layer, built from its spec."""

from typing import Any, assert_never

from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.config.layers import KdaSpec, LayerSpec, MlaSpec, MoeSpec
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.kda import Kda
from dsa_runtime.models.mlp import Mlp, Moe, RowByRowMoe
from dsa_runtime.models.parts import Build, SublayerInput
from dsa_runtime.models.residual import sublayer_norm
from dsa_runtime.models.selection import Selection


class DecoderLayer(nn.Module):
    """Attention or a recurrence, then a dense MLP or experts.

    The caller applies `attention_norm`, since that also completes the output of the layer before (see residual.py).
    """

    def __init__(self, build: Build, spec: LayerSpec, rope_table: Tensor) -> None:
        super().__init__()
        name = build.layer_name(spec.number)
        self.has_indexer = spec.indexer is not None
        self.attention_norm = sublayer_norm(build, spec.residual, f"{name}.input_layernorm", f"{name}.hc_attn")
        self.attention = _build_attention(build, spec, rope_table)
        self.mlp_norm = sublayer_norm(build, spec.residual, f"{name}.post_attention_layernorm", f"{name}.hc_ffn")
        self.mlp = _build_mlp(build, spec)

    def forward(
        self, normed: SublayerInput, batch: Batch, kv_cache: KvCache, selection: Selection | None
    ) -> tuple[Tensor, Any, Selection]:
        """Returns this rank's share of the MLP's output, the residual, and the selection that attention used."""
        share, selection = self.attention(normed.hidden, normed.quantized, batch, kv_cache, selection)
        hidden, quantized, residual = self.mlp_norm.of_sum(share, normed.residual)
        return self.mlp(hidden, quantized, batch), residual, selection


def _build_attention(build: Build, spec: LayerSpec, rope_table: Tensor) -> Attention | Kda:
    match spec.attention:
        case MlaSpec():
            return Attention(build, spec.attention, spec.number, rope_table)
        case KdaSpec():
            return Kda(build, spec.attention, spec.number)
        case _:
            assert_never(spec.attention)


def _build_mlp(build: Build, spec: LayerSpec) -> Mlp | Moe:
    name = f"{build.layer_name(spec.number)}.mlp"
    if not isinstance(spec.mlp, MoeSpec):
        return Mlp(build, spec.mlp, name)
    if build.communicator.dp is not None and build.variant.runs_row_by_row:
        return RowByRowMoe(build, spec.mlp, name)
    return Moe(build, spec.mlp, name)
