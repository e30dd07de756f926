"""A checkpoint without files, for `model.weights=random` and for sizing."""

import zlib
from collections.abc import Set
from pathlib import Path

import torch
from torch import Tensor

from dsa_runtime.config.shapes import Shapes
from dsa_runtime.weights.expected import ExpectedFormats
from dsa_runtime.weights.formats.base import Region, Shape, WeightFormat


class RandomTensors:
    """Random weights in the published checkpoint's shapes and formats. A name always gives the same tensor."""

    def __init__(self, shapes: Shapes, device: torch.device, tensor_names: Set[str] = frozenset()) -> None:
        """`tensor_names` are those of a real checkpoint that this one stands in for."""
        self.device = device
        self.weights: dict[str, Shape] = {}  # every weight that was asked for
        self.required: dict[str, Shape] = {}  # their tensors, scales included
        self.stored_types: dict[str, torch.dtype | None] = {}  # of those; None for the model's float type
        self._formats = ExpectedFormats(shapes, tensor_names)

    def format_of(self, name: str) -> WeightFormat:
        return self._formats.of(name)

    def require(self, name: str, shape: Shape) -> None:
        """Every weight exists."""
        self.weights[name] = shape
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
