"""Recurrent state on the device: one for each running request, and the checkpoints that the prefix tree keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_runtime.memory.ledger import Ledger


@dataclass(frozen=True)
class State:
    """One layer's state. Int8 checkpoints have a scale for each channel, which is a run along the last dimension."""

    live: Tensor  # by entry of the request table
    checkpoints: Tensor
    scales: Tensor | None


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
