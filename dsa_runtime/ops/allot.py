"""Shares a round's rows out among the requests."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import allot as kernels
from dsa_runtime.ops.registry import op


def _packed_like(survival: Tensor, rows: int, reserved: int, tokens: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return tokens.new_empty(survival.shape[0] + 1), tokens.new_empty(5, kernels.aligned(rows))[:, :rows]


@op("allot", tuned=kernels.allot, fake=_packed_like)
def allot(
    survival: Tensor, rows: int, reserved: int, tokens: Tensor, positions: Tensor, requests: Tensor, slots: Tensor,
    prefix: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Keep `rows` rows of full windows: each request's first, and the drafts that are likeliest to be accepted.

    `survival` is float32 [requests, drafts], each draft's chance that it and all before it are accepted; NaN counts as
    0. Ties go to the earlier position, and then to the earlier request. A request that is padding keeps `reserved`
    drafts from the others. The last five are a `Batch`'s, with a chain of 1 + drafts rows for each request.

    Returns `row_starts`, and those five for the rows that are kept, as [5, rows].
    """
    count, drafts = survival.shape
    position, idle = torch.arange(drafts, device=slots.device)[:, None], slots[:: drafts + 1] < 0
    chances = torch.where(idle & (position < reserved), 2, survival.T.nan_to_num(0).clamp(0, 1))
    best = chances.flatten().argsort(descending=True, stable=True)[: rows - count]
    windows = 1 + (best % count).bincount(minlength=count)
    kept = torch.arange(drafts + 1, device=slots.device) < windows[:, None]
    packed = _packed_like(survival, rows, reserved, tokens)[1]
    packed.copy_(torch.stack([tokens, positions, requests, slots, prefix])[:, kept.flatten()])
    return F.pad(windows.cumsum(0), (1, 0)).int(), packed
