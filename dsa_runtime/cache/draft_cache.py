"""The DSpark drafter's keys and values. Layers that see all tokens use the model's pages, and the others their own."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.shapes import DrafterShapes
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.memory.sizing import DRAFTER_CACHE


class DraftCache(NamedTuple):
    """One layer's."""

    pool: Tensor  # [pages, 64, the heads' keys and then their values]
    page_table: Tensor


def allocate_pools(
    ledger: Ledger, own: DrafterShapes | None, dtype: torch.dtype, pages: int, sliding: bool
) -> dict[int, Tensor]:
    """By layer, for those that slide or for those that do not."""
    if own is None:
        return {}
    owner, shape = "drafter window" if sliding else DRAFTER_CACHE, (1 + pages, PAGE, own.token_values)
    return {layer: ledger.empty(owner, shape, dtype) for layer, slides in enumerate(own.slides) if slides == sliding}
