"""The pages of a cache with a sliding window: a request holds only its latest, and the prefix tree may keep more."""

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import SlidingWindow
from dsa_runtime.cache.radix import Hit, RadixTree
from dsa_runtime.config.caches import DraftCacheSpec
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.memory.paging import PAGE, MoveKind, cdiv
from dsa_runtime.scheduler.output import Move, PageMapping
from dsa_runtime.scheduler.request import Holdings

WINDOWS_IN_TRANSIT = 4


def sliding_window_tokens(shapes: Shapes) -> int:
    """The longest sliding window of any of a model's caches, or 0 if all keep every token."""
    windows = (spec.sliding_window or 0 for _, spec in shapes.cache_specs if isinstance(spec, DraftCacheSpec))
    return max(windows, default=0)


def stored_window_pages(sliding_tokens: int) -> int:
    """The most pages that the host tier keeps of one sliding window. It keeps a page more than the next token needs."""
    return cdiv(sliding_tokens, PAGE) + 2


def pages_in_transit(sliding_tokens: int) -> int:
    """The pages that a device with a host tier has on top, for those that are held while they are stored."""
    return WINDOWS_IN_TRANSIT * stored_window_pages(sliding_tokens)


class SlidingWindowPages:
    """Keeps track of those pages. There are enough for all requests at once, so none ever waits for one."""

    def __init__(self, pages: int, sliding_tokens: int, first_row: int) -> None:
        """Their page table lies below that of the other pages, from `first_row` on."""
        self.allocator = PageAllocator(pages)
        self.component = SlidingWindow(self.allocator, sliding_tokens)
        self.first_row = first_row

    def hold(self, held: Holdings, hit: Hit) -> None:
        """Give a request the whole pages of its hit."""
        pages = hit.units[self.component]
        held.sliding_pages = {number: page for number, page in pages.items() if number < hit.length // PAGE}
        self.allocator.hold(held.sliding_pages.values())

    def start(self, tree: RadixTree, held: Holdings, hit: Hit) -> list[Move]:
        """Give a request its own copy of the page that it will add to, if its hit ends inside one."""
        number = hit.length // PAGE
        partial_page = hit.units[self.component].get(number)
        if partial_page is None:
            return []
        held.sliding_pages[number] = self._take_page(tree)
        return [Move(MoveKind.COPY_SLIDING, partial_page, held.sliding_pages[number])]

    def cover(self, tree: RadixTree, held: Holdings, tokens: int) -> list[PageMapping]:
        """The mappings that a request still lacks to hold these tokens."""
        pages = held.sliding_pages
        numbers = range(held.sliding_pages_end or min(pages, default=0), cdiv(tokens, PAGE))
        for number in numbers:
            if number not in pages:
                pages[number] = self._take_page(tree)
        held.sliding_pages_end = max(held.sliding_pages_end, numbers.stop)
        return [(self.first_row + held.entry, number, pages[number]) for number in numbers]

    def slide(self, held: Holdings, tokens: int) -> None:
        """Let go of the pages that a request no longer needs, since steps that have ended gave it these tokens."""
        first_needed = self.component.needs(tokens).start
        passed = [number for number in held.sliding_pages if number < first_needed]
        self.allocator.release([held.sliding_pages.pop(number) for number in passed])

    def release(self, held: Holdings) -> None:
        self.allocator.release(held.sliding_pages.values())
        held.sliding_pages = {}

    def _take_page(self, tree: RadixTree) -> int:
        taken = tree.take(self.component, 1)
        assert taken is not None
        return taken[0]
