"""A DSpark drafter's config.json. What it asks for and we have not built is refused, since it would draft badly."""

from collections.abc import Mapping
from typing import Annotated, Any

from dsa_runtime.config.schema import Between, Count
from dsa_runtime.config.shapes import DrafterShapes, Keys, Natural, Positive, Shapes, is_fp8, parse_rope, per_layer
from dsa_runtime.errors import DsaError

# Switches of the published format, and the one value of each that is built.
BUILT: dict[str, object] = {
    "markov_head_type": "vanilla",
    "attention_mode": "gqa",
    "projector_type": "dspark",
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "attention_value_scale": 1,
    **dict.fromkeys(("enable_confidence_head", "confidence_head_with_markov", "sample_from_anchor"), True),
    **dict.fromkeys(("rope_is_neox_style", "is_neox_style"), True),
    **dict.fromkeys(("attention_bias", "attention_sink_bias", "has_own_lm_head", "use_gemma_norm", "use_hc"), False),
}


def _refuse_other_formats(config: Mapping[str, Any]) -> None:
    if "speculators_config" in config or "transformer_layer_config" in config:
        raise DsaError("config.json is in the speculators format, which is not supported. Use a Qwen3DSparkModel.")
    if bundled := sorted(key for key in config if key.startswith("dspark_") and key != "dspark_config"):
        raise DsaError(f"config.json has {bundled[0]}: a drafter bundled with its model is not supported.")
    if config.get("kv_lora_rank") is not None:
        raise DsaError("config.json has kv_lora_rank: that is a model, or a drafter with MLA, which is not supported.")
    for key, built in BUILT.items():
        if config.get(key) not in (None, built):
            raise DsaError(f"config.json: {key} is {config[key]!r}, and only {built!r} is supported.")


def _refuse_other_targets(get: Keys, taps: tuple[int, ...], target: Shapes) -> None:
    layers, vocab = target.mtp_layers.start, get("vocab_size")
    if get("draft_vocab_size", Count, vocab) != vocab:
        raise DsaError("config.json: a draft_vocab_size other than vocab_size is not supported.")
    for key, found, wanted in (
        ("hidden_size", get("hidden_size"), target.hidden),
        ("vocab_size", vocab, target.vocab),
        ("num_target_layers", get("num_target_layers", Count, layers), layers),
    ):
        if found != wanted:
            raise DsaError(f"It was made for another model: its {key} is {found}, and this model needs {wanted}.")
    if not taps or max(taps) >= layers or list(taps) != sorted(set(taps)):
        raise DsaError(f"target_layer_ids must be ascending layers below {layers}, not {list(taps)}.")
    if taps[-1] >= target.layers:
        raise DsaError(f"It reads layer {taps[-1]}, so model.layers must be at least {taps[-1] + 1}.")


def parse_drafter(config: Mapping[str, Any], target: Shapes) -> DrafterShapes:
    nested = Keys(config)
    get = Keys(config := {**config, **nested("dflash_config", dict, {}), **nested("dspark_config", dict, {})})
    _refuse_other_formats(config)
    taps = get("target_layer_ids", tuple[Natural, ...])
    _refuse_other_targets(get, taps, target)
    is_fp8(get)
    layers, heads, block = (
        get("num_hidden_layers", Annotated[int, Between(1, 64)]),
        get("num_attention_heads"),
        get("block_size", Annotated[int, Between(1, 1024)]),
    )
    slides = per_layer(get, "layer_types", layers, {"sliding_attention": True, "full_attention": False})
    if not slides:  # as in transformers
        wanted = get("use_sliding_window", bool, False) and config.get("sliding_window", True)
        slides = tuple(bool(wanted) and n >= get("max_window_layers", Natural, 28) for n in range(layers))
    theta, yarn = parse_rope(get)
    shapes = DrafterShapes(
        taps=taps,
        vocab=target.vocab,
        heads=heads,
        key_heads=get("num_key_value_heads", Count, heads),
        dim=get("head_dim", Count, None) or target.hidden // heads,
        width=get("intermediate_size"),
        eps=get("rms_norm_eps", Positive),
        theta=theta,
        yarn=yarn,
        slides=slides,
        window=get("sliding_window") if any(slides) else 0,
        causal=tuple(get("is_causal", bool, sliding) for sliding in slides),
        block=block,
        mask_token=get("mask_token_id", Annotated[int, Between(0, target.vocab - 1)]),
        rank=get("markov_rank"),
        temperatures=get("confidence_temperatures", tuple[Positive, ...], None),
        logprob_weight=get("confidence_logprob_weight", Annotated[float, Between(0, 1)], 0.0),
    )
    for holds, rule in (
        (shapes.heads % shapes.key_heads == 0, "num_key_value_heads must divide num_attention_heads"),
        (shapes.dim % 2 == 0, "head_dim must be even"),
        (not any(slides) or shapes.window >= block, "sliding_window must be at least block_size"),
        (len(shapes.temperatures or range(block)) == block, "confidence_temperatures must have block_size values"),
    ):
        if not holds:
            raise DsaError(f"config.json is inconsistent: {rule}.")
    return shapes


def random_drafter(target: Shapes) -> DrafterShapes:
    """Sizes for random weights, where no config.json gives any: three layers with a window of 2,048 tokens."""
    taps = tuple(sorted({(2 * n + 1) * target.layers // 10 for n in range(5)}))
    return DrafterShapes(
        taps=taps, vocab=target.vocab, heads=64, key_heads=8, dim=128, width=2 * target.hidden, eps=1e-6, theta=1e6,
        yarn=None, slides=(True,) * 3, window=2048, causal=(False,) * 3, block=7, mask_token=0, rank=256,
        temperatures=None, logprob_weight=0.0,
    )  # fmt: skip
