"""How a sublayer's output joins the residual.

A sublayer returns this rank's share of its output. Summing the ranks' shares and adding them is left to the next
sublayer's entry, which can do both in the kernel of its norm.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dsa_runtime.models.parts import Build, Norm, SublayerInput
from dsa_runtime.ops.hyper import hyper_connect, remix
from dsa_runtime.ops.rowwise import rms_norm

Streams = tuple[Tensor, Tensor]  # and the mixing that awaits the next update


class Entry(Protocol):
    def of_sum(self, share: Tensor, residual: Any) -> SublayerInput:
        """A sublayer's input, from the output of the one before."""


class Sum(nn.Module):
    """The two ends of an ordinary residual."""

    def __init__(self, build: Build, norm: str) -> None:
        super().__init__()
        self.norm = Norm(build, norm, build.shapes.hidden, quantize=False)

    def begin(self, share: Tensor) -> Tensor:
        return torch.zeros_like(share)

    def end(self, share: Tensor, residual: Tensor) -> SublayerInput:
        return self.norm.of_sum(share, residual)


class HyperEnds(nn.Module):
    """The first update is copied into every stream, and their mean is the result."""

    def __init__(self, build: Build, norm: str, count: int) -> None:
        super().__init__()
        self.gain, self.eps = build.weights.vector(f"{norm}.weight", build.shapes.hidden), build.shapes.eps
        self.count, self.remix, self.norm = count, build.pick(remix), build.pick(rms_norm)
        self.communicator = build.communicator

    def begin(self, share: Tensor) -> Streams:
        rows, hidden = share.shape
        mixing = share.new_ones(rows, 1 + self.count, self.count, dtype=torch.float32)
        return share.new_zeros(rows, self.count, hidden), mixing

    def end(self, share: Tensor, residual: Streams) -> SublayerInput:
        streams, mixing = residual
        mean = self.remix(self.communicator.all_reduce(share), streams, mixing).mean(1)
        return SublayerInput(self.norm(mean, self.gain, self.eps), None, mean)


class HyperConnection(nn.Module):
    def __init__(self, build: Build, name: str, norm: Norm) -> None:
        super().__init__()
        s, weights = build.shapes, build.weights
        assert s.hyper is not None
        logits = (2 + s.hyper.streams) * s.hyper.streams
        self.weight = weights.small([f"{name}_fn"], (logits, s.hyper.streams * s.hidden))
        self.base, self.scales = weights.vector(f"{name}_base", logits), weights.vector(f"{name}_scale", 3)
        self.rule, self.norm = (s.eps, s.hyper.eps, s.hyper.iterations, norm.quantized), norm
        self.connect, self.communicator = build.pick(hyper_connect), build.communicator

    def of_sum(self, share: Tensor, residual: Streams) -> SublayerInput:
        update = self.communicator.all_reduce(share)
        weights = self.weight, self.base, self.scales, self.norm.gain
        streams, mixing, hidden, *operand = self.connect(update, residual[0], residual[1], *weights, *self.rule)
        return SublayerInput(hidden, (operand[0], operand[1]) if operand else None, (streams, mixing))
