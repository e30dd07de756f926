"""Recurrent state in the prefix cache: when a snapshot of it is taken, and which one a request starts from."""

from collections.abc import Iterable

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import RecurrentState, Units
from dsa_runtime.cache.radix import Hit, RadixTree
from dsa_runtime.memory.paging import PAGE, MoveKind
from dsa_runtime.scheduler.output import Move
from dsa_runtime.scheduler.request import Holdings


class Snapshots:
    """Keeps track of the saved recurrent states.

    Moves run in the order in which they were made, so a snapshot may be evicted once its load has been queued.
    """

    def __init__(self, count: int) -> None:
        self.component = RecurrentState(PageAllocator(count))

    def start(self, held: Holdings, hit: Hit) -> Move:
        """The move that gives a newly admitted request its state."""
        if snapshots := hit.units[self.component]:
            return Move(MoveKind.LOAD, snapshots[hit.length], held.entry)
        return Move(MoveKind.RESET, 0, held.entry)

    def plan_cuts(self, held: Holdings, hit: Hit, shared_lengths: Iterable[int]) -> None:
        """Cut a prompt before its last token, which a repeat must run again, and where it parts from other texts.

        Those are the texts in the tree, and those of waiting requests, with which it has `shared_lengths` in common.
        """
        held.cuts = {held.prefill_end - 1}
        for length in sorted({hit.reach, *shared_lengths}):
            if length >= hit.length + PAGE:
                _cut_near(held, length)

    def promise(self, held: Holdings, least: int, most: int) -> bool:
        """Whether a prefilling request will leave a snapshot in this range. If it still can, it is told to."""
        if most > held.prefilled:
            _cut_near(held, most)
        positions = (*held.snapshots, *held.cuts)
        return any(least <= position <= most for position in positions if position > held.published)

    def take(self, tree: RadixTree, held: Holdings, tokens: int) -> list[Move]:
        """The move that saves a request's state, which it holds until `release`. Without room there is none."""
        taken = tree.take(self.component, 1)
        if taken is None:
            return []
        held.snapshots[tokens] = taken[0]
        return [Move(MoveKind.STORE, held.entry, taken[0])]

    def units_at(self, held: Holdings, tokens: int) -> Units:
        return {tokens: held.snapshots[tokens]} if tokens in held.snapshots else {}

    def release(self, held: Holdings, tokens: int) -> None:
        """Let go of a request's snapshot. The tree has it by now, if it wanted it."""
        if tokens in held.snapshots:
            self.component.allocator.release([held.snapshots.pop(tokens)])


def _cut_near(held: Holdings, position: int) -> None:
    """Each cut costs a step, so one that is less than a page earlier will do."""
    if not any(position - PAGE < cut <= position for cut in held.cuts):
        held.cuts.add(position)
