"""Rewrites the config.json of a DSpark drafter that the speculators library saved, as that of a Qwen3DSparkModel."""

from collections.abc import Mapping
from typing import Any, Literal

from dsa_runtime.config.architectures.reader import ConfigReader, Natural
from dsa_runtime.config.schema import Count
from dsa_runtime.errors import DsaError

LAYERS = "transformer_layer_config"


def is_speculators_format(values: Mapping[str, Any]) -> bool:
    return "speculators_config" in values or LAYERS in values


def from_speculators(values: Mapping[str, Any]) -> dict[str, Any]:
    outer = ConfigReader(values)
    outer.get("speculators_model_type", Literal["dspark"])
    rewritten = {**values, **outer.get(LAYERS, dict)}
    layers = outer.section(LAYERS)
    if outer.get("target_hidden_size", Count, None) not in (None, layers.get("hidden_size")):
        raise DsaError("config.json: a target_hidden_size other than the drafter's hidden_size is not supported.")

    # These ids count the embedding's output as 0, so an id is one more than the layer whose output it means.
    state_ids = outer.get("aux_hidden_state_layer_ids", tuple[Natural, ...])
    if 0 in state_ids:
        raise DsaError("config.json: aux_hidden_state_layer_ids has 0, and reading the embedding is not supported.")
    rewritten["target_layer_ids"] = [state_id - 1 for state_id in state_ids]

    # Drafters from before this key existed draft only from their masks.
    rewritten["sample_from_anchor"] = outer.get("sample_from_anchor", bool, False)

    rewritten["use_sliding_window"] = False  # only layer_types makes a layer slide
    if (window := layers.get("sliding_window", Count, None)) is not None:
        rewritten["sliding_window"] = window + 1  # speculators does not count the anchor token
    rewritten["is_causal"] = False if outer.get("sliding_window_non_causal", bool, False) else None
    return rewritten
