"""The sampling settings of a call that gives none: the checkpoint's, and otherwise OpenAI's."""

from typing import Any

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.errors import blame

FROM_CHECKPOINT = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


def sampling_defaults(inputs: InputProcessor) -> dict[str, Any]:
    """What generation_config.json says of sampling, under the names of a body's fields."""
    config = inputs.generation_config
    return {name: config[name] for name in FROM_CHECKPOINT if config.get(name) is not None}


def describe_defaults(inputs: InputProcessor) -> str | None:
    """A line for start-up, if the checkpoint has defaults. A bad one is refused here, and not in every call."""
    defaults = sampling_defaults(inputs)
    with blame("generation_config.json"):
        SamplingParams(**defaults)
    parts = [f"{name}={value}" for name, value in defaults.items()]
    if not parts:
        return None
    return f"sampling defaults from generation_config.json: {', '.join(parts)}"
