"""Which pages are free. It lives on the host."""


class PageAllocator:
    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self._free = list(range(pages, 0, -1))  # page 0 is reserved

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def release(self, pages: list[int]) -> None:
        self._free.extend(reversed(pages))
