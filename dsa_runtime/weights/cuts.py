"""Which weights the ranks split, and along which axis. Every rank holds the whole of any other.

As in Megatron, a sublayer's first matrices are split by their rows and its last by its columns, so that each rank
computes a share of the output. `Layout.share` gives the sizes that result.
"""

from typing import assert_never

from dsa_runtime.config.layers import DenseMlpSpec, KdaSpec, LayerSpec, MlaSpec
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.parallel.layout import Cut, Layout
from dsa_runtime.weights.shards import HEAD

ROWS = 0
COLUMNS = 1
ANY_EXPERT = "*"  # stands for a routed expert's number


def model_cuts(layout: Layout, shapes: Shapes) -> dict[str, Cut]:
    """This rank's slices, by the weight's name. `shapes` are the whole model's."""
    vocabulary = layout.cut(ROWS, shapes.vocab, layout.tp)
    cuts = {shapes.storage.embedding_name: vocabulary, HEAD: vocabulary}
    for layer in shapes.running_layers:
        cuts |= _layer_cuts(layout, shapes.storage.layer_name(layer.number), layer)
    if shapes.mtp_spec is not None:
        columns = layout.share(shapes).mtp.projection_columns
        name = f"{shapes.storage.layer_name(shapes.mtp_spec.number)}.eh_proj.weight"
        cuts[name] = Cut(COLUMNS, columns.start, len(columns), len(shapes.mtp.projection_columns))
    return cuts


def mlp_cuts(layout: Layout, name: str, width: int, ranks: int) -> dict[str, Cut]:
    return {
        f"{name}.gate_proj.weight": layout.cut(ROWS, width, ranks),
        f"{name}.up_proj.weight": layout.cut(ROWS, width, ranks),
        f"{name}.down_proj.weight": layout.cut(COLUMNS, width, ranks),
    }


def _layer_cuts(layout: Layout, name: str, layer: LayerSpec) -> dict[str, Cut]:
    match layer.attention:
        case MlaSpec():
            cuts = _mla_cuts(layout, f"{name}.self_attn", layer.attention)
        case KdaSpec():
            cuts = _kda_cuts(layout, f"{name}.self_attn", layer.attention)
        case _:
            assert_never(layer.attention)
    if isinstance(layer.mlp, DenseMlpSpec):
        return cuts | mlp_cuts(layout, f"{name}.mlp", layer.mlp.width, layout.tp)
    cuts |= mlp_cuts(layout, f"{name}.mlp.shared_experts", layer.mlp.shared_width, layout.ranks)
    if not layout.whole_experts:
        cuts |= mlp_cuts(layout, f"{name}.mlp.experts.{ANY_EXPERT}", layer.mlp.expert_width, layout.ranks)
    return cuts


def _mla_cuts(layout: Layout, name: str, mla: MlaSpec) -> dict[str, Cut]:
    return {
        f"{name}.q_b_proj.weight": layout.cut(ROWS, mla.heads * (mla.nope + mla.rope), layout.tp),
        f"{name}.kv_b_proj.weight": layout.cut(ROWS, mla.heads * (mla.nope + mla.value), layout.tp),
        f"{name}.o_proj.weight": layout.cut(COLUMNS, mla.heads * mla.value, layout.tp),
    }


def _kda_cuts(layout: Layout, name: str, kda: KdaSpec) -> dict[str, Cut]:
    by_channel = layout.cut(ROWS, kda.heads * kda.dim, layout.tp)
    by_head = layout.cut(ROWS, kda.heads, layout.tp)
    modules = "q_proj", "k_proj", "v_proj", "f_b_proj", "g_b_proj", "q_conv1d", "k_conv1d", "v_conv1d"
    return {
        **{f"{name}.{module}.weight": by_channel for module in modules},
        f"{name}.dt_bias": by_channel,
        f"{name}.b_proj.weight": by_head,
        f"{name}.A_log": by_head,
        f"{name}.o_proj.weight": layout.cut(COLUMNS, kda.heads * kda.dim, layout.tp),
    }
