"""One parser for each architecture, from its config.json to `Shapes`. docs/extending.md says how to add one."""

from collections.abc import Callable, Mapping
from typing import Any

from dsa_runtime.config.architectures import deepseek_v32, glm5_next, glm_moe_dsa
from dsa_runtime.config.architectures.reader import ConfigReader
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError

PARSERS: dict[str, Callable[[ConfigReader], Shapes]] = {
    "glm_moe_dsa": glm_moe_dsa.parse,
    "deepseek_v32": deepseek_v32.parse,
    "glm5_next": glm5_next.parse,
}


def parse_shapes(values: Mapping[str, Any]) -> Shapes:
    config = ConfigReader(values)
    model_type = config.get("model_type", str)
    if model_type not in PARSERS:
        raise DsaError(f"config.json: model_type {model_type} is not supported; {', '.join(PARSERS)} are.")
    return PARSERS[model_type](config)
