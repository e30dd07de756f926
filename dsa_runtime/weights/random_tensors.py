"""A checkpoint without files, for `model.weights=random` and for sizing."""

import re
import zlib
from pathlib import Path

import torch
from torch import Tensor

from dsa_runtime.config.shapes import Shapes
from dsa_runtime.weights.formats import UNQUANTIZED, declared_format
from dsa_runtime.weights.formats.base import Region, Shape, WeightFormat

PROJECTIONS = "_proj.weight", "_mqa.weight", "wq_b.weight", "wk.weight"


class RandomTensors:
    """Random weights in the published checkpoint's shapes and formats. A name always gives the same tensor."""

    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self.device = device
        self.required: dict[str, Shape] = {}  # every tensor that was asked for, scales included
        self.stored_types: dict[str, torch.dtype | None] = {}  # of those; None for the model's float type
        self._declared_format = declared_format(shapes.storage)
        self._layers_prefix = f"{shapes.storage.prefix}.layers."
        self._unquantized = re.compile("|".join(map(re.escape, shapes.storage.unquantized_modules)))

    def format_of(self, name: str) -> WeightFormat:
        """Only the projections in the model's layers are quantized."""
        if not name.startswith(self._layers_prefix) or not name.endswith(PROJECTIONS):
            return UNQUANTIZED
        if ".experts." not in name and self._unquantized.search(name):  # most names are spared the search
            return UNQUANTIZED
        return self._declared_format

    def require(self, name: str, shape: Shape) -> None:
        """Every weight exists."""
        for tensor in self.format_of(name).stored:
            self.required[name + tensor.suffix] = tensor.shape(shape)
            self.stored_types[name + tensor.suffix] = tensor.device_type

    def refuse_unused(self) -> None:
        """Only required weights are ever drawn."""

    def shard(self, name: str) -> Path:
        return Path("random")

    def read_weight(self, name: str, shape: Shape, region: Region = ()) -> list[Tensor]:
        """The whole weight is drawn, so that the ranks' regions are parts of one."""
        weight_format = self.format_of(name)
        noise = [
            self._noise(name + tensor.suffix, tensor.shape(shape))[tensor.region(region)]
            for tensor in weight_format.stored
        ]
        return weight_format.from_noise(name, shape, noise)

    def _noise(self, name: str, shape: Shape) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        return torch.randn(shape, generator=generator, device=self.device)
