"""What layers are built from."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dsa_runtime.models.weights import Parts, Weights
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.rowwise import quantize
from dsa_runtime.shapes import Shapes

Operand = tuple[Tensor, Tensor | None]  # activations, and their scales if they are FP8


@dataclass(frozen=True)
class Variant:
    """The choices among implementations. Layers make them once, when they are built."""

    tuned: bool
    fused: bool
    shortcut: bool
    hadamard: bool
    ue8m0: bool
    two_streams: bool


@dataclass(frozen=True)
class Build:
    shapes: Shapes
    weights: Weights
    variant: Variant


class Linear(nn.Module):
    """One or more projections of the same input, as one GEMM."""

    def __init__(self, build: Build, parts: Parts, inputs: int) -> None:
        super().__init__()
        weight, scale = build.weights.stack([parts], inputs)
        self.weight, self.scale = weight[0], None if scale is None else scale[0]
        self.dtype: torch.dtype = build.weights.dtype
        self.linear, self.quantize = linear.pick(build.variant.tuned), quantize.pick(build.variant.tuned)

    def operand(self, x: Tensor, made: Operand | None = None) -> Operand:
        """x in the form that the weight takes. `made` is another layer's form of the same x, reused if it fits."""
        if self.scale is None:
            return x, None
        return made if made is not None and made[1] is not None else self.quantize(x, False)

    def forward(self, x: Tensor, made: Operand | None = None) -> Tensor:
        return self.linear(*self.operand(x, made), self.weight, self.scale, self.dtype)
