"""Finds a model's files, on disk or on the hub, and reads its shapes. No weights are touched until `shards`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsa_runtime.config import presets
from dsa_runtime.config.architectures import parse_shapes
from dsa_runtime.config.architectures.dspark import parse_drafter, random_drafter
from dsa_runtime.config.architectures.reader import token_ids
from dsa_runtime.config.settings import ModelSettings
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError, blame

DEMO = Path(__file__).parents[1] / "demo"
INDEX = "model.safetensors.index.json"
SMALL_FILES = ["config.json", "generation_config.json", INDEX, "tokenizer*.json", "special_tokens_map.json", "*.jinja"]


@dataclass(frozen=True)
class Source:
    name: str
    shapes: Shapes
    folder: Path | None  # None where built-in shapes take random weights
    hub_id: str | None = None
    drafter: "Source | None" = None  # a DSpark drafter's files

    @property
    def commit(self) -> str | None:
        """Of a hub repository, whose snapshot's folder is named after it."""
        return None if self.hub_id is None or self.folder is None else self.folder.name

    def weight_map(self) -> dict[str, str] | None:
        """Each tensor's file, if the checkpoint has an index."""
        if self.folder is None or not (self.folder / INDEX).exists():
            return None
        files = read_json(self.folder / INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
            raise DsaError(f"{self.folder / INDEX} has no weight_map from tensors to files. Download it again.")
        return files

    def shards(self, wanted: Callable[[str], bool]) -> list[Path]:
        """The safetensors files that hold the wanted tensors, downloaded if need be."""
        assert self.folder is not None
        names = ["model.safetensors"]
        if (files := self.weight_map()) is not None:
            names = sorted({file for tensor, file in files.items() if wanted(tensor)})
        elif self.hub_id is None and not (self.folder / names[0]).exists():
            names = sorted(path.name for path in self.folder.glob("[!.]*.safetensors"))
        if not names:
            raise DsaError(f"{self.name} holds no .safetensors files, and no other format is loaded.")
        if self.hub_id is not None:
            download(self.hub_id, names, self.commit)
        return [self.folder / name for name in names]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise DsaError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise DsaError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise DsaError(f"{path} must hold a JSON object.")
    return value


def download(hub_id: str, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and local models do not need it

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client raises its own, httpx's and the system's errors, with no common base
        reason = str(error).strip().partition("\n")[0]
        wanted = "it" if revision is None else f"its revision {revision!r}"
        raise DsaError(f"{hub_id} is not a folder, and the hub did not serve {wanted}: {reason}") from error


def find_source(model: ModelSettings) -> Source:
    if model.path is not None:
        source = _open(model.path, model.revision)
    elif model.name == "demo":
        source = replace(_open(str(DEMO), None), name="demo")
    elif model.weights == "random":
        source = Source(model.name, parse_shapes(presets.CONFIGS[model.name]), None)
    else:
        source = _open(presets.HUB_IDS[model.name], model.revision)
    _refuse_idle_revision("model.revision", model.revision, source)
    return source if model.layers is None else replace(source, shapes=source.shapes.first_layers(model.layers))


def with_dspark(source: Source, path: str | None, revision: str | None, random: bool) -> Source:
    """Without a `path`, the embedded model has its own drafter, and random weights need none."""
    if path is None and revision is not None:
        raise DsaError("spec.revision is for a drafter on the hub. Give its id as spec.path, or leave it out.")
    if source.shapes.hyper is not None:
        raise DsaError("spec=dspark reads one residual stream, and this model has several. Use spec=mtp.")
    if path is None and source.folder != DEMO:
        if not random:
            raise DsaError(f"spec=dspark needs a drafter for {source.name}. Give its folder or hub id as spec.path.")
        return replace(source, shapes=replace(source.shapes, drafter=random_drafter(source.shapes)))
    name = str(DEMO / "dspark") if path is None else path
    folder, hub_id = _locate("spec.path", name, revision)
    with blame(f"The drafter {name}"):
        shapes = replace(source.shapes, drafter=parse_drafter(read_json(folder / "config.json"), source.shapes))
    drafter = Source(name, shapes, folder, hub_id)
    _refuse_idle_revision("spec.revision", revision, drafter)
    return replace(source, shapes=shapes, drafter=drafter)


def _refuse_idle_revision(setting: str, revision: str | None, source: Source) -> None:
    if revision is not None and source.hub_id is None:
        raise DsaError(
            f"{setting} is for a repository on the hub, and {source.name} is not read from one. Leave it out."
        )


def _locate(setting: str, path: str, revision: str | None) -> tuple[Path, str | None]:
    folder, hub_id = Path(path).expanduser(), None
    if not path or not folder.is_dir():
        if not path or path.startswith(("/", ".", "~")) or path.count("/") > 1 or folder.exists():
            raise DsaError(f"{setting} {path!r} is not a folder. Give the folder that holds config.json, or a hub id.")
        folder, hub_id = download(path, SMALL_FILES, revision), path
    return folder, hub_id


def _open(path: str, revision: str | None) -> Source:
    folder, hub_id = _locate("model.path", path, revision)
    shapes = parse_shapes(read_json(folder / "config.json"))
    if (generation := folder / "generation_config.json").exists():
        more = token_ids(f"{generation.name}: eos_token_id", read_json(generation).get("eos_token_id"))
        shapes = replace(shapes, eos_tokens=tuple(dict.fromkeys(shapes.eos_tokens + more)))
    return Source(path, shapes, folder, hub_id)
