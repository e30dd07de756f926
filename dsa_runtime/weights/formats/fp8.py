"""FP8 (e4m3) weights with a scale for each 128 x 128 block, as DeepSeek and Z.ai publish them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dsa_runtime.memory.layout import FP8
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.ops.linear import dequantize_blocks, linear
from dsa_runtime.ops.moe import adapted_experts, experts
from dsa_runtime.weights.formats.base import FLOAT_TYPES, InputFormat, Shape, StoredTensor, WeightFormat

BLOCK = 128
SCALE = "_scale_inv"  # follows the weight's name; despite the name, the scale multiplies
RANDOM_DEVIATION = 64  # of random values, whose scales undo it


class BlockFp8(WeightFormat):
    name = "FP8"
    stored = (
        StoredTensor("", ("F8_E4M3",), FP8),
        StoredTensor(SCALE, FLOAT_TYPES, torch.float32, covers=(BLOCK, BLOCK)),
    )
    input_format = InputFormat.FP8
    linear = linear
    experts = experts
    adapted_experts = adapted_experts

    def recognizes(self, name: str, file_types: Mapping[str, str]) -> bool:
        """Either tensor is enough, so that the lack of the other can be reported."""
        return name + SCALE in file_types or file_types.get(name) == "F8_E4M3"

    def runs_in(self, dtype: torch.dtype) -> bool:
        return dtype != torch.float32

    def dequantize(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        values, scales = tensors
        return dequantize_blocks(values.to(device), scales.to(device).float())

    def op_arguments(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        values, scales = tensors
        return values, scales

    def from_noise(self, name: str, shape: Shape, noise: Sequence[Tensor]) -> list[Tensor]:
        values, scales = noise
        largest = torch.finfo(FP8).max
        inputs = BLOCK * cdiv(shape[1], BLOCK)
        return [
            values.mul_(RANDOM_DEVIATION).clamp_(-largest, largest).to(FP8),
            (1 + scales / 8) / RANDOM_DEVIATION * inputs**-0.5,
        ]
