"""Who uses each page. It lives on the host."""

from collections.abc import Iterable


class PageAllocator:
    """A page is held by requests, or else cached by the prefix tree, or else free. Both kinds of use are counted."""

    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self.held = 0
        self._free = list(range(pages, 0, -1))  # page 0 is reserved
        self._holders = [0] * (1 + pages)  # for each page, the requests that hold it
        self._nodes = [0] * (1 + pages)  # and the tree's nodes that name it

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        """What eviction can free."""
        return self.capacity - self.free - self.held

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def take(self, count: int) -> list[int]:
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._holders[page]:
                self.held += 1
            self._holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in reversed(list(pages)):
            self._holders[page] -= 1
            if not self._holders[page]:
                self.held -= 1
                self._free_if_unused(page)

    def cache(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._nodes[page] += 1

    def uncache(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._nodes[page] -= 1
            self._free_if_unused(page)

    def _free_if_unused(self, page: int) -> None:
        if not self._holders[page] and not self._nodes[page]:
            self._free.append(page)
