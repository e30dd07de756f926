"""How a sublayer's update joins the residual. That is left to the next sublayer's entry, whose kernel fuses it."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dsa_runtime.models.parts import Build, Norm, Operand
from dsa_runtime.ops.hyper import hyper_connect, remix
from dsa_runtime.ops.rowwise import add_rms_norm, rms_norm

Streams = tuple[Tensor, Tensor]  # and the mixing that awaits the next update


class Entry(Protocol):
    def of_sum(self, update: Tensor, residual: Any) -> tuple[Tensor, Operand | None, Any]:
        """A sublayer's normalized input, its operand if one was made, and the new residual."""


class Sum(nn.Module):
    """The two ends of an ordinary residual."""

    def __init__(self, build: Build, norm: str) -> None:
        super().__init__()
        self.gain, self.eps = build.weights.vector(f"{norm}.weight", build.shapes.hidden), build.shapes.eps
        self.add_norm = build.pick(add_rms_norm)

    def begin(self, update: Tensor) -> Tensor:
        return torch.zeros_like(update)

    def end(self, update: Tensor, residual: Tensor) -> Tensor:
        return self.add_norm(update, residual, self.gain, self.eps)[0]


class HyperEnds(nn.Module):
    """The first update is copied into every stream, and their mean is the result."""

    def __init__(self, build: Build, norm: str, count: int) -> None:
        super().__init__()
        self.gain, self.eps = build.weights.vector(f"{norm}.weight", build.shapes.hidden), build.shapes.eps
        self.count, self.remix, self.norm = count, build.pick(remix), build.pick(rms_norm)

    def begin(self, update: Tensor) -> Streams:
        rows, hidden = update.shape
        mixing = update.new_ones(rows, 1 + self.count, self.count, dtype=torch.float32)
        return update.new_zeros(rows, self.count, hidden), mixing

    def end(self, update: Tensor, residual: Streams) -> Tensor:
        streams, mixing = residual
        return self.norm(self.remix(update, streams, mixing).mean(1), self.gain, self.eps)


class HyperConnection(nn.Module):
    def __init__(self, build: Build, name: str, norm: Norm) -> None:
        super().__init__()
        s, weights = build.shapes, build.weights
        assert s.hyper is not None
        logits = (2 + s.hyper.streams) * s.hyper.streams
        self.weight = weights.small([f"{name}_fn"], (logits, s.hyper.streams * s.hidden))
        self.base, self.scales = weights.vector(f"{name}_base", logits), weights.vector(f"{name}_scale", 3)
        self.rule, self.norm = (s.eps, s.hyper.eps, s.hyper.iterations, norm.quantized), norm
        self.connect = build.pick(hyper_connect)

    def of_sum(self, update: Tensor, residual: Streams) -> tuple[Tensor, Operand | None, Streams]:
        weights = self.weight, self.base, self.scales, self.norm.gain
        streams, mixing, x, *made = self.connect(update, residual[0], residual[1], *weights, *self.rule)
        return x, (made[0], made[1]) if made else None, (streams, mixing)
