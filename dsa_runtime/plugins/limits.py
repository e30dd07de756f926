"""Where our kernels are at least as fast as the engines'. The figures are in profiles/kernels.md."""

import torch

from dsa_runtime.kernels.backend import is_hopper

# Past the largest cell with a clear lead, the two prologues are level.
PROLOGUE_ROWS = 96
# FlashMLA pads any heads to 64. We are over twice as fast with 8, and 16 cost us at most twice as much.
FEW_HEADS = 16
# profiles/attention.md shows a lead with more rows too, but only for full selections and outside the engines.
MANY_HEADS = 64
ROWS_WITH_MANY_HEADS = 6
# The fewest rows of prefill that go to a public op. A shorter chunk is bound by host time, which its checks add to.
PREFILL_ROWS = 512
INDEX_HEADS = (32, 64)  # those for which the scoring kernel in CUDA exists


def attend_is_faster(rows: int, heads: int) -> bool:
    return heads <= FEW_HEADS or (heads <= MANY_HEADS and rows <= ROWS_WITH_MANY_HEADS)


def attend_scope(heads: int) -> str:
    """The calls for which `attend_is_faster`, in words."""
    return "any number of rows" if heads <= FEW_HEADS else f"up to {ROWS_WITH_MANY_HEADS} rows"


def device_obstacle(device: torch.device) -> str | None:
    return None if is_hopper(device) else f"it needs a Hopper GPU, such as an H100 or H200, which {device} is not"


def heads_obstacle(heads: int) -> str | None:
    return None if heads <= MANY_HEADS else f"a rank has {heads} heads, and our kernel is not faster above {MANY_HEADS}"
