"""Shares a round's rows out among the requests."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import allot as kernels
from dsa_runtime.kernels.arguments import RowFields
from dsa_runtime.ops.registry import op


def _fake_allot(survival: Tensor, rows: int, reserved: int, fields: RowFields) -> tuple[Tensor, Tensor]:
    return fields.tokens.new_empty(survival.shape[0] + 1), _packed_like(fields, rows)


def _packed_like(fields: RowFields, rows: int) -> Tensor:
    return fields.tokens.new_empty(len(fields), kernels.aligned(rows))[:, :rows]


@op("allot", tuned=kernels.allot, fake=_fake_allot)
def allot(survival: Tensor, rows: int, reserved: int, fields: RowFields) -> tuple[Tensor, Tensor]:
    """Keep `rows` rows of full windows: each request's first, and the drafts that are likeliest to be accepted.

    `survival` is float32 [requests, drafts], each draft's chance that it and all before it are accepted; NaN counts as
    0. Ties go to the earlier position, and then to the earlier request. A request that is padding keeps `reserved`
    drafts from the others. `fields` has a chain of 1 + drafts rows for each request.

    Returns `row_starts`, and the five fields of the rows that are kept, as [5, rows].
    """
    count, drafts = survival.shape
    position = torch.arange(drafts, device=survival.device)[:, None]
    is_padding = fields.slots[:: drafts + 1] < 0
    chances = torch.where(is_padding & (position < reserved), 2, survival.T.nan_to_num(0).clamp(0, 1))
    best = chances.flatten().argsort(descending=True, stable=True)[: rows - count]
    windows = 1 + (best % count).bincount(minlength=count)
    kept = torch.arange(drafts + 1, device=survival.device) < windows[:, None]
    packed = _packed_like(fields, rows).copy_(torch.stack(fields)[:, kept.flatten()])
    return F.pad(windows.cumsum(0), (1, 0)).int(), packed
