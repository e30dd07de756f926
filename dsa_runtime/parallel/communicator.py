"""All that a model's layers exchange with other ranks.

A sublayer whose weights are split over a tensor group gives each rank a *share* of its output. The output is the sum
of the shares.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_runtime.kernels.backend import Backend
from dsa_runtime.ops.embed import EVERY_PART
from dsa_runtime.parallel.collectives import Group, Skipped
from dsa_runtime.parallel.dispatch import (
    DataParallelDispatcher,
    Dispatcher,
    GatherDispatcher,
    ReplicatedDispatcher,
    SkippedDispatcher,
)
from dsa_runtime.parallel.fused import FusedAllReduce


@dataclass(frozen=True)
class Communicator:
    """With its defaults it is that of a model on one rank, and launches nothing."""

    tensor: Group | None = None
    cp: Group | None = None
    dp: Group | None = None
    fused: FusedAllReduce | None = None  # over the tensor group
    vocab: int = 0  # of the whole model
    backend: Backend = Backend.REFERENCE
    invariant: bool = False  # a row's sum has the same bits in any batch
    interleaved: bool = True  # the cp ranks hold different rows

    def for_drafter(self) -> "Communicator":
        """A drafter runs few rows, so every cp rank runs them all."""
        return replace(self, invariant=False, interleaved=False)

    def fused_for(self, share: Tensor) -> FusedAllReduce | None:
        """The fused all-reduce, if it is the one for a message of this size."""
        return self.fused if self.fused is not None and len(share) <= self.fused.max_rows else None

    def all_reduce(self, share: Tensor) -> Tensor:
        """The sum of the tensor group's shares, with the same bits on every rank. It may overwrite `share`."""
        if self.tensor is None:
            return share
        if (fused := self.fused_for(share)) is not None:
            return fused.sum(share)
        if self.invariant:
            return self.tensor.ordered_sum(share, self.backend)
        return self.tensor.sum(share)

    @property
    def vocabulary_part(self) -> int:
        """The part of the embedding that this rank holds. One that runs alone lets it stand for the others too."""
        if self.tensor is None:
            return 0
        return EVERY_PART if isinstance(self.tensor, Skipped) else self.tensor.rank

    def gather_logits(self, logits: Tensor) -> Tensor:
        """The logits of the whole vocabulary, from those of this rank's part."""
        if self.tensor is None:
            return logits
        by_rank = self.tensor.gather(logits).tensor_split(self.tensor.size)
        return torch.cat(by_rank, dim=1)[:, : self.vocab].contiguous()

    def dispatcher(self, first_expert: int, experts: int) -> Dispatcher:
        """For a layer of so many routed experts, of which this rank holds those from `first_expert` on."""
        if isinstance(self.dp, Skipped):
            return SkippedDispatcher(self.dp, experts)
        if self.dp is not None:
            return DataParallelDispatcher(self.dp, first_expert, self.backend if self.invariant else None)
        if self.cp is None:
            return Dispatcher()
        if self.interleaved:
            return GatherDispatcher(self.cp, first_expert)
        return ReplicatedDispatcher(self.cp)
