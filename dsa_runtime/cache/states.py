"""Recurrent state on the device: one for each running request, and the checkpoints that the prefix tree keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_runtime.config.shapes import Shapes
from dsa_runtime.memory.ledger import Ledger


@dataclass(frozen=True)
class State:
    """One layer's state. Int8 checkpoints have a scale for each channel, which is a run along the last dimension."""

    live: Tensor  # by entry of the request table
    checkpoints: Tensor
    scales: Tensor | None


@dataclass(frozen=True)
class Recurrence:
    """A KDA layer's."""

    state: State
    history: State  # the convolution's last inputs
    records: Tensor  # the inputs of a round's rows, until it is known which were accepted


def allocate_state(
    ledger: Ledger, shape: Sequence[int], dtype: torch.dtype, requests: int, checkpoints: int, int8: bool = False
) -> State:
    """Entry 0 and checkpoint 0 are reserved, like page 0. `int8` is lossy, and only for float32."""
    assert not int8 or dtype == torch.float32
    return State(
        live=ledger.empty("recurrent state", (1 + requests, *shape), dtype),
        checkpoints=ledger.empty("state checkpoints", (1 + checkpoints, *shape), torch.int8 if int8 else dtype),
        scales=ledger.empty("state checkpoints", (1 + checkpoints, *shape[:-1], 1), torch.float32) if int8 else None,
    )


@dataclass(frozen=True)
class StateFormat:
    shapes: Shapes  # a rank's share
    dtype: torch.dtype
    requests: int
    window: int  # a request's rows in a round
    checkpoints: int
    int8: bool

    def allocate(self, ledger: Ledger) -> tuple[dict[int, Recurrence], dict[int, State]]:
        """By layer: the recurrences, and the rings of the open pools."""
        s, counts = self.shapes, (self.requests, self.checkpoints)
        if (kda := s.kda) is None:
            return {}, {}
        recorded = self.requests * self.window if self.window > 1 else 0
        recurrent = {
            layer: Recurrence(
                allocate_state(ledger, (kda.heads, kda.dim, kda.dim), torch.float32, *counts, self.int8),
                allocate_state(ledger, (kda.taps - 1, 3 * kda.heads * kda.dim), self.dtype, *counts),
                ledger.empty("speculative records", (recorded, kda.inputs), self.dtype),
            )
            for layer in s.recurrent_layers
        }
        ring = s.index_pool + self.window, 2 * s.index_dim
        indexers = (layer for layer, owns in s.cached_layers.items() if owns)
        return recurrent, {layer: allocate_state(ledger, ring, torch.float32, *counts) for layer in indexers}
