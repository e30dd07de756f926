"""What the formats share whose weights are repacked as they load, and then multiply unquantized activations."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.kernels.packed_weights import PLAIN, STRIP, PackedExperts, PackedWeight, codes_per_word
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.ops.packed import adapted_packed_experts, packed_experts, packed_linear
from dsa_runtime.weights.formats.base import InputFormat, Matrix, Shape, StoredTensor, WeightFormat, take_rows
from dsa_runtime.weights.formats.unquantized import Unquantized

REPACKED_WORDS = 2**22  # of a matrix, at a time: the KV cache may have taken most of the device's memory by now
GOLDEN_RATIO = 0x9E3779B1 - 2**32  # as an int32; a product with it spreads a number's bits


class PackedFormat(WeightFormat):
    """A format that becomes a `PackedWeight` on the device."""

    input_format = InputFormat.PLAIN
    linear = packed_linear
    experts = packed_experts
    adapted_experts = adapted_packed_experts
    encoding: str
    fields: tuple[StoredTensor, ...]  # those of a `PackedWeight` that it uses, each with its name as the suffix

    @abstractmethod
    def repack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The `fields` of some rows of a weight, from their tensors, which are on the device."""

    @property
    def on_device(self) -> tuple[StoredTensor, ...]:
        return self.fields

    def runs_in(self, dtype: torch.dtype) -> bool:
        return True

    def op_arguments(self, device_tensors: Sequence[Tensor]) -> tuple[PackedWeight]:
        used = {field.suffix: tensor for field, tensor in zip(self.fields, device_tensors, strict=True)}
        scales = used.get("scales"), used.get("zero_points"), used.get("row_scales")
        return (PackedWeight(used["values"], *scales, self.encoding),)

    def expert_arguments(self, gate_up: Matrix, down: Matrix) -> PackedExperts:
        return PackedExperts(*_as_packed(gate_up), *_as_packed(down))

    def with_shared_expert(self, stacks: PackedExperts, gate_up: Matrix, down: Matrix) -> PackedExperts | None:
        if not (isinstance(gate_up.format, Unquantized) and isinstance(down.format, Unquantized)):
            return None
        return stacks._replace(shared_gate_up=gate_up.arguments[0], shared_down=down.arguments[0])

    def load(self, device_tensors: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        words = device_tensors[0]
        step = self.alignment(0) * cdiv(REPACKED_WORDS, self.alignment(0) * words.shape[1])
        for start in range(0, len(words), step):
            rows = slice(start, start + step)
            moved = [tensor.to(words.device) for tensor in take_rows(self.stored, tensors, rows)]
            super().load(take_rows(self.fields, device_tensors, rows), self.repack(moved))


def words_of(encoding: str) -> StoredTensor:
    """The field `values`."""
    return StoredTensor("values", (), torch.int32, covers=(1, codes_per_word(encoding)), padded_to=STRIP)


def by_group(name: str, dtype: torch.dtype | None, group: int) -> StoredTensor:
    """A field with an element for each group of a row."""
    return StoredTensor(name, (), dtype, covers=(1, group), padded_to=STRIP)


def random_codes(noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Integers whose bits are all random, made of the bits of float32 noise."""
    bits = noise.view(torch.int32) * GOLDEN_RATIO
    return bits if dtype == torch.int32 else (bits >> 24).to(dtype)


def random_scales(noise: Tensor, shape: Shape, code_deviation: float) -> Tensor:
    """Scales that keep activations near unit size."""
    return (1 + noise / 8) / code_deviation * shape[1] ** -0.5


def _as_packed(matrix: Matrix) -> PackedWeight:
    if isinstance(matrix.format, PackedFormat):
        return matrix.arguments[0]
    return PackedWeight(matrix.arguments[0], scales=None, zero_points=None, row_scales=None, encoding=PLAIN)
