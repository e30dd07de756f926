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
ALL = 2**62  # in `StoredTensor.covers`: the whole axis, however it is sliced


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
    padded_to: int = 1  # the weight's columns count as the next multiple of this

    def span(self, axis: int) -> int:
        return self.covers[axis] if axis < len(self.covers) else 1

    def shape(self, weight_shape: Shape) -> Shape:
        *rows, columns = weight_shape
        padded = *rows, self.padded_to * cdiv(columns, self.padded_to)
        return tuple(cdiv(size, self.span(axis)) for axis, size in enumerate(padded))

    def accepts(self, found: Shape, weight_shape: Shape) -> bool:
        """Whether a file may give it the shape `found`. Files often leave out an axis that one element covers."""
        expected = self.shape(weight_shape)
        if found == expected:
            return True
        kept = tuple(size for axis, size in enumerate(expected) if self.span(axis) != ALL)
        return found == kept or (not kept and found == (1,))

    def region(self, weight_region: Region) -> Region:
        """The elements that stand for a region of the weight."""
        return tuple(
            slice(part.start // self.span(axis), cdiv(part.stop, self.span(axis)))
            for axis, part in enumerate(weight_region)
        )


class WeightFormat(ABC):
    """How a weight is stored, sliced, allocated and loaded, and which products take it. It has no state.

    A weight's `tensors` are a checkpoint's, in the order of `stored`. Its `device_tensors` follow `on_device`.
    """

    name: str  # for messages
    stored: tuple[StoredTensor, ...]  # the values first
    unread_bytes = 0  # that a published checkpoint stores beside them, such as a scale for activations
    input_format: InputFormat
    # Apart from its weights, each op takes what its namesake in ops/ takes.
    linear: Op[..., Tensor]
    experts: Op[..., Tensor]
    adapted_experts: Op[..., Tensor]

    @property
    def on_device(self) -> tuple[StoredTensor, ...]:
        """The tensors that `load` fills. They differ from the checkpoint's if it repacks them."""
        return self.stored

    @property
    def value_bytes(self) -> float:
        """Of one value, without the scales."""
        values = self.stored[0]
        return (values.device_type or torch.bfloat16).itemsize / values.span(1)

    def recognizes(self, name: str, file_types: Mapping[str, str]) -> bool:
        """Whether a checkpoint, whose tensors have these types, might store this weight in this format."""
        values = self.stored[0]
        return file_types.get(name + values.suffix) in values.file_types

    @abstractmethod
    def runs_in(self, dtype: torch.dtype) -> bool:
        """Whether a model of this dtype keeps the format. Otherwise the weight is dequantized as it loads."""

    @abstractmethod
    def dequantize(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        """The weight's values, without rounding. Any arithmetic happens on `device`."""

    @abstractmethod
    def op_arguments(self, device_tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """The weight as this format's `linear` takes it."""

    @abstractmethod
    def from_noise(self, name: str, shape: Shape, noise: Sequence[Tensor]) -> list[Tensor]:
        """Random tensors that keep activations near unit size, from standard normal `noise`, which is overwritten."""

    def expert_arguments(self, gate_up: "Matrix", down: "Matrix") -> tuple[Any, ...]:
        """The experts' two stacks as one part, for the ops `experts` and `adapted_experts`.

        One of the two may be unquantized, or in another format that has the same ops.
        """
        return ExpertWeights(*gate_up.arguments, *down.arguments)

    def with_shared_expert(self, stacks: Any, gate_up: "Matrix", down: "Matrix") -> tuple[Any, ...] | None:
        """`expert_arguments` that also hold a shared expert of the same shapes, but in another format.

        It is None if the op `experts` cannot take that format beside this one.
        """
        return None

    def load(self, device_tensors: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        """Copy a checkpoint's tensors to the device. A format whose kernels need another order repacks them here."""
        for destination, tensor in zip(device_tensors, tensors, strict=True):
            destination.copy_(tensor)

    def alignment(self, axis: int) -> int:
        """A weight can be cut, or joined to another, only at multiples of this."""
        return max(tensor.span(axis) for tensor in (*self.stored, *self.on_device) if tensor.span(axis) != ALL)


def take_rows(layout: Sequence[StoredTensor], tensors: Sequence[Tensor], rows: slice) -> list[Tensor]:
    """Views of some of a weight's rows, which must start where its format is aligned."""
    return [tensor[stored.region((rows,))] for stored, tensor in zip(layout, tensors, strict=True)]


class Matrix(NamedTuple):
    """A matrix on the device, or a stack of equal ones."""

    format: WeightFormat
    arguments: tuple[Any, ...]  # its format's `op_arguments`

    @property
    def dtype(self) -> torch.dtype:
        """That of its values."""
        return self.arguments[0].dtype
