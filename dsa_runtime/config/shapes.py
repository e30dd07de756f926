"""A parsed config.json. No default stands in for a size: only switches that older configs lack have one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from dsa_runtime.config.schema import Between, Count, check
from dsa_runtime.errors import DsaError

Natural = Annotated[int, Between(0)]
Positive = Annotated[float, Between(1e-30)]
MODEL_TYPES = "glm_moe_dsa", "deepseek_v32", "glm5_next"
REQUIRED: Any = object()


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    amplitude: float  # multiplies cos and sin
    softmax_factor: float


@dataclass(frozen=True)
class KdaShapes:
    layers: frozenset[int]
    heads: int
    dim: int
    taps: int  # of the convolution
    floor: float  # of a step's log decay

    @property
    def inputs(self) -> int:
        """The values that determine a row's step."""
        return self.heads * (4 * self.dim + 1)


@dataclass(frozen=True)
class HyperShapes:
    streams: int
    iterations: int
    eps: float


@dataclass(frozen=True)
class DrafterShapes:
    """A DSpark drafter's, from its own config.json."""

    taps: tuple[int, ...]  # the model's layers whose outputs it reads
    vocab: int  # all of it, also in a rank's share
    heads: int
    key_heads: int
    dim: int
    width: int  # of the MLPs
    eps: float
    theta: float
    yarn: Yarn | None
    slides: tuple[bool, ...]  # for each layer, whether it sees only the last `window` positions
    window: int
    causal: tuple[bool, ...]  # for each layer, within the block
    block: int
    mask_token: int
    rank: int  # of the Markov head
    temperatures: tuple[float, ...] | None  # of the confidences, by position
    logprob_weight: float  # in a confidence, of the draft's own logprob against the head's

    @property
    def token_values(self) -> int:
        """That a layer keeps of a token."""
        return 2 * self.key_heads * self.dim


@dataclass(frozen=True)
class Shapes:
    model_type: str
    prefix: str  # of the decoder's tensors
    vocab: int
    hidden: int
    max_positions: int
    eps: float
    tied_head: bool
    fp8: bool
    float_bytes: int  # of a stored value that is not FP8
    eos_tokens: tuple[int, ...]
    mtp_layers: range  # the numbers under which a checkpoint may store them
    share_draft_index: bool  # later draft steps reuse the first one's selection
    # Attention
    heads: int
    query_rank: int
    latent: int
    nope: int
    rope: int
    value: int
    theta: float
    yarn: Yarn | None
    interleaved: bool
    # Indexer
    owns_indexer: tuple[bool, ...]
    index_heads: int
    index_dim: int
    index_topk: int
    index_interleaved: bool
    index_pool: int  # the tokens that share an index key
    # MLPs
    has_experts: tuple[bool, ...]
    dense_width: int
    expert_width: int
    experts: int
    held_experts: range  # all of them, but in a rank's share
    shared_width: int  # of the shared experts together
    experts_per_token: int
    expert_groups: int
    top_groups: int
    normalize_routes: bool
    route_scale: float
    swiglu_limit: float
    kda: KdaShapes | None
    hyper: HyperShapes | None
    uses_mtp: bool = False  # the first MTP layer is loaded, and has caches
    drafter: DrafterShapes | None = None

    @property
    def layers(self) -> int:
        return len(self.owns_indexer)

    @property
    def recurrent_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if self.kda is not None and layer in self.kda.layers]

    @property
    def cached_layers(self) -> dict[int, bool]:
        """The attention layers that run, by number, and whether each owns an indexer."""
        recurrent = () if self.kda is None else self.kda.layers
        own = {layer: owns for layer, owns in enumerate(self.owns_indexer) if layer not in recurrent}
        return own | ({self.mtp_layers.start: True} if self.uses_mtp else {})

    @property
    def selection_width(self) -> int:
        """The most keys that a row attends to. A pooled indexer adds the open pool's."""
        return self.index_topk + self.index_pool - 1

    @property
    def softmax_scale(self) -> float:
        return (self.nope + self.rope) ** -0.5 * (self.yarn.softmax_factor if self.yarn else 1.0)

    def first_layers(self, count: int) -> "Shapes":
        if count > self.layers:
            raise DsaError(f"model.layers is {count}, but the model has only {self.layers}.")
        if not any(self.owns_indexer[:count]):
            raise DsaError(f"model.layers must be at least {self.owns_indexer.index(True) + 1}, for one that attends.")
        return replace(self, owns_indexer=self.owns_indexer[:count], has_experts=self.has_experts[:count])


