"""Layers ask for their weights as they are built; `load` then streams the checkpoint into them, shard by shard."""

import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from dsa_runtime.errors import DsaError
from dsa_runtime.memory.layout import FP8, GROUP
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.ops.linear import dequantize_blocks
from dsa_runtime.weights.checkpoint import SCALE, Checkpoint
from dsa_runtime.weights.lora import Update

Parts = Sequence[tuple[str, int]]  # the names and row counts of matrices that lie one above the other
CONVERTED_VALUES = 2**24  # of a matrix, at a time


class _Fill(NamedTuple):
    name: str
    weight: Tensor
    scale: Tensor | None


def _blocks(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(cdiv(size, GROUP) for size in shape)


def _factors(update: Update, device: torch.device) -> tuple[Tensor, Tensor]:
    """In float32, with the scale in the second."""
    a, b = update.a.to(device, torch.float32), update.b.to(device, torch.float32) * update.scale
    if not (a.sum() + b.sum()).isfinite():
        raise DsaError(f"The adapter's {update.name} holds NaN or infinity. Check its training.")
    return a, b


class _Merger:
    """Adds an adapter's update to a matrix.

    Rounding to the nearest BF16 would drop every change below half a step, so it is done at random. The seed is the
    name's, which makes every start and every rank round alike.
    """

    def __init__(self, update: Update, name: str, weight: Tensor) -> None:
        self.device, self.dtype = weight.device, weight.dtype
        self.a, self.b = _factors(update, self.device)
        self.generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))

    def merged(self, stored: Tensor, rows: slice) -> Tensor:
        total = torch.addmm(stored.to(self.device, torch.float32), self.b[rows], self.a)
        if self.dtype != torch.bfloat16:
            return total
        noise = torch.randint(2**16, total.shape, generator=self.generator, device=self.device, dtype=torch.int32)
        return noise.add_(total.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32)


