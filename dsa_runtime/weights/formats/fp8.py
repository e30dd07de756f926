"""FP8 (e4m3) weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dsa_runtime.kernels import packed_weights
from dsa_runtime.memory.layout import FP8
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.ops.linear import dequantize_blocks, linear
from dsa_runtime.ops.moe import adapted_experts, experts
from dsa_runtime.ops.packing import pack_fp8
from dsa_runtime.weights.formats.base import ALL, FLOAT_TYPES, InputFormat, Shape, StoredTensor, WeightFormat
from dsa_runtime.weights.formats.packed import PackedFormat, random_scales, words_of

BLOCK = 128
RANDOM_DEVIATION = 64  # of random values, whose scales undo it


class BlockFp8(WeightFormat):
    """A scale for each 128 x 128 block, as DeepSeek and Z.ai publish them. Its products take FP8 activations."""

    name = "FP8"
    input_format = InputFormat.FP8
    linear = linear
    experts = experts
    adapted_experts = adapted_experts

    def __init__(self, scale_suffix: str) -> None:
        """The scale multiplies, even where its suffix is `_scale_inv`."""
        self.stored = (
            StoredTensor("", ("F8_E4M3",), FP8),
            StoredTensor(scale_suffix, FLOAT_TYPES, torch.float32, covers=(BLOCK, BLOCK)),
        )

    def recognizes(self, name: str, file_types: Mapping[str, str]) -> bool:
        """Either tensor is enough, so that the lack of the other can be reported."""
        return name + self.stored[1].suffix in file_types or file_types.get(name) == "F8_E4M3"

    def runs_in(self, dtype: torch.dtype) -> bool:
        return dtype != torch.float32

    def dequantize(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        values, scales = tensors
        return dequantize_blocks(values.to(device), scales.to(device).float())

    def op_arguments(self, device_tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        values, scales = device_tensors
        return values, scales

    def from_noise(self, name: str, shape: Shape, noise: Sequence[Tensor]) -> list[Tensor]:
        values, scales = noise
        inputs = BLOCK * cdiv(shape[1], BLOCK)
        return [_random_values(values), (1 + scales / 8) / RANDOM_DEVIATION * inputs**-0.5]


class ChannelFp8(PackedFormat):
    """A scale for each row. Its products take unquantized activations."""

    name = "FP8 by channel"
    stored = (
        StoredTensor("", ("F8_E4M3",), FP8),
        StoredTensor("_scale", FLOAT_TYPES, device_type=None, covers=(1, ALL)),
    )
    encoding = packed_weights.FP8
    fields = (words_of(encoding), StoredTensor("row_scales", (), torch.float32, covers=(1, ALL)))

    def dequantize(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        values, scales = tensors
        return values.to(device).float() * scales.to(device).float()

    def repack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        values, scales = tensors
        codes = values.view(torch.uint8)
        has_nan = ((codes & 0x7F) == 0x7F).any(1, keepdim=True)  # which the kernels would read as a number
        return [pack_fp8(codes), scales.float().masked_fill(has_nan, torch.nan)]

    def from_noise(self, name: str, shape: Shape, noise: Sequence[Tensor]) -> list[Tensor]:
        values, scales = noise
        return [_random_values(values), random_scales(scales, shape, RANDOM_DEVIATION)]


def _random_values(noise: Tensor) -> Tensor:
    largest = torch.finfo(FP8).max
    return noise.mul_(RANDOM_DEVIATION).clamp_(-largest, largest).to(FP8)
