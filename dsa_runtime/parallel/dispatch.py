"""How rows travel to the ranks that hold their experts, and how the results come back.

All ranks share the experts. The ranks of a tensor group hold the same rows, so only cp ranks exchange anything
here. What `combine` returns is still a share, which the tensor group's all-reduce completes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.parallel.collectives import Group


class RoutedRows(NamedTuple):
    hidden: Tensor
    operand: tuple[Tensor, Tensor | None] | None  # `hidden` in FP8 and its scales, if the norm made them
    experts: Tensor  # int32 [rows, choices], counted from this rank's first expert
    weights: Tensor  # float32 [rows, choices]


class Dispatcher:
    """For a rank that is alone in its cp group, where nothing travels."""

    def dispatch(self, rows: RoutedRows) -> RoutedRows:
        """The rows that this rank's experts compute."""
        return rows

    def combine(self, outputs: Tensor) -> Tensor:
        """From the outputs for the dispatched rows, those for this rank's own rows."""
        return outputs


class ReplicatedDispatcher(Dispatcher):
    """For cp ranks that all hold the same rows."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def combine(self, outputs: Tensor) -> Tensor:
        return self.group.sum(outputs)


class GatherDispatcher(Dispatcher):
    """For cp ranks that hold different rows. Every rank gets them all."""

    def __init__(self, group: Group, first_expert: int) -> None:
        self.group, self.first_expert = group, first_expert

    def dispatch(self, rows: RoutedRows) -> RoutedRows:
        """The routes travel in one message with the rows. The operand stays: making it again is cheaper."""
        parts = rows.hidden, self._shifted(rows.experts, self.first_expert), rows.weights
        words = [part.view(torch.int32) for part in parts]
        gathered = self.group.gather(torch.cat(words, dim=1)).split([part.shape[1] for part in words], dim=1)
        hidden, experts, weights = (
            received.contiguous().view(part.dtype) for received, part in zip(gathered, parts, strict=True)
        )
        return RoutedRows(hidden, None, self._shifted(experts, -self.first_expert), weights)

    def combine(self, outputs: Tensor) -> Tensor:
        return self.group.sum_scatter(outputs)

    @staticmethod
    def _shifted(experts: Tensor, offset: int) -> Tensor:
        return experts + offset if offset else experts
