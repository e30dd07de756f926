"""The pages of the drafter's sliding window: a request holds only its latest, and the prefix tree may keep the rest."""

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import SlidingWindow
from dsa_runtime.cache.radix import Hit, RadixTree
from dsa_runtime.memory.paging import PAGE, MoveKind, cdiv
from dsa_runtime.scheduler.request import Request
from dsa_runtime.scheduler.snapshots import Move


class WindowPages:
    """The pool is sized for all requests at once, so none ever waits for it."""

    def __init__(self, count: int, size: int, first_row: int) -> None:
        """Its page table lies below the full pages', from `first_row` on."""
        self.component, self.first_row = SlidingWindow(PageAllocator(count), size), first_row

    def hold(self, request: Request, hit: Hit) -> None:
        request.window_pages = {n: page for n, page in hit.units[self.component].items() if n < hit.length // PAGE}
        request.window_end = 0
        self.component.pool.hold(request.window_pages.values())

    def start(self, tree: RadixTree, request: Request, hit: Hit) -> list[Move]:
        """It gets its own copy of a page that it will add to."""
        if (partial := hit.units[self.component].get(hit.length // PAGE)) is None:
            return []
        request.window_pages[hit.length // PAGE] = page = self._take(tree)
        return [(MoveKind.COPY_SLIDING, partial, page)]

    def cover(self, tree: RadixTree, request: Request, rows: int) -> list[tuple[int, int, int]]:
        """The mappings that it still lacks to hold `rows` tokens."""
        own = request.window_pages
        numbers = range(request.window_end or min(own, default=0), cdiv(rows, PAGE))
        own |= {number: self._take(tree) for number in numbers if number not in own}
        request.window_end = max(request.window_end, numbers.stop)
        return [(self.first_row + request.entry, number, own[number]) for number in numbers]

    def slide(self, request: Request, rows: int) -> None:
        """It has at least `rows` tokens, in steps that have landed."""
        first = self.component.needs(rows).start
        self.component.pool.release([request.window_pages.pop(n) for n in list(request.window_pages) if n < first])

    def release(self, request: Request) -> None:
        self.component.pool.release(request.window_pages.values())
        request.window_pages = {}

    def _take(self, tree: RadixTree) -> int:
        taken = tree.take(self.component, 1)
        assert taken is not None
        return taken[0]
