"""A DSpark drafter's config.json. What it asks for and we have not built is refused, since it would draft badly."""

from collections.abc import Mapping
from typing import Annotated, Any

from dsa_runtime.config.architectures.quantization import parse_quantization
from dsa_runtime.config.architectures.reader import ConfigReader, Natural, Positive, require_consistent
from dsa_runtime.config.architectures.rope import parse_rope
from dsa_runtime.config.architectures.speculators import from_speculators, is_speculators_format
from dsa_runtime.config.dspark import DrafterShapes
from dsa_runtime.config.layers import RopeSpec
from dsa_runtime.config.schema import Between, Count
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError

# Switches of the published format, and the one value of each that is supported.
SUPPORTED: dict[str, object] = {
    "markov_head_type": "vanilla",
    "attention_mode": "gqa",
    "projector_type": "dspark",
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "attention_value_scale": 1,
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
    "rope_is_neox_style": True,
    "is_neox_style": True,
    "attention_bias": False,
    "attention_sink_bias": False,
    "has_own_lm_head": False,
    "use_gemma_norm": False,
    "use_hc": False,
}


def parse_drafter(values: Mapping[str, Any], target: Shapes) -> DrafterShapes:
    """Refuses a drafter that was not made for the `target` model."""
    if is_speculators_format(values):
        values = from_speculators(values)
    outer = ConfigReader(values)
    config = ConfigReader({**values, **outer.get("dflash_config", dict, {}), **outer.get("dspark_config", dict, {})})
    _refuse_other_formats(config.values)
    taps = config.get("target_layer_ids", tuple[Natural, ...])
    _refuse_other_targets(config, taps, target)
    parse_quantization(config)  # only to refuse: a drafter's tensors themselves say which are quantized
    heads = config.get("num_attention_heads")
    slides = _sliding_layers(config)
    first_draft_row = 0 if config.get("sample_from_anchor", bool, True) else 1
    block_rows = config.get("block_size", Annotated[int, Between(1 + first_draft_row, 1024)])
    drafter = DrafterShapes(
        taps=taps,
        vocab=target.vocab,
        heads=heads,
        key_heads=config.get("num_key_value_heads", Count, heads),
        dim=config.get("head_dim", Count, None) or target.hidden // heads,
        width=config.get("intermediate_size"),
        eps=config.get("rms_norm_eps", Positive),
        rotary=parse_rope(config),
        slides=slides,
        window=config.get("sliding_window") if any(slides) else 0,
        causal=tuple(config.get("is_causal", bool, sliding) for sliding in slides),
        block=block_rows - first_draft_row,
        first_draft_row=first_draft_row,
        mask_token=config.get("mask_token_id", Annotated[int, Between(0, target.vocab - 1)]),
        rank=config.get("markov_rank"),
        temperatures=config.get("confidence_temperatures", tuple[Positive, ...], None),
        logprob_weight=config.get("confidence_logprob_weight", Annotated[float, Between(0, 1)], 0.0),
    )
    require_consistent(heads % drafter.key_heads == 0, "num_key_value_heads must divide num_attention_heads")
    require_consistent(drafter.dim % 2 == 0, "head_dim must be even")
    if any(slides):
        require_consistent(drafter.window >= block_rows, "sliding_window must be at least block_size")
    if drafter.temperatures:
        require_consistent(
            len(drafter.temperatures) == drafter.block, "confidence_temperatures must have a value for each draft"
        )
    return drafter


def random_drafter(target: Shapes) -> DrafterShapes:
    """Sizes for random weights, where no config.json gives any: three layers with a sliding window."""
    evenly_spread = {tenths * target.layers // 10 for tenths in (1, 3, 5, 7, 9)}
    return DrafterShapes(
        taps=tuple(sorted(evenly_spread)),
        vocab=target.vocab,
        heads=64,
        key_heads=8,
        dim=128,
        width=2 * target.hidden,
        eps=1e-6,
        rotary=RopeSpec(theta=1e6, yarn=None),
        slides=(True, True, True),
        window=2048,
        causal=(False, False, False),
        block=7,
        first_draft_row=0,
        mask_token=0,
        rank=256,
        temperatures=None,
        logprob_weight=0.0,
    )


def _sliding_layers(config: ConfigReader) -> tuple[bool, ...]:
    """For each layer, whether it has the sliding window. The rules are those of transformers."""
    layers = config.get("num_hidden_layers", Annotated[int, Between(1, 64)])
    listed = config.per_layer("layer_types", layers, {"sliding_attention": True, "full_attention": False})
    if listed is not None:
        return listed
    if not config.get("use_sliding_window", bool, False) or not config.values.get("sliding_window", True):
        return (False,) * layers
    first = config.get("max_window_layers", Natural, 28)
    return tuple(layer >= first for layer in range(layers))


def _refuse_other_formats(values: Mapping[str, Any]) -> None:
    if bundled := sorted(key for key in values if key.startswith("dspark_") and key != "dspark_config"):
        raise DsaError(f"config.json has {bundled[0]}: a drafter bundled with its model is not supported.")
    if values.get("kv_lora_rank") is not None:
        raise DsaError("config.json has kv_lora_rank: that is a model, or a drafter with MLA, which is not supported.")
    for key, supported in SUPPORTED.items():
        if values.get(key) not in (None, supported):
            raise DsaError(f"config.json: {key} is {values[key]!r}, and only {supported!r} is supported.")


def _refuse_other_targets(config: ConfigReader, taps: tuple[int, ...], target: Shapes) -> None:
    def require_equal(key: str, found: int, needed: int) -> None:
        if found != needed:
            raise DsaError(f"It was made for another model: its {key} is {found}, and this model needs {needed}.")

    layers = len(target.stored_layers)
    vocab = config.get("vocab_size")
    if config.get("draft_vocab_size", Count, vocab) != vocab:
        raise DsaError("config.json: a draft_vocab_size other than vocab_size is not supported.")
    require_equal("hidden_size", config.get("hidden_size"), target.hidden)
    require_equal("vocab_size", vocab, target.vocab)
    require_equal("num_target_layers", config.get("num_target_layers", Count, layers), layers)
    if not taps or max(taps) >= layers or list(taps) != sorted(set(taps)):
        raise DsaError(f"target_layer_ids must be ascending layers below {layers}, not {list(taps)}.")
    if taps[-1] >= target.layers:
        raise DsaError(f"It reads layer {taps[-1]}, so model.layers must be at least {taps[-1] + 1}.")
