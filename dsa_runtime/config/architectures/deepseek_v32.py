"""DeepSeek-V3.2: sparse MLA and experts. Its indexer's RoPE pairs the two halves, unlike its attention's."""

from dsa_runtime.config.architectures import common
from dsa_runtime.config.architectures.reader import ConfigReader
from dsa_runtime.config.architectures.rope import parse_rope
from dsa_runtime.config.layers import PlainResidualSpec
from dsa_runtime.config.shapes import Shapes


def parse(config: ConfigReader) -> Shapes:
    storage = common.parse_storage(config)
    common.refuse_unsupported_switches(config)
    indexer = common.parse_indexer(config, interleaved_by_default=False)
    mla = common.parse_mla(config, config.get("qk_rope_head_dim"), parse_rope(config), indexer)
    moe = common.parse_moe(config)
    layers = common.stack_layers(
        attentions=common.mla_by_layer(config, mla),
        mlps=common.mlp_by_layer(config, moe),
        residual=PlainResidualSpec(),
    )
    return common.assemble("deepseek_v32", config, storage, layers, common.parse_mtp(config, mla, moe))
