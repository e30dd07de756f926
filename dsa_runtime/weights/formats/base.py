"""What a weight format has to say, and the arithmetic that follows from it.

A weight is one logical tensor, usually a matrix [outputs, inputs]. A format stores it as one or more tensors: its
values, and perhaps their scales.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import ExpertWeights
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.ops.registry import Op

Shape = tuple[int, ...]
Region = tuple[slice, ...]  # of a tensor's first axes; the empty region is all of it
FLOAT_TYPES = "F64", "F32", "BF16", "F16"  # as safetensors names them


class InputFormat(Enum):
    """The form in which a product takes its activations."""

    PLAIN = auto()  # the model's dtype
    FP8 = auto()  # e4m3, with a float32 scale for every 128 values of a row


class StoredTensor(NamedTuple):
    """One of the tensors in which a format stores a weight."""

    suffix: str  # follows the weight's name
    file_types: tuple[str, ...]  # that a checkpoint may give it
    device_type: torch.dtype | None  # None for the model's dtype
    covers: Shape = ()  # the weight's rows and columns that one element stands for; () is one of each

    def span(self, axis: int) -> int:
        return self.covers[axis] if axis < len(self.covers) else 1

    def shape(self, weight_shape: Shape) -> Shape:
        return tuple(cdiv(size, self.span(axis)) for axis, size in enumerate(weight_shape))

    def region(self, weight_region: Region) -> Region:
        """The elements that stand for a region of the weight."""
        return tuple(
            slice(part.start // self.span(axis), cdiv(part.stop, self.span(axis)))
            for axis, part in enumerate(weight_region)
        )


class WeightFormat(ABC):
    """How a weight is stored, sliced, allocated and loaded, and which products take it. It has no state.

    Wherever a method takes or returns a weight's `tensors`, they are in the order of `stored`.
    """

    name: str  # for messages
    stored: tuple[StoredTensor, ...]  # the values first
    input_format: InputFormat
    # Apart from its weights, each op takes what its namesake in ops/ takes.
    linear: Op[..., Tensor]
    experts: Op[..., Tensor]
    adapted_experts: Op[..., Tensor]

    @abstractmethod
    def recognizes(self, name: str, file_types: Mapping[str, str]) -> bool:
        """Whether a checkpoint, whose tensors have these types, stores this weight in this format."""

    @abstractmethod
    def runs_in(self, dtype: torch.dtype) -> bool:
        """Whether a model of this dtype keeps the format. Otherwise the weight is dequantized as it loads."""

    @abstractmethod
    def dequantize(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        """The weight's values, without rounding. Any arithmetic happens on `device`."""

    @abstractmethod
    def op_arguments(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """The weight as this format's `linear` takes it."""

    @abstractmethod
    def from_noise(self, name: str, shape: Shape, noise: Sequence[Tensor]) -> list[Tensor]:
        """Random tensors that keep activations near unit size, from standard normal `noise`, which is overwritten."""

    def expert_arguments(self, gate_up: "Matrix", down: "Matrix") -> tuple[Any, ...]:
        """The experts' two stacks as one part, for the ops `experts` and `adapted_experts`."""
        return ExpertWeights(*gate_up.arguments, *down.arguments)

    def load(self, destinations: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        """Copy a checkpoint's tensors to the device. A format whose kernels need another order repacks them here."""
        for destination, tensor in zip(destinations, tensors, strict=True):
            destination.copy_(tensor)

    def alignment(self, axis: int) -> int:
        """A weight can be cut, or joined to another, only at multiples of this."""
        return max(tensor.span(axis) for tensor in self.stored)

    def rows(self, tensors: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
        """Views of some of a weight's rows. `start` must be aligned."""
        region = (slice(start, stop),)
        return [tensor[stored.region(region)] for stored, tensor in zip(self.stored, tensors, strict=True)]


class Matrix(NamedTuple):
    """A matrix on the device, or a stack of equal ones."""

    format: WeightFormat
    arguments: tuple[Any, ...]  # its format's `op_arguments`

    @property
    def dtype(self) -> torch.dtype:
        """That of its values."""
        return self.arguments[0].dtype
