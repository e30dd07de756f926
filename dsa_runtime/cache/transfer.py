"""The transfer region: all that the prefix cache does on the device, as commands in one static buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.cache.mover import locate, planes
from dsa_runtime.cache.pools import Pools
from dsa_runtime.graphs.region import Region
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.ops.transfer import COPY, transfer

BUCKETS = (16, 1024)  # of commands; the larger maps a hit of 64K tokens


class Transfer:
    def __init__(self, ledger: Ledger, pools: Pools, page_table: Tensor, tuned: bool) -> None:
        views = planes(list(pools.latent.values()), list(pools.index.values()))
        directory, execute = locate(ledger, views), transfer.pick(tuned)

        def run(words: Tensor, context: int) -> Tensor:
            execute(words.view(-1, 3), views, directory, page_table)
            return words

        buffer = ledger.zeros("region buffers", (3 * BUCKETS[-1],), torch.int32)
        self.region = Region("transfer", run, buffer, buffer, [3 * size for size in BUCKETS], [0])

    def __call__(self, copies: Sequence[tuple[int, int]], mappings: Sequence[tuple[int, int, int]]) -> None:
        """Copies are (source, target) and mappings (entry, the page's number within the request, page)."""
        words = [word for command in (*((COPY, *copy) for copy in copies), *mappings) for word in command]
        for start in range(0, len(words), len(self.region.inputs)):
            self.region(words[start : start + len(self.region.inputs)], 0)
