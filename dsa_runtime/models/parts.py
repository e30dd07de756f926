"""What layers are built from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsa_runtime.config.shapes import Shapes
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.ops.embed import embed
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.registry import Op, P, R
from dsa_runtime.ops.rowwise import add_rms_norm, add_rms_norm_fp8, quantize, rms_norm, rms_norm_fp8
from dsa_runtime.parallel.communicator import Communicator
from dsa_runtime.weights.formats import declared_format
from dsa_runtime.weights.formats.base import InputFormat, WeightFormat
from dsa_runtime.weights.loader import Parts, Weights

Operand = tuple[Tensor, Tensor | None]  # activations as a product takes them: values, and scales if those are FP8


class SublayerInput(NamedTuple):
    """What the norm before an attention or an MLP returns."""

    hidden: Tensor  # normalized
    quantized: Operand | None  # `hidden` in FP8, if the norm quantizes
    residual: Any  # which includes the sublayer before


def optional_operand(fp8_outputs: Sequence[Tensor]) -> Operand | None:
    """From the last outputs of a norm's op, which are FP8 values and scales if it was asked to quantize."""
    return (fp8_outputs[0], fp8_outputs[1]) if fp8_outputs else None


@dataclass(frozen=True)
class Variant:
    """The choices among implementations. Layers make them once, when they are built."""

    backend: Backend
    fused: bool  # the indexer's prologue
    shortcut: bool  # the indexer scores nothing where it would select every key
    hadamard: bool  # index keys and queries are rotated before they are quantized
    ue8m0: bool  # and their scales are powers of two
    two_streams: bool  # the fused prologue may use a second stream
    invariant: bool = False  # a row gets the same bits in any batch

    @property
    def tuned(self) -> bool:
        """Whether kernels run, and not the ops' references."""
        return self.backend is not Backend.REFERENCE

    @property
    def takes_fastest_kernels(self) -> bool:
        """Whether a layer may use those of Hopper's kernels in which a row's bits depend on its batch."""
        return self.backend is Backend.HOPPER and not self.invariant

    @property
    def runs_row_by_row(self) -> bool:
        """The references give a row the same bits in any batch only if they get one row at a time."""
        return self.invariant and not self.tuned

    def for_drafter(self) -> "Variant":
        """Drafts never change the output, so they may depend on their batch."""
        return replace(self, invariant=False)


@dataclass(frozen=True)
class Build:
    """All that a module's constructor needs besides its spec. `shapes` are this rank's share."""

    shapes: Shapes
    weights: Weights
    variant: Variant
    communicator: Communicator = field(default_factory=Communicator)

    def pick(self, op: Op[P, R]) -> Callable[P, R]:
        return op.pick(self.variant.backend, self.variant.invariant)

    def for_drafter(self) -> "Build":
        return replace(self, variant=self.variant.for_drafter(), communicator=self.communicator.for_drafter())

    def layer_name(self, number: int) -> str:
        return self.shapes.storage.layer_name(number)

    @property
    def input_format(self) -> InputFormat:
        """What the model's norms produce: the input of the weight format that config.json declares for attention.

        A matrix in another format ignores it, and makes its own input if it must.
        """
        last_layer = self.layer_name(self.shapes.stored_layers[-1].number)  # the first ones are often left unquantized
        weight_format = declared_format(self.shapes.storage, f"{last_layer}.self_attn.q_b_proj")
        return weight_format.input_format if weight_format.runs_in(self.weights.dtype) else InputFormat.PLAIN


class Norm(nn.Module):
    """An RMS norm. If its `output` is for products that take FP8, the same kernel also quantizes."""

    def __init__(
        self, build: Build, name: str, width: int, eps: float, output: InputFormat = InputFormat.PLAIN
    ) -> None:
        super().__init__()
        self.communicator = build.communicator
        self.gain = build.weights.vector(f"{name}.weight", width)
        self.eps = eps
        self.quantizes = output is InputFormat.FP8
        self.norm = build.pick(rms_norm)
        self.norm_fp8 = build.pick(rms_norm_fp8)
        self.add_norm: Callable[..., Sequence[Tensor]] = (
            build.pick(add_rms_norm_fp8) if self.quantizes else build.pick(add_rms_norm)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Operand | None]:
        """The normalized x, and its FP8 form if the norm quantizes."""
        if not self.quantizes:
            return self.norm(x, self.gain, self.eps), None
        x, values, scales = self.norm_fp8(x, self.gain, self.eps)
        return x, (values, scales)

    def of_sum(self, share: Tensor, residual: Tensor) -> SublayerInput:
        """The norm of the sum of the residual and all ranks' shares."""
        outputs: Sequence[Tensor]
        if (fused := self.communicator.fused_for(share)) is not None:
            outputs = fused.sum_and_norm(share, residual, self.gain, self.eps, self.quantizes)
        else:
            outputs = self.add_norm(self.communicator.all_reduce(share), residual, self.gain, self.eps)
        hidden, total, *fp8_outputs = outputs
        return SublayerInput(hidden, optional_operand(fp8_outputs), total)


class Embedding(nn.Module):
    """The token embedding. Like a sublayer, it returns this rank's share."""

    def __init__(self, build: Build, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.part = build.communicator.vocabulary_part
        self.embed = build.pick(embed)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.embed(self.weight, tokens, self.part)


class Head(nn.Module):
    """An unquantized projection to float32 logits."""

    def __init__(self, build: Build, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.linear = build.pick(linear)

    def forward(self, states: Tensor) -> Tensor:
        return self.linear(states, None, self.weight, None, torch.float32)


class InputQuantizer:
    """Gives activations the form that a weight format's products take."""

    def __init__(self, build: Build, weight_format: WeightFormat) -> None:
        self.takes_fp8 = weight_format.input_format is InputFormat.FP8
        self.quantize = build.pick(quantize)

    def __call__(self, x: Tensor, quantized: Operand | None = None) -> Operand:
        """`quantized` is x in FP8, if an earlier kernel has already made that."""
        if not self.takes_fp8:
            return x, None
        return self.quantize(x, False) if quantized is None else quantized


class Linear(nn.Module):
    """One or more projections of the same input, as one GEMM."""

    def __init__(self, build: Build, parts: Parts, inputs: int, only: WeightFormat | None = None) -> None:
        """`only` is for a weight that goes to an op which knows no other quantized format."""
        super().__init__()
        self.format, self.matrix = build.weights.matrix(parts, inputs, only)
        self.dtype: torch.dtype = build.weights.dtype
        self.operand = InputQuantizer(build, self.format)
        self.linear = build.pick(self.format.linear)

    @property
    def weight(self) -> Tensor:
        return self.matrix[0]

    @property
    def scale(self) -> Tensor | None:
        return self.matrix[1]

    def forward(self, x: Tensor, quantized: Operand | None = None) -> Tensor:
        return self.of_operand(self.operand(x, quantized))

    def of_operand(self, operand: Operand) -> Tensor:
        """The product, for an input that already has the form which the weight's format takes."""
        return self.linear(*operand, *self.matrix, self.dtype)
