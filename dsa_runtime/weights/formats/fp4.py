"""4-bit floating-point (e2m1) weights, two in a byte."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.kernels.packed_weights import GLOBAL_SCALE_ROWS, MXFP4, NVFP4
from dsa_runtime.memory.layout import FP8
from dsa_runtime.ops.packing import (
    E8M0_BIAS,
    by_column,
    e2m1_values,
    e8m0_values,
    pack_nibbles,
    pack_nvfp4,
    pad_to_strips,
    split_nibbles,
)
from dsa_runtime.weights.formats.base import ALL, FLOAT_TYPES, Shape, StoredTensor
from dsa_runtime.weights.formats.packed import PackedFormat, by_group, random_codes, random_scales, words_of

NVFP4_GROUP = 16
MXFP4_GROUP = 32
CODE_DEVIATION = 2.93  # of the values of random codes
RANDOM_SCALE = 64  # the mean of NVFP4's random group scales


class ModelOptNvfp4(PackedFormat):
    """An e4m3 scale for every 16 values of a row, and a float32 global scale for the matrix, which multiplies."""

    name = "NVFP4"
    stored = (
        StoredTensor("", ("U8",), torch.uint8, covers=(1, 2)),
        StoredTensor("_scale", ("F8_E4M3",), FP8, covers=(1, NVFP4_GROUP)),
        StoredTensor("_scale_2", FLOAT_TYPES, torch.float32, covers=(ALL, ALL)),
    )
    unread_bytes = 4  # the activations' global scale
    encoding = NVFP4
    fields = (
        words_of(encoding),
        by_group("scales", torch.uint8, NVFP4_GROUP),
        StoredTensor("row_scales", (), torch.float32, covers=(GLOBAL_SCALE_ROWS, ALL)),
    )

    def multiplier(self, global_scale: Tensor) -> Tensor:
        """What the stored global scale multiplies by. It is its own inverse."""
        return global_scale.float()

    def dequantize(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        nibbles, scales, global_scale = (tensor.to(device) for tensor in tensors)
        values = e2m1_values(split_nibbles(nibbles))
        values *= by_column(scales.float(), NVFP4_GROUP, values.shape[1])
        return values.mul_(self.multiplier(global_scale))

    def repack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        nibbles, scales, global_scale = tensors
        return [*pack_nvfp4(nibbles, scales), self.multiplier(global_scale)]

    def from_noise(self, name: str, shape: Shape, noise: Sequence[Tensor]) -> list[Tensor]:
        values, scales, global_scale = noise
        return [
            random_codes(values, torch.uint8),
            (RANDOM_SCALE * (1 + scales / 8)).to(FP8),
            self.multiplier(random_scales(global_scale, shape, CODE_DEVIATION * RANDOM_SCALE)),
        ]


class CompressedNvfp4(ModelOptNvfp4):
    """NVFP4 as compressed-tensors stores it, whose global scale divides."""

    stored = (
        StoredTensor("_packed", ("U8",), torch.uint8, covers=(1, 2)),
        StoredTensor("_scale", ("F8_E4M3",), FP8, covers=(1, NVFP4_GROUP)),
        StoredTensor("_global_scale", FLOAT_TYPES, torch.float32, covers=(ALL, ALL)),
    )

    def multiplier(self, global_scale: Tensor) -> Tensor:
        return global_scale.float().reciprocal()


class Mxfp4(PackedFormat):
    """A power of two for every 32 values of a row."""

    name = "MXFP4"
    encoding = MXFP4
    fields = (words_of(encoding), by_group("scales", torch.uint8, MXFP4_GROUP))

    def __init__(self, values_suffix: str) -> None:
        self.stored = (
            StoredTensor(values_suffix, ("U8",), torch.uint8, covers=(1, 2)),
            StoredTensor("_scale", ("U8",), torch.uint8, covers=(1, MXFP4_GROUP)),
        )

    def dequantize(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        nibbles, exponents = (tensor.to(device) for tensor in tensors)
        values = e2m1_values(split_nibbles(nibbles))
        return values.mul_(by_column(e8m0_values(exponents), MXFP4_GROUP, values.shape[1]))

    def repack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        nibbles, exponents = tensors
        return [pack_nibbles(nibbles, MXFP4), pad_to_strips(exponents, MXFP4_GROUP)]

    def from_noise(self, name: str, shape: Shape, noise: Sequence[Tensor]) -> list[Tensor]:
        values, scales = noise
        exponents = random_scales(scales, shape, CODE_DEVIATION).abs().log2().round() + E8M0_BIAS
        return [random_codes(values, torch.uint8), exponents.clamp(min=0).byte()]
