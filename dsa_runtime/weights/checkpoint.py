"""Where weights come from: what the loader asks of a checkpoint, and how a source's files are opened as one."""

from pathlib import Path
from typing import Protocol

from torch import Tensor

from dsa_runtime.weights.dspark import DrafterShards, WithDrafter
from dsa_runtime.weights.files import Source
from dsa_runtime.weights.formats.base import Region, Shape, WeightFormat
from dsa_runtime.weights.shards import Shards


class Checkpoint(Protocol):
    """Weights by name. A `shape` is always the weight's own, however its format packs it."""

    def format_of(self, name: str) -> WeightFormat: ...

    def require(self, name: str, shape: Shape) -> None:
        """Raise unless all of the weight's tensors are there, with the right types and shapes."""

    def refuse_unused(self) -> None:
        """Raise if a tensor was neither required nor knowingly skipped."""

    def shard(self, name: str) -> Path:
        """The file that holds the weight's values."""

    def read_weight(self, name: str, shape: Shape) -> list[Tensor]:
        """The tensors of the weight's format."""


class WholeCheckpoint(Checkpoint, Protocol):
    """A checkpoint from which the ranks can read their slices."""

    def read_weight(self, name: str, shape: Shape, region: Region = ()) -> list[Tensor]:
        """A `region` must start where the weight's format is aligned."""


def open_folders(source: Source) -> list[Shards]:
    """The model's files, and then any drafter's."""
    folders = [Shards(source)]
    if source.drafter is not None:
        folders.append(DrafterShards(source.drafter))
    return folders


def shard_paths(folders: list[Shards]) -> list[Path]:
    """The files that hold a wanted tensor, whichever rank wants it."""
    return sorted({header.path for folder in folders for header in folder.stored.values()})


def joined(folders: list[Shards]) -> WholeCheckpoint:
    """What `open_folders` returned, as one checkpoint."""
    return folders[0] if len(folders) == 1 else WithDrafter(*folders)
