"""Layers ask for their weights as they are built; `load` then streams the checkpoint into them, shard by shard."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.weights.adapter import Adapter
from dsa_runtime.weights.checkpoint import Checkpoint
from dsa_runtime.weights.formats import UNQUANTIZED
from dsa_runtime.weights.formats.base import Matrix, Shape, WeightFormat, take_rows
from dsa_runtime.weights.lora import Update

Parts = Sequence[tuple[str, int]]  # the names and row counts of matrices that lie one above the other
CONVERTED_VALUES = 2**24  # of a matrix, at a time
CONVERTED_ROWS = 128  # in multiples of this, at which every format is aligned


class _Destination(NamedTuple):
    """Where one of the checkpoint's weights goes."""

    name: str
    shape: Shape
    format: WeightFormat  # on the device
    tensors: list[Tensor]


class ExpertStacks(NamedTuple):
    """A layer's experts on the device."""

    format: WeightFormat  # whose ops take both stacks
    gate_up: Matrix
    down: Matrix


class Weights:
    """Allocates a model's weights, which are zeros until `load`."""

    def __init__(
        self, checkpoint: Checkpoint, ledger: Ledger, dtype: torch.dtype, updates: Mapping[str, Update] | None = None
    ) -> None:
        """`updates` are a LoRA adapter's. They are merged as the weights load, unless a layer takes them first."""
        self.checkpoint = checkpoint
        self.ledger = ledger
        self.dtype = dtype
        self.adapter = Adapter(updates or {}, ledger, dtype)
        self._destinations: list[_Destination] = []

    def vector(self, name: str, size: int) -> Tensor:
        """A norm's gain or a bias. They are small, and stay float32."""
        return self.small([name], (size,))

    def small(self, names: Sequence[str], shape: Shape) -> Tensor:
        """Weights of one shape, one above the other, in float32."""
        stacked = self.ledger.zeros("weights", (len(names) * shape[0], *shape[1:]), torch.float32)
        for name, part in zip(names, stacked.split(shape[0]), strict=True):
            self.checkpoint.require(name, shape)
            self._destinations.append(_Destination(name, shape, UNQUANTIZED, [part]))
        return stacked

    def plain(self, parts: Parts, columns: int) -> Tensor:
        """One matrix in the model's dtype, however its parts are stored."""
        [stack] = self._allocate([parts], columns, UNQUANTIZED)
        return stack[0]

    def matrix(self, parts: Parts, columns: int, only: WeightFormat | None = None) -> Matrix:
        """One matrix, in its parts' format if it can keep that. With `only`, any other format is dequantized."""
        weight_format = self._device_format([parts])
        if only is not None and not isinstance(weight_format, type(only)):
            weight_format = UNQUANTIZED
        stacks = self._allocate([parts], columns, weight_format)
        return Matrix(weight_format, weight_format.op_arguments([stack[0] for stack in stacks]))

    def experts(self, gate_ups: Sequence[Parts], hidden: int, downs: Sequence[Parts], width: int) -> ExpertStacks:
        """The experts' two stacks [count, rows, columns], each in its parts' format if it can keep that.

        One op takes both. So if their formats have different ops, the one that takes more memory is dequantized.
        """
        gate_up_format = self._device_format(gate_ups)
        down_format = self._device_format(downs)
        smaller = min(gate_up_format, down_format, key=lambda each: each.value_bytes)

        def stack(matrices: Sequence[Parts], columns: int, weight_format: WeightFormat) -> Matrix:
            if weight_format.experts is not smaller.experts:
                weight_format = UNQUANTIZED
            return Matrix(weight_format, weight_format.op_arguments(self._allocate(matrices, columns, weight_format)))

        return ExpertStacks(smaller, stack(gate_ups, hidden, gate_up_format), stack(downs, width, down_format))

    def check(self) -> None:
        """Once the layers are built, refuse whatever would otherwise stop `load` halfway."""
        self.checkpoint.refuse_unused()
        self.adapter.refuse_non_finite(destination.name for destination in self._destinations)

    def load(self, shards: Iterable[Path] | None = None) -> None:
        """Fill the weights. `shards` gives the checkpoint's files, each once it should be read."""
        total = sum(destination.tensors[0].nbytes for destination in self._destinations)
        by_shard = defaultdict[Path, list[_Destination]](list)
        for destination in self._destinations:
            by_shard[self.checkpoint.shard(destination.name)].append(destination)
        self._destinations = []
        if shards is None:
            shards = sorted(by_shard)
        delay = 0 if sys.stderr.isatty() else 2  # a log gets no bar for a load that is over at once
        with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False, delay=delay) as bar:
            for shard in shards:
                for destination in by_shard.pop(shard, ()):
                    self._fill(destination)
                    bar.update(destination.tensors[0].nbytes)
        assert not by_shard, f"{next(iter(by_shard))} was not among the shards"
        self.adapter.drop_remaining()

    def _device_format(self, matrices: Sequence[Parts]) -> WeightFormat:
        """The parts' format, if they share one and meet where it is aligned, as in every published checkpoint."""
        names = [name for parts in matrices for name, _ in parts]
        stored_format = self.checkpoint.format_of(names[0])
        can_keep = (
            stored_format.runs_in(self.dtype)
            and all(rows % stored_format.alignment(0) == 0 for _, rows in matrices[0][:-1])
            and all(self.checkpoint.format_of(name) is stored_format for name in names)
            and not self.adapter.changes_any(names)
        )
        return stored_format if can_keep else UNQUANTIZED

    def _allocate(self, matrices: Sequence[Parts], columns: int, weight_format: WeightFormat) -> list[Tensor]:
        """The format's tensors, each with a first axis that counts the matrices."""
        shape = sum(rows for _, rows in matrices[0]), columns
        stacks = [
            self.ledger.zeros("weights", (len(matrices), *tensor.shape(shape)), tensor.device_type or self.dtype)
            for tensor in weight_format.on_device
        ]
        for parts in matrices:
            for name, rows in parts:
                self.checkpoint.require(name, (rows, columns))
        if stacks[0].is_meta:  # only being sized, for which a view of each part would take seconds
            return stacks
        for index, parts in enumerate(matrices):
            tensors = [stack[index] for stack in stacks]
            start = 0
            for name, rows in parts:
                views = take_rows(weight_format.on_device, tensors, slice(start, start + rows))
                self._destinations.append(_Destination(name, (rows, columns), weight_format, views))
                start += rows
        return stacks

    def _fill(self, destination: _Destination) -> None:
        tensors = self.checkpoint.read_weight(destination.name, destination.shape)
        if destination.format is UNQUANTIZED:
            self._convert(destination.name, tensors, destination.tensors[0])
        else:
            destination.format.load(destination.tensors, tensors)

    def _convert(self, name: str, tensors: list[Tensor], weight: Tensor) -> None:
        """Dequantize into `weight`, a few rows at a time: the KV cache may have taken the device's memory by now."""
        stored_format = self.checkpoint.format_of(name)
        merger = self.adapter.take_merger(name, weight)
        step = CONVERTED_ROWS * cdiv(CONVERTED_VALUES, CONVERTED_ROWS * weight[0].numel())
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            values = stored_format.dequantize(take_rows(stored_format.stored, tensors, rows), weight.device)
            if stored_format is not UNQUANTIZED:  # a row's last byte or word may be only partly used
                values = values[:, : weight.shape[1]]
            if merger is not None:
                values = merger.merged(values, rows)
            weight[rows].copy_(values)
