"""Moves tokens between slots, in all of the model's layers at once."""

import torch
from torch import Tensor

from dsa_runtime.cache.pools import Pools
from dsa_runtime.kernels.window import plane_directory
from dsa_runtime.memory.layout import index_parts
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.ops.window import move_rows


def planes(latent_caches: list[Tensor], index_caches: list[Tensor]) -> list[Tensor]:
    """Views [pages, 64, bytes] that together hold all that the caches keep of a token."""
    parts = [part for cache in index_caches for part in index_parts(cache) if part is not None]
    return [torch.atleast_3d(part).view(torch.uint8) for part in (*latent_caches, *parts)]


def locate(ledger: Ledger, views: list[Tensor]) -> Tensor:
    directory = ledger.empty("plane directory", (len(views), 3), torch.int64)
    return directory.copy_(torch.tensor(plane_directory(views)))


class Mover:
    """It leaves out the MTP layer, whose rows are written anew once the accepted tokens are known."""

    def __init__(self, ledger: Ledger, pools: Pools, layers: int, tuned: bool) -> None:
        self.planes = planes(*([pool[i] for i in pool if i < layers] for pool in (pools.latent, pools.index)))
        self.directory = locate(ledger, self.planes)
        self.move = move_rows.pick(tuned)

    def __call__(self, row_starts: Tensor, slots: Tensor, homes: Tensor) -> None:
        self.move(self.planes, self.directory, row_starts, slots, homes)
