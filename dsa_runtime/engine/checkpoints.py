"""Recurrent state in the prefix cache: when it is saved, and where a request starts from."""

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import RecurrentState, Units
from dsa_runtime.cache.radix import Hit, RadixTree
from dsa_runtime.engine.request import Request
from dsa_runtime.kernels.transfer import Kind

Move = tuple[Kind, int, int]


class Checkpoints:
    """Moves run in the order in which they were made, so a checkpoint may be evicted once its load has been queued."""

    def __init__(self, count: int) -> None:
        self.component = RecurrentState(PageAllocator(count))

    def start(self, request: Request, hit: Hit) -> Move:
        if saved := hit.units[self.component]:
            return Kind.LOAD, saved[hit.length], request.entry
        return Kind.RESET, 0, request.entry

    def save(self, tree: RadixTree, request: Request, rows: int) -> list[Move]:
        """The request holds the checkpoint until `hand_over`. Without room there is none."""
        if (taken := tree.take(self.component, 1)) is None:
            return []
        request.checkpoints[rows] = taken[0]
        return [(Kind.STORE, request.entry, taken[0])]

    def held(self, request: Request, rows: int) -> Units:
        return {rows: request.checkpoints[rows]} if rows in request.checkpoints else {}

    def hand_over(self, request: Request, rows: int) -> None:
        """The tree has it by now, if it wanted it."""
        if rows in request.checkpoints:
            self.component.pool.release([request.checkpoints.pop(rows)])
