"""Applies the updates of a LoRA adapter: merged into a weight as it loads, or kept apart as factors."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.errors import DsaError
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.weights.lora import Update

RANK_ALIGNMENT = 8  # which aligns the rows of the second factors


class _Placement(NamedTuple):
    """Where an update goes in the factors of a stack."""

    update: Update
    matrix: int
    rows: slice
    ranks: slice


class Merger:
    """Adds an update to a matrix, some rows at a time.

    Rounding to the nearest BF16 would drop every change below half a step, so it is done at random. The seed is the
    name's, which makes every start and every rank round alike.
    """

    def __init__(self, update: Update, name: str, weight: Tensor) -> None:
        self.device = weight.device
        self.dtype = weight.dtype
        self.a, self.b = _factors(update, self.device)
        self.generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))

    def merged(self, values: Tensor, rows: slice) -> Tensor:
        """In float32, but already rounded to the weight's dtype."""
        total = torch.addmm(values.to(self.device, torch.float32), self.b[rows], self.a)
        if self.dtype != torch.bfloat16:
            return total
        # A BF16 value is the upper half of a float32, so noise in the lower half carries into it by the right chance.
        noise = torch.randint(2**16, total.shape, generator=self.generator, device=self.device, dtype=torch.int32)
        return noise.add_(total.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32)


class Adapter:
    """The updates that have not been applied yet, by their weight's name. Without an adapter there are none."""

    def __init__(self, updates: Mapping[str, Update], ledger: Ledger, dtype: torch.dtype) -> None:
        self._updates = dict(updates)
        self._ledger = ledger
        self._dtype = dtype

    def changes_any(self, names: Iterable[str]) -> bool:
        return bool(self._updates) and any(name in self._updates for name in names)

    def refuse_non_finite(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._updates:
                _factors(self._updates[name], self._ledger.device)

    def take_merger(self, name: str, weight: Tensor) -> Merger | None:
        update = self._updates.pop(name, None)
        return None if update is None else Merger(update, name, weight)

    def take_factors(self, matrices: Sequence[Sequence[tuple[str, int]]], columns: int) -> tuple[Tensor, Tensor]:
        """The updates of a stack as factors [count, rank, columns] and [count, rows, rank], which are not merged.

        The arguments are those for one stack of `Weights.experts`, which must be called afterwards.
        """
        placements = [placed for index, parts in enumerate(matrices) for placed in self._take(index, parts)]
        rank = max((placement.ranks.stop for placement in placements), default=1)
        rank = RANK_ALIGNMENT * cdiv(rank, RANK_ALIGNMENT)
        outputs = sum(rows for _, rows in matrices[0])
        a = self._ledger.zeros("adapter", (len(matrices), rank, columns), self._dtype)
        b = self._ledger.zeros("adapter", (len(matrices), outputs, rank), self._dtype)
        if a.is_meta:  # only being sized
            return a, b
        for update, matrix, rows, ranks in placements:
            a[matrix, ranks], b[matrix, rows, ranks] = _factors(update, a.device)
        return a, b

    def drop_remaining(self) -> None:
        """After loading, what remains is for other ranks' experts."""
        self._updates.clear()

    def _take(self, matrix: int, parts: Sequence[tuple[str, int]]) -> list[_Placement]:
        placements: list[_Placement] = []
        row = 0
        ranks = slice(0, 0)
        for name, rows in parts:
            if (update := self._updates.pop(name, None)) is not None:
                # A gate and an up projection may share their first factor.
                if not placements or update.a is not placements[-1].update.a:
                    ranks = slice(ranks.stop, ranks.stop + len(update.a))
                placements.append(_Placement(update, matrix, slice(row, row + rows), ranks))
            row += rows
        return placements


def _factors(update: Update, device: torch.device) -> tuple[Tensor, Tensor]:
    """An update's two factors in float32, with its scale in the second."""
    a = update.a.to(device, torch.float32)
    b = update.b.to(device, torch.float32) * update.scale
    if not (a.sum() + b.sum()).isfinite():
        raise DsaError(f"The adapter's {update.name} holds NaN or infinity. Check its training.")
    return a, b