class Keys:
    """Typed access to one level of a config.json, where null means absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values, self.prefix = values, prefix

    def __call__(self, key: str, kind: Any = Count, default: Any = REQUIRED) -> Any:
        if self.values.get(key) is not None:
            return check(f"config.json: {self.prefix}{key}", self.values[key], kind)
        if default is REQUIRED:
            raise DsaError(f"config.json lacks {self.prefix}{key}. Restore the file that came with the weights.")
        return default


def token_ids(name: str, value: object) -> tuple[int, ...]:
    """An `eos_token_id`, which is absent, one id or a list."""
    return check(name, [] if value is None else value if isinstance(value, list) else [value], tuple[Natural, ...])


def parse_shapes(config: Mapping[str, Any]) -> Shapes:
    get = Keys(config)
    model_type = get("model_type", str)
    if model_type not in MODEL_TYPES:
        raise DsaError(f"config.json: model_type {model_type} is not supported; {', '.join(MODEL_TYPES)} are.")
    fp8, tied = is_fp8(get), get("tie_word_embeddings", bool, None)
    if hybrid := model_type == "glm5_next":
        get = Keys(config := {**config, **get("text_config", dict)}, "text_config.")
        for key in ("index_kpool_always_select_tail", "index_kpool_compress", "mhc", "mla_use_nope"):
            if not get(key, bool, True):
                raise DsaError(f"config.json: text_config.{key} is false, which is not supported.")
    get("hidden_act", Literal["silu", "swish"], None)
    get("scoring_func", Literal["sigmoid"], None)
    get("topk_method", Literal["noaux_tc"], None)
    for key in ("attention_bias", "mlp_bias"):
        if get(key, bool, False):
            raise DsaError(f"config.json: {key} is true, and projections with a bias are not supported.")
    layers = get("num_hidden_layers", Annotated[int, Between(1, 4096)])
    theta, yarn = (1.0, None) if hybrid else parse_rope(get)
    kda = _kda(get, layers) if hybrid else None
    experts = get("num_experts", Count, None) or get("num_local_experts", Count, None) or get("n_routed_experts")
    shapes = Shapes(
        model_type=model_type,
        prefix="model.language_model" if hybrid else "model",
        vocab=get("vocab_size"),
        hidden=get("hidden_size"),
        max_positions=get("max_position_embeddings"),
        eps=get("rms_norm_eps", Positive),
        tied_head=get("tie_word_embeddings", bool, False) if tied is None else tied,
        fp8=fp8,
        float_bytes=4 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 2,
        eos_tokens=token_ids("config.json: eos_token_id", config.get("eos_token_id")),
        mtp_layers=range(layers, layers + get("num_nextn_predict_layers", Natural, 1)),
        share_draft_index=get("index_share_for_mtp_iteration", bool, False),
        heads=get("num_attention_heads"),
        query_rank=get("q_lora_rank"),
        latent=get("kv_lora_rank"),
        nope=get("qk_nope_head_dim"),
        rope=get("qk_rope_head_dim", Annotated[int, Between(0, 0)] if hybrid else Count),
        value=get("v_head_dim"),
        theta=theta,
        yarn=yarn,
        interleaved=get("rope_interleave", bool, True),
        owns_indexer=tuple(
            owns and not (kda and n in kda.layers) for n, owns in enumerate(_indexer_owners(get, layers))
        ),
        index_heads=get("index_n_heads"),
        index_dim=get("index_head_dim"),
        index_topk=get("index_topk"),
        index_interleaved=get("indexer_rope_interleave", bool, model_type == "glm_moe_dsa"),
        index_pool=get("index_kpool") if hybrid else 1,
        has_experts=_expert_layers(get, layers),
        dense_width=get("intermediate_size"),
        expert_width=get("moe_intermediate_size"),
        experts=experts,
        held_experts=range(experts),
        shared_width=get("n_shared_experts", Natural) * get("moe_intermediate_size"),
        experts_per_token=get("num_experts_per_tok"),
        expert_groups=get("n_group"),
        top_groups=get("topk_group"),
        normalize_routes=get("norm_topk_prob", bool),
        route_scale=get("routed_scaling_factor", float),
        swiglu_limit=get("swiglu_limit", Positive) if hybrid else math.inf,
        kda=kda,
        hyper=HyperShapes(get("hc_mult"), get("hc_sinkhorn_iters"), get("hc_eps", Positive)) if hybrid else None,
    )
    _check_consistent(shapes)
    return shapes


def _check_consistent(s: Shapes) -> None:
    group = s.experts // s.expert_groups
    for holds, rule in (
        (next(iter(s.cached_layers.values()), False), "the first layer that attends must own an indexer"),
        (64 % s.index_pool == 0 and s.index_topk % s.index_pool == 0, "index_kpool must divide 64 and index_topk"),
        (s.rope % 2 == 0 and s.rope <= s.index_dim, "qk_rope_head_dim must be even and at most index_head_dim"),
        (s.experts % s.expert_groups == 0, "n_group must divide n_routed_experts"),
        (s.top_groups <= s.expert_groups, "topk_group must be at most n_group"),
        (s.top_groups == s.expert_groups or group >= 2, "each of the n_group groups needs two experts"),
        (s.experts_per_token <= s.top_groups * group, "topk_group groups must hold num_experts_per_tok experts"),
    ):
        if not holds:
            raise DsaError(f"config.json is inconsistent: {rule}.")


def is_fp8(get: Keys) -> bool:
    if not (values := get("quantization_config", dict, None)):
        return False
    supported = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    for key, wanted in supported.items():
        found = values.get(key, wanted if key in ("fmt", "activation_scheme") else None)
        if found != wanted:
            raise DsaError(
                f"Unsupported quantization: quantization_config.{key} is {found!r}, not {wanted!r}. "
                "Use a checkpoint in BF16, or in FP8 with 128 x 128 block scales."
            )
    return True


def parse_rope(get: Keys) -> tuple[float, Yarn | None]:
    # Older configs say rope_scaling and keep theta outside it. Where both stand, transformers lets rope_scaling win.
    key = "rope_scaling" if get("rope_scaling", dict, None) else "rope_parameters"
    rope = Keys(get(key, dict, {}), f"{key}.")
    theta = rope("rope_theta", Positive, None) or get("rope_parameters", dict, {}).get("rope_theta")
    theta = check("config.json: rope_theta", theta or get("rope_theta", Positive), Positive)
    kinds = Literal["default", "yarn"]
    if rope("partial_rotary_factor", float, 1.0) != 1.0:
        raise DsaError(f"config.json: {key}.partial_rotary_factor is not supported.")
    if (rope("rope_type", kinds, None) or rope("type", kinds, None)) != "yarn":
        if rope("factor", Positive, 1.0) != 1.0:
            raise DsaError(f"config.json: {key} has a factor, but its rope_type is not yarn.")
        return theta, None
    original = rope("original_max_position_embeddings", Count, None) or get("max_position_embeddings")
    factor = rope("factor", Positive)

    def magnitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    mscale, all_dims = rope("mscale", float, 0), rope("mscale_all_dim", float, 0)
    amplitude = magnitude(mscale) / magnitude(all_dims) if mscale and all_dims else magnitude(1)
    return theta, Yarn(
        factor=factor,
        original_positions=original,
        beta_fast=rope("beta_fast", Positive, 32.0),
        beta_slow=rope("beta_slow", Positive, 1.0),
        truncate=rope("truncate", bool, True),
        amplitude=rope("attention_factor", float, amplitude),
        softmax_factor=magnitude(all_dims) ** 2,
    )


def per_layer(get: Keys, key: str, layers: int, meanings: dict[str, bool]) -> tuple[bool, ...] | None:
    if (kinds := get.values.get(key)) is None:
        return None
    known = isinstance(kinds, list | str) and all(isinstance(kind, str) and kind in meanings for kind in kinds)
    if not known or len(kinds) < layers:
        raise DsaError(f"config.json: {key} must give one of {', '.join(meanings)} for each of the {layers} layers.")
    return tuple(meanings[kind] for kind in kinds[:layers])


def _kda(get: Keys, layers: int) -> KdaShapes:
    """The published config nests these sizes. transformers also writes them flat, and lets the nested ones win."""
    nested = Keys(get("linear_attn_config", dict, {}), f"{get.prefix}linear_attn_config.")
    attends = dict.fromkeys(("deepseek_sparse_attention", "full_attention", "indexed_attention"), False)
    kinds = per_layer(get, "layer_types", layers, {"linear_attention": True} | attends) or get("layer_types")
    if (floor := nested.values.get("gate_lower_bound", get.values.get("linear_lower_bound"))) is None:
        raise DsaError("config.json gives the forget gate no lower bound, and an unbounded one is not supported.")
    return KdaShapes(
        layers=frozenset(layer for layer, recurs in enumerate(kinds) if recurs),
        heads=nested("num_heads", Count, None) or get("linear_num_heads"),
        dim=nested("head_dim", Count, None) or get("linear_head_dim"),
        taps=nested("short_conv_kernel_size", Count, None) or get("linear_conv_kernel_dim"),
        floor=check(f"config.json: {get.prefix}linear_lower_bound", floor, Annotated[float, Between(-100, 0)]),
    )


def _indexer_owners(get: Keys, layers: int) -> tuple[bool, ...]:
    meanings = {"full": True, "shared": False, "F": True, "S": False}
    period, offset = max(get("index_topk_freq", Natural, 1), 1), get("index_skip_topk_offset", int, 2)
    return (
        per_layer(get, "indexer_types", layers, meanings)
        or per_layer(get, "index_topk_pattern", layers, meanings)
        or tuple(max(layer - offset + 1, 0) % period == 0 for layer in range(layers))
    )


def _expert_layers(get: Keys, layers: int) -> tuple[bool, ...]:
    if listed := per_layer(get, "mlp_layer_types", layers, {"dense": False, "sparse": True}):
        return listed
    first, period = get("first_k_dense_replace", Natural), get("moe_layer_freq", Count, 1)
    return tuple(layer >= first and layer % period == 0 for layer in range(layers))
