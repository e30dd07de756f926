"""The transfer region: all that the prefix cache does on the device, as commands in one static buffer."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from dsa_runtime.cache.states import State
from dsa_runtime.graphs.region import Region
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.transfer import directory_rows
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import MoveKind
from dsa_runtime.ops.transfer import transfer

COMMAND_WORDS = 3
BUCKETS = (16, 1024)  # of commands; the larger maps a hit of 64K tokens


class Transfer:
    """Copies pages, saves and loads states, and writes page tables, for all layers in one launch."""

    def __init__(
        self,
        ledger: Ledger,
        page_table: Tensor,
        backend: Backend,
        full_planes: Sequence[Tensor],
        sliding_planes: Sequence[Tensor] = (),
        states: Sequence[State] = (),
    ) -> None:
        states = sorted(states, key=lambda state: state.scales is None)  # those with scales come first
        tensors = (
            list(full_planes),
            list(sliding_planes),
            [state.live for state in states],
            [state.snapshots for state in states],
            [state.scales for state in states if state.scales is not None],
        )
        rows = torch.tensor(directory_rows(*tensors))
        directory = ledger.empty("plane directory", rows.shape, rows.dtype).copy_(rows)
        execute = transfer.pick(backend)

        def run(words: Tensor, max_seq_len: int) -> Tensor:
            execute(words.view(-1, COMMAND_WORDS), page_table, *tensors, directory)
            return words

        buffer = ledger.zeros("region buffers", (COMMAND_WORDS * BUCKETS[-1],), torch.int32)
        self.region = Region("transfer", run, buffer, buffer, [COMMAND_WORDS * size for size in BUCKETS], [0])

    def __call__(
        self, moves: Sequence[tuple[MoveKind, int, int]], mappings: Sequence[tuple[int, int, int]] = ()
    ) -> None:
        """Moves are (kind, source, target), and mappings (table row, the page's number within the request, page)."""
        words = [int(word) for move in moves for word in move]
        words += chain.from_iterable(mappings)
        most = len(self.region.inputs)
        for start in range(0, len(words), most):
            self.region(words[start : start + most], 0)
