"""The RoPE table. One serves every layer's attention and indexer: per layer, GLM-5.2's would take 19.5 GiB."""

import math

import torch
from torch import Tensor

from dsa_runtime.config.layers import Yarn
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.memory.ledger import Ledger


def frequencies(width: int, theta: float, yarn: Yarn | None) -> Tensor:
    """Radians per position for each pair. They stay float32, like the angles that the models were trained with."""
    pairs = torch.arange(width // 2, dtype=torch.float32)
    plain = 1 / theta ** (2 * pairs / width)
    if yarn is None:
        return plain

    def pair_that_turns(times: float) -> float:
        return width / 2 * math.log(yarn.original_positions / (2 * math.pi * times), theta)

    # Pairs that turn often within the original context keep their frequency, and slow ones are stretched.
    first = pair_that_turns(yarn.beta_fast)
    last = pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    stretch = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
    return plain * (1 - stretch) + plain / yarn.factor * stretch


def rope_table(ledger: Ledger, shapes: Shapes, positions: int) -> Tensor:
    """The table, float32 [positions, rope]: each pair's cosine, then each pair's sine."""
    mla = shapes.mla
    table = ledger.empty("rope table", (positions, mla.rope), torch.float32)
    if table.is_meta:  # only being sized, and arithmetic there would import torch's compiler
        return table
    per_position = frequencies(mla.rope, mla.rotary.theta, mla.rotary.yarn).to(ledger.device)
    angles = torch.arange(positions, device=ledger.device).float()[:, None] * per_position
    torch.cat([angles.cos(), angles.sin()], dim=1, out=table)
    return table.mul_(mla.rotary.amplitude)
