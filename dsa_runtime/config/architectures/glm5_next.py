"""GLM-5.3-Flash: KDA layers between sparse MLA layers without RoPE, pooled index keys, and hyper-connections.

Its config.json also describes a vision tower, so the language model's keys are under `text_config`.
"""

from typing import Annotated

from dsa_runtime.config.architectures import common
from dsa_runtime.config.architectures.quantization import parse_quantization
from dsa_runtime.config.architectures.reader import ConfigReader, Positive, require_consistent
from dsa_runtime.config.layers import (
    AttentionSpec,
    HyperConnectionSpec,
    KdaSpec,
    LayerSpec,
    MlaSpec,
    PooledIndexerSpec,
    RopeSpec,
)
from dsa_runtime.config.schema import Between, Count, check
from dsa_runtime.config.shapes import Shapes, Storage
from dsa_runtime.errors import DsaError

REQUIRED_SWITCHES = "index_kpool_always_select_tail", "index_kpool_compress", "mhc", "mla_use_nope"
IS_RECURRENT = {
    "linear_attention": True,
    "deepseek_sparse_attention": False,
    "full_attention": False,
    "indexed_attention": False,
}
NO_ROPE = RopeSpec(theta=1.0, yarn=None)


def parse(outer: ConfigReader) -> Shapes:
    config = ConfigReader({**outer.values, **outer.get("text_config", dict)}, "text_config.")
    for key in REQUIRED_SWITCHES:
        if not config.get(key, bool, True):
            raise DsaError(f"config.json: text_config.{key} is false, which is not supported.")
    common.refuse_unsupported_switches(config)
    rope = config.get("qk_rope_head_dim", Annotated[int, Between(0, 0)])
    mla = common.parse_mla(config, rope, NO_ROPE, _parse_indexer(config))
    moe = common.parse_moe(config, config.get("swiglu_limit", Positive))
    layers = common.stack_layers(
        attentions=_attention_by_layer(config, mla),
        mlps=common.mlp_by_layer(config, moe),
        residual=_parse_hyper_connections(config),
    )
    storage = _parse_storage(outer, config, layers)
    return common.assemble("glm5_next", config, storage, layers, common.parse_mtp(config, mla, moe))


def _parse_indexer(config: ConfigReader) -> PooledIndexerSpec:
    plain = common.parse_indexer(config, interleaved_by_default=False)
    pool = config.get("index_kpool")
    require_consistent(64 % pool == 0 and plain.top_k % pool == 0, "index_kpool must divide 64 and index_topk")
    return PooledIndexerSpec(plain.heads, plain.dim, plain.top_k, plain.interleaved, pool)


def _attention_by_layer(config: ConfigReader, mla: MlaSpec) -> list[AttentionSpec]:
    is_recurrent = config.per_layer("layer_types", common.layer_count(config), IS_RECURRENT)
    if is_recurrent is None:
        raise config.lacks("layer_types")
    kda = _parse_kda(config)
    pairs = zip(is_recurrent, common.mla_by_layer(config, mla), strict=True)
    return [kda if recurrent else attention for recurrent, attention in pairs]


def _parse_kda(config: ConfigReader) -> KdaSpec:
    """The published config nests these sizes. transformers also writes them flat, and lets the nested ones win."""
    nested = config.section("linear_attn_config")
    floor = nested.values.get("gate_lower_bound", config.values.get("linear_lower_bound"))
    if floor is None:
        raise DsaError("config.json gives the forget gate no lower bound, and an unbounded one is not supported.")
    return KdaSpec(
        heads=nested.get("num_heads", Count, None) or config.get("linear_num_heads"),
        dim=nested.get("head_dim", Count, None) or config.get("linear_head_dim"),
        taps=nested.get("short_conv_kernel_size", Count, None) or config.get("linear_conv_kernel_dim"),
        floor=check(f"config.json: {config.prefix}linear_lower_bound", floor, Annotated[float, Between(-100, 0)]),
    )


def _parse_hyper_connections(config: ConfigReader) -> HyperConnectionSpec:
    return HyperConnectionSpec(
        streams=config.get("hc_mult"),
        iterations=config.get("hc_sinkhorn_iters"),
        eps=config.get("hc_eps", Positive),
    )


def _parse_storage(outer: ConfigReader, config: ConfigReader, layers: tuple[LayerSpec, ...]) -> Storage:
    tied_head = outer.get("tie_word_embeddings", bool, None)
    if tied_head is None:
        tied_head = config.get("tie_word_embeddings", bool, False)
    recurrences = [f"layers.{layer.number}.self_attn" for layer in layers if isinstance(layer.attention, KdaSpec)]
    return Storage(
        prefix="model.language_model",
        tied_head=tied_head,
        quantization=parse_quantization(outer),
        float_bytes=common.float_bytes(config),
        skipped_prefixes=("model.visual.",),
        unquantized_modules=(*common.UNQUANTIZED_MODULES, "indexer", "kv_b_proj", *recurrences),
    )
