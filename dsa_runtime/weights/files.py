"""A checkpoint's files, on disk or on the hub. No weights are downloaded until `Source.shards`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError

DEMO = Path(__file__).parents[1] / "demo"
INDEX = "model.safetensors.index.json"
ONLY_SHARD = "model.safetensors"
MODELOPT_CONFIG = "hf_quant_config.json"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    MODELOPT_CONFIG,
    INDEX,
    "tokenizer*.json",
    "special_tokens_map.json",
    "*.jinja",
    "encoding/encoding_dsv32.py",
]


@dataclass(frozen=True)
class Source:
    """Where a model's checkpoint is, and its shapes."""

    name: str
    shapes: Shapes
    folder: Path | None  # None where built-in shapes take random weights
    hub_id: str | None = None
    drafter: "Source | None" = None  # of a drafter that has its own files

    @property
    def commit(self) -> str | None:
        """The commit of a hub repository, after which the hub's client names the folder."""
        return None if self.hub_id is None or self.folder is None else self.folder.name

    def generation_config(self) -> dict[str, Any]:
        """What generation_config.json holds, if the checkpoint has one."""
        if self.folder is None or not (self.folder / "generation_config.json").exists():
            return {}
        return read_json(self.folder / "generation_config.json")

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
        if (files := self.weight_map()) is not None:
            names = sorted({file for tensor, file in files.items() if wanted(tensor)})
        elif self.hub_id is not None or (self.folder / ONLY_SHARD).exists():
            names = [ONLY_SHARD]
        else:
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


def locate(setting: str, path: str, revision: str | None) -> tuple[Path, str | None]:
    """The folder that a setting's `path` means, and its hub id if it is one. Then the small files are downloaded."""
    folder = Path(path).expanduser()
    if path and folder.is_dir():
        return folder, None
    if not path or path.startswith(("/", ".", "~")) or path.count("/") > 1 or folder.exists():
        raise DsaError(f"{setting} {path!r} is not a folder. Give the folder that holds config.json, or a hub id.")
    return download(path, SMALL_FILES, revision), path


def refuse_idle_revision(setting: str, revision: str | None, source: Source) -> None:
    if revision is not None and source.hub_id is None:
        raise DsaError(
            f"{setting} is for a repository on the hub, and {source.name} is not read from one. Leave it out."
        )
