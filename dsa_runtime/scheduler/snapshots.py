"""Recurrent state in the prefix cache: when it is saved, and where a request starts from."""

from collections.abc import Iterable

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import RecurrentState, Units
from dsa_runtime.cache.radix import Hit, RadixTree
from dsa_runtime.memory.paging import PAGE, MoveKind
from dsa_runtime.scheduler.request import Request

Move = tuple[MoveKind, int, int]


def _cut_near(request: Request, rows: int) -> None:
    """Each cut costs a step, so one that is less than a page earlier will do."""
    if not any(rows - PAGE < cut <= rows for cut in request.cuts):
        request.cuts.add(rows)


class Checkpoints:
    """Moves run in the order in which they were made, so a checkpoint may be evicted once its load has been queued."""

    def __init__(self, count: int) -> None:
        self.component = RecurrentState(PageAllocator(count))

    def start(self, request: Request, hit: Hit) -> Move:
        if saved := hit.units[self.component]:
            return MoveKind.LOAD, saved[hit.length], request.entry
        return MoveKind.RESET, 0, request.entry

    def plan_cuts(self, request: Request, hit: Hit, shared: Iterable[int]) -> None:
        """`shared` are the lengths that it has in common with requests that are still to come.

        One cut lies before the prompt's last token, which a repeat must run again, and one where it leaves the tree.
        """
        request.cuts = {len(request.tokens) - 1}
        for rows in sorted({hit.reach, *shared}):
            if rows >= hit.length + PAGE:
                _cut_near(request, rows)

    def awaits(self, other: Request, least: int, most: int) -> bool:
        """Whether a prefilling request will leave a checkpoint in this range. If it still can, it is told to."""
        if most > other.prefilled:
            _cut_near(other, most)
        return any(least <= rows <= most for rows in (*other.checkpoints, *other.cuts) if rows > other.published)

    def save(self, tree: RadixTree, request: Request, rows: int) -> list[Move]:
        """The request holds the checkpoint until `hand_over`. Without room there is none."""
        if (taken := tree.take(self.component, 1)) is None:
            return []
        request.checkpoints[rows] = taken[0]
        return [(MoveKind.STORE, request.entry, taken[0])]

    def held(self, request: Request, rows: int) -> Units:
        return {rows: request.checkpoints[rows]} if rows in request.checkpoints else {}

    def hand_over(self, request: Request, rows: int) -> None:
        """The tree has it by now, if it wanted it."""
        if rows in request.checkpoints:
            self.component.pool.release([request.checkpoints.pop(rows)])
