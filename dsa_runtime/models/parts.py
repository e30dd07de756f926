"""What layers are built from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsa_runtime.config.shapes import Shapes
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.registry import Op, P, R
from dsa_runtime.ops.rowwise import add_rms_norm, add_rms_norm_fp8, quantize, rms_norm, rms_norm_fp8
from dsa_runtime.parallel.communicator import Communicator
from dsa_runtime.weights.loader import Parts, Weights

Operand = tuple[Tensor, Tensor | None]  # activations, and their scales if they are FP8


class SublayerInput(NamedTuple):
    hidden: Tensor  # normalized
    operand: Operand | None  # its FP8 form, if the norm made one
    residual: Any  # which includes the sublayer before


@dataclass(frozen=True)
class Variant:
    """The choices among implementations. Layers make them once, when they are built."""

    tuned: bool
    fused: bool
    shortcut: bool
    hadamard: bool
    ue8m0: bool
    two_streams: bool
    invariant: bool = False  # a row gets the same bits in any batch

    def for_drafter(self) -> "Variant":
        """Drafts never change the output, so they may depend on their batch."""
        return replace(self, invariant=False)


@dataclass(frozen=True)
class Build:
    shapes: Shapes
    weights: Weights
    variant: Variant
    communicator: Communicator = field(default_factory=Communicator)

    def pick(self, op: Op[P, R]) -> Callable[P, R]:
        return op.pick(self.variant.tuned, self.variant.invariant)

    def for_drafter(self) -> "Build":
        return replace(self, variant=self.variant.for_drafter(), communicator=self.communicator.for_drafter())

    def layer(self, number: int, *modules: str) -> str:
        """The name of a layer, or of a module in it."""
        return ".".join([self.shapes.prefix, "layers", str(number), *modules])


class Norm(nn.Module):
    """An RMS norm before GEMMs. Where those take FP8, the same kernel makes their operand."""

    def __init__(self, build: Build, name: str, width: int, quantize: bool = True) -> None:
        super().__init__()
        self.communicator = build.communicator
        self.gain, self.eps = build.weights.vector(f"{name}.weight", width), build.shapes.eps
        self.quantized = quantize and build.shapes.fp8 and build.weights.dtype != torch.float32
        self.norm, self.norm_fp8 = build.pick(rms_norm), build.pick(rms_norm_fp8)
        self.add_norm, self.add_norm_fp8 = build.pick(add_rms_norm), build.pick(add_rms_norm_fp8)

    def forward(self, x: Tensor) -> tuple[Tensor, Operand | None]:
        if not self.quantized:
            return self.norm(x, self.gain, self.eps), None
        x, values, scales = self.norm_fp8(x, self.gain, self.eps)
        return x, (values, scales)

    def of_sum(self, share: Tensor, residual: Tensor) -> SublayerInput:
        """The norm of the sum of the residual and all ranks' shares."""
        outputs: Sequence[Tensor]
        if (fused := self.communicator.fused_for(share)) is not None:
            outputs = fused.sum_and_norm(share, residual, self.gain, self.eps, self.quantized)
        else:
            add_norm = self.add_norm_fp8 if self.quantized else self.add_norm
            outputs = add_norm(self.communicator.all_reduce(share), residual, self.gain, self.eps)
        hidden, total, *operand = outputs
        return SublayerInput(hidden, (operand[0], operand[1]) if operand else None, total)


class Embedding(nn.Module):
    """Like a sublayer, it returns this rank's share."""

    def __init__(self, build: Build, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.communicator = weight, build.communicator

    def forward(self, tokens: Tensor) -> Tensor:
        return self.communicator.embed(self.weight, tokens)


class Head(nn.Module):
    def __init__(self, build: Build, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.linear = weight, build.pick(linear)

    def forward(self, states: Tensor) -> Tensor:
        return self.linear(states, None, self.weight, None, torch.float32)


class Linear(nn.Module):
    """One or more projections of the same input, as one GEMM."""

    def __init__(self, build: Build, parts: Parts, inputs: int) -> None:
        super().__init__()
        weight, scale = build.weights.stack([parts], inputs)
        self.weight, self.scale = weight[0], None if scale is None else scale[0]
        self.dtype: torch.dtype = build.weights.dtype
        self.linear, self.quantize = build.pick(linear), build.pick(quantize)

    def operand(self, x: Tensor, made: Operand | None = None) -> Operand:
        """x in the form that the weight takes. `made` is another layer's form of the same x, reused if it fits."""
        if self.scale is None:
            return x, None
        return made if made is not None and made[1] is not None else self.quantize(x, False)

    def forward(self, x: Tensor, made: Operand | None = None) -> Tensor:
        return self.linear(*self.operand(x, made), self.weight, self.scale, self.dtype)
