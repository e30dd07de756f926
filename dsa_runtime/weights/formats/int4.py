"""4-bit integer weights, with a scale and perhaps a zero point for each group of a row."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.kernels.packed_weights import INT4, MAX_GROUP, SYMMETRIC_ZERO_POINT
from dsa_runtime.ops.packing import by_column, pack_nibbles, pad_to_strips, split_nibbles
from dsa_runtime.weights.formats.base import FLOAT_TYPES, Shape, StoredTensor
from dsa_runtime.weights.formats.packed import PackedFormat, by_group, random_codes, random_scales, words_of

CODE_DEVIATION = 4.6  # of random codes
W4AFP8_GROUP = 128


class Int4(PackedFormat):
    """A weight is (code - zero point) * scale, where both integers are from 0 to 15."""

    name = "INT4"
    encoding = INT4

    def __init__(self, group: int, symmetric: bool) -> None:
        self.group = group
        self.device_group = min(group, MAX_GROUP)
        self.fields = words_of(INT4), by_group("scales", None, self.device_group)
        if not symmetric:
            zero_point_type = torch.int16 if self.device_group == MAX_GROUP else torch.uint8  # four bytes in a strip
            self.fields += (by_group("zero_points", zero_point_type, self.device_group),)

    @abstractmethod
    def split(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        """The nibbles of the codes, the scales, and any zero points as uint8 [rows, groups]."""

    def dequantize(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        nibbles, scales, zero_points = self.split([tensor.to(device) for tensor in tensors])
        values = split_nibbles(nibbles).float()
        columns = values.shape[1]
        values -= SYMMETRIC_ZERO_POINT if zero_points is None else by_column(zero_points, self.group, columns)
        return values.mul_(by_column(scales.float(), self.group, columns))

    def repack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        nibbles, scales, zero_points = self.split(tensors)
        fields = [pack_nibbles(nibbles, INT4), self._by_device_group(scales)]
        if zero_points is not None:
            fields.append(self._by_device_group(zero_points))
        return fields

    def from_noise(self, name: str, shape: Shape, noise: Sequence[Tensor]) -> list[Tensor]:
        values, scales, *zero_points = noise
        values_type = self.stored[0].device_type
        assert values_type is not None
        codes = random_codes(values, values_type)
        sevens_and_eights = [0x77777777 + (random_codes(each, torch.int32) & 0x11111111) for each in zero_points]
        return [codes, random_scales(scales, shape, CODE_DEVIATION), *sevens_and_eights]

    def _by_device_group(self, by_file_group: Tensor) -> Tensor:
        return pad_to_strips(by_file_group, self.group).repeat_interleave(self.group // self.device_group, dim=1)


class CompressedInt4(Int4):
    """compressed-tensors' `pack-quantized`: eight codes of a row in an int32, and eight zero points of a column."""

    unread_bytes = 16  # the weight's shape

    def __init__(self, group: int, symmetric: bool) -> None:
        super().__init__(group, symmetric)
        self.stored = (
            StoredTensor("_packed", ("I32",), torch.int32, covers=(1, 8)),
            StoredTensor("_scale", FLOAT_TYPES, device_type=None, covers=(1, group)),
        )
        if not symmetric:
            self.stored += (StoredTensor("_zero_point", ("I32",), torch.int32, covers=(8, group)),)

    def split(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        words, scales, *packed_zero_points = tensors
        if not packed_zero_points:
            return _as_bytes(words), scales, None
        by_group_and_row = split_nibbles(_as_bytes(packed_zero_points[0].T))
        return _as_bytes(words), scales, by_group_and_row.T[: len(words)]


class W4afp8(Int4):
    """The experts of SGLang's and TensorRT-LLM's W4AFP8: two codes in a byte, each in two's complement."""

    name = "W4AFP8"
    stored = (
        StoredTensor("", ("I8",), torch.int8, covers=(1, 2)),
        StoredTensor("_scale_inv", FLOAT_TYPES, device_type=None, covers=(1, W4AFP8_GROUP)),
    )

    def __init__(self) -> None:
        super().__init__(W4AFP8_GROUP, symmetric=True)

    def split(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, None]:
        signed, scales = tensors
        return signed.view(torch.uint8) ^ 0x88, scales, None


def _as_bytes(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
