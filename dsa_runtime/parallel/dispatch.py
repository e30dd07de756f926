"""How rows travel to the ranks that hold their experts, and how the results come back.

All ranks share the experts. The ranks of a tensor group hold the same rows, so only cp and dp ranks exchange
anything here. What `combine` returns is still a share, which the tensor group's all-reduce completes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.parallel.collectives import Group

NO_EXPERT = -(2**30)  # outside every rank's stacks, from whichever expert they are counted


class RoutedRows(NamedTuple):
    hidden: Tensor
    operand: tuple[Tensor, Tensor | None] | None  # `hidden` in FP8 and its scales, if the norm made them
    experts: Tensor  # int32 [rows, choices], counted from this rank's first expert
    weights: Tensor  # float32 [rows, choices]


class Dispatcher:
    """For a layout without cp and dp, where nothing travels."""

    def dispatch(self, rows: RoutedRows, batch: Batch) -> RoutedRows:
        """The rows that this rank's experts compute."""
        return rows

    def combine(self, outputs: Tensor, batch: Batch) -> Tensor:
        """From the outputs for the dispatched rows, those for this rank's own rows."""
        return outputs


class ReplicatedDispatcher(Dispatcher):
    """For cp ranks that all hold the same rows."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def combine(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.group.sum(outputs)


class GatherDispatcher(Dispatcher):
    """For cp ranks that hold different rows. Every rank gets them all."""

    def __init__(self, group: Group, first_expert: int) -> None:
        self.group, self.first_expert = group, first_expert

    def dispatch(self, rows: RoutedRows, batch: Batch) -> RoutedRows:
        """The routes travel in one message with the rows. The operand stays: making it again is cheaper."""
        parts = rows.hidden, self._shifted(rows.experts, self.first_expert), rows.weights
        words = [part.view(torch.int32) for part in parts]
        gathered = self.group.gather(torch.cat(words, dim=1)).split([part.shape[1] for part in words], dim=1)
        hidden, experts, weights = (
            received.contiguous().view(part.dtype) for received, part in zip(gathered, parts, strict=True)
        )
        return RoutedRows(hidden, None, self._shifted(experts, -self.first_expert), weights)

    def combine(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.group.sum_scatter(outputs)

    @staticmethod
    def _shifted(experts: Tensor, offset: int) -> Tensor:
        return experts + offset if offset else experts


class DataParallelDispatcher(GatherDispatcher):
    """For data-parallel groups, whose rows belong to different requests.

    All pad theirs to the same number. Padding is routed to no expert, so none computes it.
    """

    def __init__(self, group: Group, first_expert: int, ordered_by: Backend | None) -> None:
        """With `ordered_by`, that backend sums the ranks' outputs in a fixed order."""
        super().__init__(group, first_expert)
        self.ordered_by = ordered_by

    def dispatch(self, rows: RoutedRows, batch: Batch) -> RoutedRows:
        is_padding = batch.prefix_lens[:, None] == 0
        return super().dispatch(rows._replace(experts=rows.experts.masked_fill(is_padding, NO_EXPERT)), batch)

    def combine(self, outputs: Tensor, batch: Batch) -> Tensor:
        if self.ordered_by is None:
            return self.group.sum_scatter(outputs)
        return self.group.ordered_sum_scatter(outputs, self.ordered_by)


class SkippedDispatcher(DataParallelDispatcher):
    """For a data-parallel rank that runs alone. Its rows stand in for each group's, but go to other experts for each.

    Otherwise it would read the weights of too few experts, and seem faster than a real rank.
    """

    def __init__(self, group: Group, experts: int) -> None:
        super().__init__(group, first_expert=0, ordered_by=None)
        self.experts = experts

    def dispatch(self, rows: RoutedRows, batch: Batch) -> RoutedRows:
        gathered = super().dispatch(rows, batch)
        chosen = gathered.experts.unflatten(0, (self.group.size, -1))
        groups = torch.arange(self.group.size, dtype=chosen.dtype, device=chosen.device)
        rotated = (chosen + groups[:, None, None] * (self.experts // self.group.size)) % self.experts
        is_routed = (chosen >= 0) & (chosen < self.experts)
        return gathered._replace(experts=torch.where(is_routed, rotated, chosen).flatten(0, 1))
