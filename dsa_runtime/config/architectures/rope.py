"""RoPE's part of a config.json, in the old and the new spelling of transformers."""

import math
from typing import Literal

from dsa_runtime.config.architectures.reader import ConfigReader, Positive
from dsa_runtime.config.layers import RopeSpec, Yarn
from dsa_runtime.config.schema import Count, check
from dsa_runtime.errors import DsaError

RopeType = Literal["default", "yarn"]


def parse_rope(config: ConfigReader) -> RopeSpec:
    # Older configs say rope_scaling and keep theta outside it. Where both stand, transformers lets rope_scaling win.
    key = "rope_scaling" if config.get("rope_scaling", dict, None) else "rope_parameters"
    rope = config.section(key)
    theta = (
        rope.get("rope_theta", Positive, None)
        or config.section("rope_parameters").values.get("rope_theta")
        or config.get("rope_theta", Positive)
    )
    theta = check("config.json: rope_theta", theta, Positive)
    if rope.get("partial_rotary_factor", float, 1.0) != 1.0:
        raise DsaError(f"config.json: {key}.partial_rotary_factor is not supported.")
    rope_type = rope.get("rope_type", RopeType, None) or rope.get("type", RopeType, None)
    if rope_type == "yarn":
        return RopeSpec(theta, _parse_yarn(config, rope))
    if rope.get("factor", Positive, 1.0) != 1.0:
        raise DsaError(f"config.json: {key} has a factor, but its rope_type is not yarn.")
    return RopeSpec(theta, yarn=None)


def _parse_yarn(config: ConfigReader, rope: ConfigReader) -> Yarn:
    original = rope.get("original_max_position_embeddings", Count, None) or config.get("max_position_embeddings")
    factor = rope.get("factor", Positive)

    def magnitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    mscale = rope.get("mscale", float, 0)
    mscale_all_dim = rope.get("mscale_all_dim", float, 0)
    amplitude = magnitude(mscale) / magnitude(mscale_all_dim) if mscale and mscale_all_dim else magnitude(1)
    return Yarn(
        factor=factor,
        original_positions=original,
        beta_fast=rope.get("beta_fast", Positive, 32.0),
        beta_slow=rope.get("beta_slow", Positive, 1.0),
        truncate=rope.get("truncate", bool, True),
        amplitude=rope.get("attention_factor", float, amplitude),
        softmax_factor=magnitude(mscale_all_dim) ** 2,
    )
