"""A checkpoint as one rank sees it. The layers ask for their share's shapes, and get that rank's slices."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.config.shapes import Shapes
from dsa_runtime.memory.layout import FP8, GROUP
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.parallel.layout import Cut, Layout
from dsa_runtime.weights.checkpoint import DRAFTER, SCALE, Checkpoint, Part
from dsa_runtime.weights.lora import Update


def _with(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return *shape[:axis], size, *shape[axis + 1 :]


class Sliced:
    """Slices that end at the FP8 blocks' edges stay FP8. Any others are dequantized, each value by its own block."""

    def __init__(self, whole: Checkpoint, layout: Layout, shapes: Shapes) -> None:
        self.whole, self.cuts, self.recurrent = whole, layout.cuts(shapes), set(shapes.recurrent_layers)
        self.experts, self.held = shapes.experts, len(layout.share(shapes).held_experts)

    def is_fp8(self, name: str) -> bool:
        return self.whole.is_fp8(name) and ((cut := self._cut(name)) is None or _keeps_blocks(cut))

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Every rank checks the whole checkpoint, so all of them refuse a bad one alike."""
        if name.endswith(SCALE):  # required with its weight
            return
        cut = self._cut(name)
        shape = shape if cut is None else _with(shape, cut.axis, cut.whole)
        for each in self._on_all_ranks(name):
            self.whole.require(each, shape)
            if self.whole.is_fp8(each):
                self.whole.require(each + SCALE, tuple(cdiv(size, GROUP) for size in shape))

    def refuse_unused(self) -> None:
        self.whole.refuse_unused()

    def shard(self, name: str) -> Path:
        return self.whole.shard(name)

    def read(self, name: str, shape: tuple[int, ...], part: Part = ()) -> Tensor:
        if (cut := self._cut(name)) is None:
            return self.whole.read(name, shape)
        axis, start, size, whole = Cut(cut.axis, *(n // GROUP for n in cut[1:])) if name.endswith(SCALE) else cut
        stored, start, end = _with(shape, axis, whole), min(start, whole), min(start + size, whole)
        values = self.whole.read(name, stored, (*[slice(None)] * axis, slice(start, end)))
        if values.dtype == FP8 and not _keeps_blocks(cut):
            scales = self.whole.read(name + SCALE, tuple(cdiv(n, GROUP) for n in stored)).float()
            rows, columns = (torch.arange(n) + start * (side == axis) for side, n in enumerate(values.shape))
            values = values.float() * scales[rows // GROUP][:, columns // GROUP]
        return values if end - start == size else F.pad(values, (0, 0, 0, size - len(values)))  # the vocabulary's end

    def shares(self, updates: Mapping[str, Update]) -> dict[str, Update]:
        return {name: update.share(self._cut(name)) for name, update in updates.items()}

    def _cut(self, name: str) -> Cut | None:
        *_, outer, module, tensor = "", "", *name.removesuffix(SCALE).removesuffix(".weight").split(".")
        if name.startswith(DRAFTER):
            return self.cuts.get(("drafter", tensor))
        if module == "self_attn" and int(outer) in self.recurrent:
            return self.cuts.get(("kda", tensor))
        return self.cuts.get((outer if outer == "experts" else module, tensor))

    def _on_all_ranks(self, name: str) -> list[str]:
        """An expert's tensor, and the one in its place on each other rank."""
        if self.held == self.experts or ".experts." not in name:
            return [name]
        layer, rest = name.split(".experts.")
        number, tensor = rest.split(".", 1)
        return [f"{layer}.experts.{n}.{tensor}" for n in range(int(number) % self.held, self.experts, self.held)]


def _keeps_blocks(cut: Cut) -> bool:
    return cut.size % GROUP == 0 and cut.whole % cut.size == 0
