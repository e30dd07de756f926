"""Moves tokens between slots, in all of the model's layers at once."""

import torch
from torch import Tensor

from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.verify import plane_directory
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.ops.verify import move_rows


class Mover:
    """Puts a tree's accepted rows in order.

    It leaves out the MTP layer, whose rows are written anew once the accepted tokens are known.
    """

    def __init__(self, ledger: Ledger, kv_cache: KvCache, layers: int, backend: Backend) -> None:
        self.planes = kv_cache.planes(range(layers))
        directory = torch.tensor(plane_directory(self.planes))
        self.directory = ledger.empty("plane directory", directory.shape, directory.dtype).copy_(directory)
        self.move = move_rows.pick(backend)

    def __call__(self, row_starts: Tensor, slots: Tensor, final_slots: Tensor) -> None:
        self.move(self.planes, self.directory, row_starts, slots, final_slots)
