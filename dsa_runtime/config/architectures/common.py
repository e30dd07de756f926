"""The parts of a config.json that the architectures spell alike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from dsa_runtime.config.architectures.quantization import parse_quantization
from dsa_runtime.config.architectures.reader import ConfigReader, Natural, Positive, require_consistent, token_ids
from dsa_runtime.config.layers import (
    AttentionSpec,
    DenseMlpSpec,
    IndexerSpec,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    MoeSpec,
    PlainResidualSpec,
    ResidualSpec,
    RopeSpec,
)
from dsa_runtime.config.schema import Between, Count
from dsa_runtime.config.shapes import MtpShapes, Shapes, Storage
from dsa_runtime.errors import DsaError

UNQUANTIZED_MODULES = "weights_proj", "eh_proj"


def refuse_unsupported_switches(config: ConfigReader) -> None:
    config.get("hidden_act", Literal["silu", "swish"], None)
    config.get("scoring_func", Literal["sigmoid"], None)
    config.get("topk_method", Literal["noaux_tc"], None)
    for key in ("attention_bias", "mlp_bias"):
        if config.get(key, bool, False):
            raise DsaError(f"config.json: {key} is true, and projections with a bias are not supported.")


def layer_count(config: ConfigReader) -> int:
    return config.get("num_hidden_layers", Annotated[int, Between(1, 4096)])


def parse_storage(config: ConfigReader) -> Storage:
    """That of a checkpoint which holds a language model and nothing else."""
    return Storage(
        prefix="model",
        tied_head=config.get("tie_word_embeddings", bool, False),
        quantization=parse_quantization(config),
        float_bytes=float_bytes(config),
        skipped_prefixes=(),
        unquantized_modules=UNQUANTIZED_MODULES,
    )


def float_bytes(config: ConfigReader) -> int:
    dtypes = config.values.get("dtype"), config.values.get("torch_dtype")
    return 4 if "float32" in dtypes else 2


def parse_indexer(config: ConfigReader, interleaved_by_default: bool) -> IndexerSpec:
    return IndexerSpec(
        heads=config.get("index_n_heads"),
        dim=config.get("index_head_dim"),
        top_k=config.get("index_topk"),
        interleaved=config.get("indexer_rope_interleave", bool, interleaved_by_default),
    )


def parse_mla(config: ConfigReader, rope: int, rotary: RopeSpec, indexer: IndexerSpec) -> MlaSpec:
    require_consistent(
        rope % 2 == 0 and rope <= indexer.dim, "qk_rope_head_dim must be even and at most index_head_dim"
    )
    return MlaSpec(
        heads=config.get("num_attention_heads"),
        query_rank=config.get("q_lora_rank"),
        latent=config.get("kv_lora_rank"),
        nope=config.get("qk_nope_head_dim"),
        rope=rope,
        value=config.get("v_head_dim"),
        rotary=rotary,
        interleaved=config.get("rope_interleave", bool, True),
        indexer=indexer,
    )


def mla_by_layer(config: ConfigReader, mla: MlaSpec) -> list[MlaSpec]:
    """`mla` for every layer, without its indexer in those that reuse a selection."""
    layers = layer_count(config)
    meanings = {"full": True, "shared": False, "F": True, "S": False}
    period = max(config.get("index_topk_freq", Natural, 1), 1)
    offset = config.get("index_skip_topk_offset", int, 2)
    owns_indexer = (
        config.per_layer("indexer_types", layers, meanings)
        or config.per_layer("index_topk_pattern", layers, meanings)
        or [max(layer - offset + 1, 0) % period == 0 for layer in range(layers)]
    )
    return [mla if owns else replace(mla, indexer=None) for owns in owns_indexer]


def parse_moe(config: ConfigReader, swiglu_limit: float = math.inf) -> MoeSpec:
    experts = (
        config.get("num_experts", Count, None)
        or config.get("num_local_experts", Count, None)
        or config.get("n_routed_experts")
    )
    expert_width = config.get("moe_intermediate_size")
    moe = MoeSpec(
        experts=experts,
        held_experts=range(experts),
        expert_width=expert_width,
        shared_width=config.get("n_shared_experts", Natural) * expert_width,
        experts_per_token=config.get("num_experts_per_tok"),
        groups=config.get("n_group"),
        top_groups=config.get("topk_group"),
        normalize_routes=config.get("norm_topk_prob", bool),
        route_scale=config.get("routed_scaling_factor", float),
        swiglu_limit=swiglu_limit,
    )
    group_size = experts // moe.groups
    require_consistent(experts % moe.groups == 0, "n_group must divide n_routed_experts")
    require_consistent(moe.top_groups <= moe.groups, "topk_group must be at most n_group")
    require_consistent(moe.top_groups == moe.groups or group_size >= 2, "each of the n_group groups needs two experts")
    require_consistent(
        moe.experts_per_token <= moe.top_groups * group_size, "topk_group groups must hold num_experts_per_tok experts"
    )
    return moe


def mlp_by_layer(config: ConfigReader, moe: MoeSpec) -> list[MlpSpec]:
    """`moe` or a dense MLP for every layer."""
    layers = layer_count(config)
    dense = DenseMlpSpec(config.get("intermediate_size"), moe.swiglu_limit)
    has_experts = config.per_layer("mlp_layer_types", layers, {"dense": False, "sparse": True})
    if has_experts is None:
        first = config.get("first_k_dense_replace", Natural)
        period = config.get("moe_layer_freq", Count, 1)
        has_experts = tuple(layer >= first and layer % period == 0 for layer in range(layers))
    return [moe if sparse else dense for sparse in has_experts]


def stack_layers(
    attentions: Sequence[AttentionSpec], mlps: Sequence[MlpSpec], residual: ResidualSpec
) -> tuple[LayerSpec, ...]:
    attending = [attention for attention in attentions if isinstance(attention, MlaSpec)]
    require_consistent(
        bool(attending) and attending[0].indexer is not None, "the first layer that attends must own an indexer"
    )
    pairs = zip(attentions, mlps, strict=True)
    return tuple(LayerSpec(number, attention, mlp, residual) for number, (attention, mlp) in enumerate(pairs))


def parse_mtp(config: ConfigReader, mla: MlaSpec, moe: MoeSpec) -> MtpShapes:
    """An MTP layer has an indexer, experts and a plain residual, whatever the model's other layers have."""
    return MtpShapes(
        count=config.get("num_nextn_predict_layers", Natural, 1),
        layer=LayerSpec(layer_count(config), mla, moe, PlainResidualSpec()),
        reuses_selection=config.get("index_share_for_mtp_iteration", bool, False),
        projection_columns=range(2 * config.get("hidden_size")),
    )


def assemble(
    model_type: str, config: ConfigReader, storage: Storage, layers: tuple[LayerSpec, ...], mtp: MtpShapes
) -> Shapes:
    """Adds the sizes that belong to no layer."""
    return Shapes(
        model_type=model_type,
        vocab=config.get("vocab_size"),
        hidden=config.get("hidden_size"),
        max_positions=config.get("max_position_embeddings"),
        eps=config.get("rms_norm_eps", Positive),
        eos_tokens=token_ids("config.json: eos_token_id", config.values.get("eos_token_id")),
        storage=storage,
        stored_layers=layers,
        mtp=mtp,
        layers=len(layers),
    )