class Weights:
    def __init__(
        self, checkpoint: Checkpoint, ledger: Ledger, dtype: torch.dtype, updates: Mapping[str, Update] | None = None
    ) -> None:
        """`updates` are merged as the weights load, and a matrix that has one does not stay FP8."""
        self.checkpoint, self.ledger, self.dtype, self.updates = checkpoint, ledger, dtype, dict(updates or {})
        self._fills: list[_Fill] = []

    def vector(self, name: str, size: int) -> Tensor:
        """Norm gains and biases are small, and stay float32."""
        return self.small([name], (size,))

    def small(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        """Tensors of one shape, one above the other, in float32."""
        out = self.ledger.zeros("weights", (len(names) * shape[0], *shape[1:]), torch.float32)
        for name, part in zip(names, out.split(shape[0]), strict=True):
            self._expect(name, part, None)
        return out

    def plain(self, parts: Parts, columns: int) -> Tensor:
        """One matrix in the model's dtype, however its parts are stored."""
        return self._allocate([parts], columns, quantized=False)[0][0]

    def stack(self, matrices: Sequence[Parts], columns: int) -> tuple[Tensor, Tensor | None]:
        """Equal matrices as [count, rows, columns], with their block scales where they can stay FP8.

        They can if all parts are FP8 and meet at block boundaries, as in every published checkpoint.
        """
        quantized = (
            self.dtype != torch.float32
            and all(
                self.checkpoint.is_fp8(name) and name not in self.updates for parts in matrices for name, _ in parts
            )
            and all(rows % GROUP == 0 for _, rows in matrices[0][:-1])
        )
        return self._allocate(matrices, columns, quantized)

    def keep_apart(self, matrices: Sequence[Parts], columns: int) -> tuple[Tensor, Tensor]:
        """Before `stack`, take its updates away from it: [count, rank, columns] and [count, rows, rank]."""
        placed, rank = [], 1
        for index, parts in enumerate(matrices):
            row, first, end, previous = 0, 0, 0, None
            for name, rows in parts:
                if (update := self.updates.pop(name, None)) is not None:
                    if update.a is not previous:  # a gate and an up projection may share their first factor
                        first, end, previous = end, end + len(update.a), update.a
                    placed.append((update, index, slice(row, row + rows), slice(first, end)))
                row, rank = row + rows, max(rank, end)
        rank = 8 * cdiv(rank, 8)  # which aligns the rows
        a = self.ledger.zeros("adapter", (len(matrices), rank, columns), self.dtype)
        b = self.ledger.zeros("adapter", (len(matrices), row, rank), self.dtype)
        for update, index, outputs, ranks in () if a.is_meta else placed:
            a[index, ranks], b[index, outputs, ranks] = _factors(update, a.device)
        return a, b

    def check(self) -> None:
        """Once the layers are built, refuse whatever would otherwise stop `load` halfway."""
        self.checkpoint.refuse_unused()
        for fill in self._fills:
            if (update := self.updates.get(fill.name)) is not None:
                _factors(update, fill.weight.device)

    def load(self, shards: Iterable[Path] | None = None) -> None:
        """Until then the weights are zeros. `shards` gives the checkpoint's files, each once it should be read."""
        total = sum(fill.weight.nbytes for fill in self._fills)
        by_shard = defaultdict[Path, list[_Fill]](list)
        for fill in self._fills:
            by_shard[self.checkpoint.shard(fill.name)].append(fill)
        self._fills = []
        delay = 0 if sys.stderr.isatty() else 2  # a log gets no bar for a load that is over at once
        with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False, delay=delay) as bar:
            for shard in sorted(by_shard) if shards is None else shards:
                for fill in by_shard.pop(shard, ()):
                    self._fill(*fill)
                    bar.update(fill.weight.nbytes)
        assert not by_shard, f"{next(iter(by_shard))} was not among the shards"
        self.updates.clear()  # other ranks' experts

    def _fill(self, name: str, weight: Tensor, scale: Tensor | None) -> None:
        stored, blocks = self.checkpoint.read(name, tuple(weight.shape)), None
        if self.checkpoint.is_fp8(name):
            blocks = self.checkpoint.read(name + SCALE, _blocks(weight.shape))
        if scale is not None and blocks is not None:
            weight.copy_(stored)
            scale.copy_(blocks)
            return

        # The pools may have taken the device's memory by now, so a large matrix is converted a few rows at a time.
        update = self.updates.pop(name, None)
        merger = None if update is None else _Merger(update, name, weight)
        step = GROUP * cdiv(CONVERTED_VALUES, GROUP * weight[0].numel())
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            values = stored[rows]
            if blocks is not None:
                scales = blocks[start // GROUP : (start + step) // GROUP]
                values = dequantize_blocks(values.to(weight.device), scales.to(weight.device).float())
            weight[rows].copy_(values if merger is None else merger.merged(values, rows))

    def _allocate(self, matrices: Sequence[Parts], columns: int, quantized: bool) -> tuple[Tensor, Tensor | None]:
        shape = sum(rows for _, rows in matrices[0]), columns
        weight = self.ledger.zeros("weights", (len(matrices), *shape), FP8 if quantized else self.dtype)
        scale = self.ledger.zeros("weights", (len(matrices), *_blocks(shape)), torch.float32) if quantized else None
        if weight.is_meta:  # only being sized, for which a view of each part would take seconds
            for name, rows in (part for parts in matrices for part in parts):
                self._require(name, (rows, columns))
            return weight, scale
        for index, parts in enumerate(matrices):
            end = 0
            for name, rows in parts:
                start, end = end, end + rows
                blocks = None if scale is None else scale[index, start // GROUP : cdiv(end, GROUP)]
                self._expect(name, weight[index, start:end], blocks)
        return weight, scale

    def _expect(self, name: str, weight: Tensor, scale: Tensor | None) -> None:
        self._require(name, tuple(weight.shape))
        self._fills.append(_Fill(name, weight, scale))

    def _require(self, name: str, shape: tuple[int, ...]) -> None:
        self.checkpoint.require(name, shape)
        if self.checkpoint.is_fp8(name):
            self.checkpoint.require(name + SCALE, _blocks(shape))
