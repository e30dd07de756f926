"""A checkpoint as one rank sees it. The layers ask for their share's shapes, and get that rank's slices."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.config.shapes import Shapes
from dsa_runtime.parallel.layout import Cut, Layout
from dsa_runtime.weights.checkpoint import WholeCheckpoint
from dsa_runtime.weights.cuts import ANY_EXPERT, model_cuts
from dsa_runtime.weights.dspark import drafter_cuts
from dsa_runtime.weights.formats import UNQUANTIZED
from dsa_runtime.weights.formats.base import Shape, WeightFormat
from dsa_runtime.weights.lora import Update

ROUTED_EXPERT = re.compile(r"(?P<before>.*\.experts\.)(?P<number>\d+)(?P<after>\..*)")


class Sliced:
    """One rank's slices. Those that are aligned for their weight's format keep it, and the others are dequantized."""

    def __init__(self, whole: WholeCheckpoint, layout: Layout, shapes: Shapes) -> None:
        self.whole = whole
        cuts = model_cuts(layout, shapes)
        if shapes.drafter is not None:
            cuts |= drafter_cuts(layout, shapes.drafter)
        self._cuts = {name: cut for name, cut in cuts.items() if cut.size < cut.whole}
        self._experts = shapes.moe.experts
        self._held_experts = len(layout.share(shapes).moe.held_experts)

    def format_of(self, name: str) -> WeightFormat:
        stored_format = self.whole.format_of(name)
        cut = self._cut(name)
        if cut is None:
            return stored_format
        is_aligned = cut.size % stored_format.alignment(cut.axis) == 0 and cut.whole % cut.size == 0
        return stored_format if is_aligned else UNQUANTIZED

    def require(self, name: str, shape: Shape) -> None:
        """Every rank checks the whole checkpoint, so all of them refuse a bad one alike."""
        if (cut := self._cut(name)) is not None:
            shape = _whole_shape(shape, cut)
        for each in self._on_all_ranks(name):
            self.whole.require(each, shape)

    def refuse_unused(self) -> None:
        self.whole.refuse_unused()

    def shard(self, name: str) -> Path:
        return self.whole.shard(name)

    def read_weight(self, name: str, shape: Shape) -> list[Tensor]:
        cut = self._cut(name)
        if cut is None:
            return self.whole.read_weight(name, shape)
        stored_format = self.whole.format_of(name)
        start = min(cut.start, cut.whole)
        stop = min(cut.start + cut.size, cut.whole)
        aligned_start = start - start % stored_format.alignment(cut.axis)
        region = (*(slice(0, size) for size in shape[: cut.axis]), slice(aligned_start, stop))
        tensors = self.whole.read_weight(name, _whole_shape(shape, cut), region)
        if self.format_of(name) is not UNQUANTIZED:
            return tensors

        values = stored_format.dequantize(tensors, tensors[0].device)
        values = values.narrow(cut.axis, start - aligned_start, stop - start)
        if stop - start < cut.size:  # the vocabulary ends within this rank's rows
            values = F.pad(values, (0, 0, 0, cut.size - len(values)))
        return [values]

    def shares(self, updates: Mapping[str, Update]) -> dict[str, Update]:
        """An adapter's updates, sliced like their weights."""
        return {name: update.share(self._cut(name)) for name, update in updates.items()}

    def _cut(self, name: str) -> Cut | None:
        if not self._cuts:
            return None
        if expert := ROUTED_EXPERT.match(name):
            name = expert["before"] + ANY_EXPERT + expert["after"]
        return self._cuts.get(name)

    def _on_all_ranks(self, name: str) -> list[str]:
        """The weight, and if ranks hold different experts, the one in its place on each other rank."""
        if self._held_experts == self._experts or not (expert := ROUTED_EXPERT.match(name)):
            return [name]
        before, number, after = expert.groups()
        numbers = range(int(number) % self._held_experts, self._experts, self._held_experts)
        return [f"{before}{each}{after}" for each in numbers]


def _whole_shape(shape: Shape, cut: Cut) -> Shape:
    return *shape[: cut.axis], cut.whole, *shape[cut.axis + 1 :]
