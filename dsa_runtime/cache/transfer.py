"""The transfer region: all that the prefix cache does on the device, as commands in one static buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.cache.states import State
from dsa_runtime.graphs.region import Region
from dsa_runtime.kernels.transfer import directory_rows
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import MoveKind
from dsa_runtime.ops.transfer import transfer

BUCKETS = (16, 1024)  # of commands; the larger maps a hit of 64K tokens


class Transfer:
    def __init__(
        self, ledger: Ledger, page_table: Tensor, tuned: bool, full: Sequence[Tensor], window: Sequence[Tensor] = (),
        states: Sequence[State] = (),
    ) -> None:  # fmt: skip
        """`full` and `window` are the planes of those components' pools."""
        states = sorted(states, key=lambda state: state.scales is None)
        scales = [state.scales for state in states if state.scales is not None]
        tensors = list(full), list(window), [s.live for s in states], [s.checkpoints for s in states], scales
        rows, execute = torch.tensor(directory_rows(*tensors)), transfer.pick(tuned)
        directory = ledger.empty("plane directory", rows.shape, rows.dtype).copy_(rows)

        def run(words: Tensor, context: int) -> Tensor:
            execute(words.view(-1, 3), page_table, *tensors, directory)
            return words

        buffer = ledger.zeros("region buffers", (3 * BUCKETS[-1],), torch.int32)
        self.region = Region("transfer", run, buffer, buffer, [3 * size for size in BUCKETS], [0])

    def __call__(
        self, moves: Sequence[tuple[MoveKind, int, int]], mappings: Sequence[tuple[int, int, int]] = ()
    ) -> None:
        """Moves are (kind, source, target) and mappings (entry, the page's number within the request, page)."""
        words = [int(word) for command in (*moves, *mappings) for word in command]
        for start in range(0, len(words), len(self.region.inputs)):
            self.region(words[start : start + len(self.region.inputs)], 0)
