"""How a sublayer's output joins the residual.

A sublayer returns this rank's share of its output. Summing the ranks' shares and adding them to the residual is left to
the next sublayer's norm, which can do it all in one kernel. So each kind of residual has two modules: the norm before
every sublayer, and the ends, which begin the residual and close it with the final norm.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dsa_runtime.config.layers import HyperConnectionSpec, ResidualSpec
from dsa_runtime.kernels import arguments
from dsa_runtime.models.parts import Build, Norm, SublayerInput, optional_operand
from dsa_runtime.ops.hyper import hyper_connect, remix
from dsa_runtime.ops.rowwise import rms_norm
from dsa_runtime.weights.formats.base import InputFormat

Streams = tuple[Tensor, Tensor]  # the residual streams, and the mixing that awaits the next sublayer's output


class SublayerNorm(Protocol):
    def of_sum(self, share: Tensor, residual: Any) -> SublayerInput:
        """A sublayer's input, from the output of the one before."""


class ResidualEnds(Protocol):
    def begin(self, share: Tensor) -> Any:
        """The residual to which the embedding's `share` will be added."""

    def end(self, share: Tensor, residual: Any) -> SublayerInput:
        """The final norm, after the last sublayer's `share`."""


def sublayer_norm(build: Build, spec: ResidualSpec, norm_name: str, connection_name: str) -> SublayerNorm:
    if isinstance(spec, HyperConnectionSpec):
        return HyperConnection(build, spec, connection_name, norm_name)
    return Norm(build, norm_name, build.shapes.hidden, build.shapes.eps, build.input_format)


def residual_ends(build: Build, spec: ResidualSpec, norm_name: str) -> ResidualEnds:
    if isinstance(spec, HyperConnectionSpec):
        return HyperEnds(build, spec, norm_name)
    return PlainEnds(build, norm_name, build.shapes.eps)


class PlainEnds(nn.Module):
    """The ends of an ordinary residual."""

    def __init__(self, build: Build, norm_name: str, eps: float) -> None:
        super().__init__()
        self.norm = Norm(build, norm_name, build.shapes.hidden, eps)

    def begin(self, share: Tensor) -> Tensor:
        return torch.zeros_like(share)

    def end(self, share: Tensor, residual: Tensor) -> SublayerInput:
        return self.norm.of_sum(share, residual)


class HyperEnds(nn.Module):
    """The ends of hyper-connections. The embedding is copied into every stream, and their mean is the result."""

    def __init__(self, build: Build, spec: HyperConnectionSpec, norm_name: str) -> None:
        super().__init__()
        self.gain = build.weights.vector(f"{norm_name}.weight", build.shapes.hidden)
        self.eps = build.shapes.eps
        self.count = spec.streams
        self.communicator = build.communicator
        self.remix = build.pick(remix)
        self.norm = build.pick(rms_norm)

    def begin(self, share: Tensor) -> Streams:
        rows, hidden = share.shape
        mixing = share.new_ones(rows, 1 + self.count, self.count, dtype=torch.float32)
        return share.new_zeros(rows, self.count, hidden), mixing

    def end(self, share: Tensor, residual: Streams) -> SublayerInput:
        streams, mixing = residual
        mean = self.remix(self.communicator.all_reduce(share), streams, mixing).mean(1)
        return SublayerInput(self.norm(mean, self.gain, self.eps), None, mean)


class HyperConnection(nn.Module):
    """Mixes a sublayer's output into the streams, then reads and normalizes the next sublayer's input."""

    def __init__(self, build: Build, spec: HyperConnectionSpec, name: str, norm_name: str) -> None:
        super().__init__()
        shapes = build.shapes
        weights = build.weights
        logits = (2 + spec.streams) * spec.streams
        self.weights = arguments.HyperWeights(
            gain=weights.vector(f"{norm_name}.weight", shapes.hidden),
            weight=weights.small([f"{name}_fn"], (logits, spec.streams * shapes.hidden)),
            base=weights.vector(f"{name}_base", logits),
            scales=weights.vector(f"{name}_scale", 3),
        )
        self.rule = arguments.HyperRule(norm_eps=shapes.eps, eps=spec.eps, iterations=spec.iterations)
        self.quantizes = build.input_format is InputFormat.FP8
        self.communicator = build.communicator
        self.connect = build.pick(hyper_connect)

    def of_sum(self, share: Tensor, residual: Streams) -> SublayerInput:
        streams, mixing = residual
        update = self.communicator.all_reduce(share)
        outputs = self.connect(update, streams, mixing, self.weights, self.rule, self.quantizes)
        streams, mixing, hidden, *fp8_outputs = outputs
        return SublayerInput(hidden, optional_operand(fp8_outputs), (streams, mixing))
