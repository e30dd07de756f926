"""Weights in a plain floating-point type. Every other format can fall back to this one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.moe import adapted_experts, experts
from dsa_runtime.weights.formats.base import FLOAT_TYPES, InputFormat, Shape, StoredTensor, WeightFormat


class Unquantized(WeightFormat):
    name = "unquantized"
    stored = (StoredTensor("", FLOAT_TYPES, device_type=None),)
    input_format = InputFormat.PLAIN
    linear = linear
    experts = experts
    adapted_experts = adapted_experts

    def runs_in(self, dtype: torch.dtype) -> bool:
        return True

    def dequantize(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        return tensors[0]

    def op_arguments(self, device_tensors: Sequence[Tensor]) -> tuple[Tensor, None]:
        """The ops take None for the scales."""
        return device_tensors[0], None

    def from_noise(self, name: str, shape: Shape, noise: Sequence[Tensor]) -> list[Tensor]:
        [values] = noise
        if len(shape) == 1 and name.endswith("bias"):
            return [values / 100]
        if len(shape) == 1:  # a gain
            return [1 + values / 10]
        if "embed_tokens" in name:
            return [values]
        return [values.mul_(shape[-1] ** -0.5)]
