"""Recurrent state on the device: one for each running request, and the snapshots that the prefix tree keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_runtime.memory.ledger import Ledger

SNAPSHOTS_OWNER = "state checkpoints"  # in the ledger


@dataclass(frozen=True)
class State:
    """One layer's state. Int8 snapshots have a scale for each channel, which is a run along the last dimension."""

    live: Tensor  # by entry of the request table
    snapshots: Tensor
    scales: Tensor | None


@dataclass(frozen=True)
class Recurrence:
    """All that a KDA layer keeps."""

    state: State
    history: State  # the convolution's last inputs
    records: Tensor  # the inputs of a round's rows, until it is known which were accepted


def allocate_state(
    ledger: Ledger, shape: Sequence[int], dtype: torch.dtype, requests: int, snapshots: int, int8: bool = False
) -> State:
    """Entry 0 and snapshot 0 are reserved, like page 0. `int8` is lossy, and only for float32."""
    assert not int8 or dtype == torch.float32
    return State(
        live=ledger.empty("recurrent state", (1 + requests, *shape), dtype),
        snapshots=ledger.empty(SNAPSHOTS_OWNER, (1 + snapshots, *shape), torch.int8 if int8 else dtype),
        scales=ledger.empty(SNAPSHOTS_OWNER, (1 + snapshots, *shape[:-1], 1), torch.float32) if int8 else None,
    )
