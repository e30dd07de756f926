"""From the model's settings to its `Source`: its files and its shapes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dsa_runtime.config import presets
from dsa_runtime.config.architectures import parse_shapes
from dsa_runtime.config.architectures.reader import token_ids
from dsa_runtime.config.settings import ModelSettings
from dsa_runtime.weights.files import DEMO, MODELOPT_CONFIG, Source, locate, read_json, refuse_idle_revision


def find_source(model: ModelSettings) -> Source:
    if model.path is not None:
        source = _open(model.path, model.revision)
    elif model.name == "demo":
        source = replace(_open(str(DEMO), None), name="demo")
    elif model.weights == "random":
        source = Source(model.name, parse_shapes(presets.CONFIGS[model.name]), None)
    else:
        source = _open(presets.HUB_IDS[model.name], model.revision)
    refuse_idle_revision("model.revision", model.revision, source)
    if model.layers is None:
        return source
    return replace(source, shapes=source.shapes.first_layers(model.layers))


def _read_config(folder: Path) -> dict[str, Any]:
    """config.json. Older releases of ModelOpt keep its `quantization_config` in a file of their own."""
    config = read_json(folder / "config.json")
    if not config.get("quantization_config") and (folder / MODELOPT_CONFIG).exists():
        config["quantization_config"] = {"quant_method": "modelopt", **read_json(folder / MODELOPT_CONFIG)}
    return config


def _open(path: str, revision: str | None) -> Source:
    folder, hub_id = locate("model.path", path, revision)
    shapes = parse_shapes(_read_config(folder))
    generation_config = folder / "generation_config.json"
    if generation_config.exists():
        more = token_ids(f"{generation_config.name}: eos_token_id", read_json(generation_config).get("eos_token_id"))
        shapes = replace(shapes, eos_tokens=tuple(dict.fromkeys(shapes.eos_tokens + more)))
    return Source(path, shapes, folder, hub_id)
