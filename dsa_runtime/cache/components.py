"""The kinds of data that the prefix tree keeps, each with an allocator of its own.

A component's data comes in numbered units. Page i holds a text's rows from 64 i on, all of them up to where its node
ends, also if that node begins later. Snapshot i is the recurrent state after i tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.memory.paging import PAGE, cdiv

Units = dict[int, int]  # from a unit's number within a text to its place in the cache


class Component(Protocol):
    @property
    def allocator(self) -> PageAllocator: ...

    def span(self, start: int, end: int) -> range:
        """The units that belong to a node with these positions."""

    def needs(self, point: int) -> range:
        """The units that a request needs to go on after `point` tokens."""

    def deepest(self, path: Sequence[tuple[int, Units]], limit: int) -> int:
        """The last point, up to `limit`, that a path can serve. Each of its nodes is given as its end and its units."""


@dataclass(frozen=True, eq=False)
class Full:
    """Rows for every token: latent, index and the drafter's, which share slots."""

    allocator: PageAllocator

    def span(self, start: int, end: int) -> range:
        return range(start // PAGE, cdiv(end, PAGE))

    def needs(self, point: int) -> range:
        return self.span(0, point)

    def deepest(self, path: Sequence[tuple[int, Units]], limit: int) -> int:
        covered = 0
        for end, units in path:
            pages_end = (covered // PAGE + len(units)) * PAGE
            if pages_end < end:  # the rest of the path is in another tier
                return min(max(covered, pages_end), limit)
            covered = end
        return limit


@dataclass(frozen=True, eq=False)
class SlidingWindow:
    """Rows of which the next token needs only the last `size`."""

    allocator: PageAllocator
    size: int

    def span(self, start: int, end: int) -> range:
        return range(start // PAGE, cdiv(end, PAGE))

    def needs(self, point: int) -> range:
        return self.span(max(point - self.size, 0), point)

    def deepest(self, path: Sequence[tuple[int, Units]], limit: int) -> int:
        filled = {number: min(end, (number + 1) * PAGE) for end, units in path for number in units}
        for point in sorted({min(end, limit) for number, end in filled.items() if number * PAGE < limit}, reverse=True):
            if all(filled.get(number) == (number + 1) * PAGE for number in self.needs(point)[:-1]):
                return point
        return 0


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """Snapshots, from which a request can go on only exactly where they were taken."""

    allocator: PageAllocator

    def span(self, start: int, end: int) -> range:
        return range(start + 1, end + 1)

    def needs(self, point: int) -> range:
        return range(max(point, 1), point + 1)

    def deepest(self, path: Sequence[tuple[int, Units]], limit: int) -> int:
        return max((point for _, units in path for point in units if point <= limit), default=0)
