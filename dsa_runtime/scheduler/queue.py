"""The line of requests that wait to be admitted."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

from dsa_runtime.scheduler.request import Request


class RequestQueue:
    """Requests in their order of arrival. Unlike a deque, it lets any of them leave in constant time."""

    def __init__(self) -> None:
        self.pages = 0  # that all of them will take, as estimated when each joined
        self._requests: OrderedDict[Request, int] = OrderedDict()  # each with its pages

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def first(self, count: int) -> list[Request]:
        return list(islice(self._requests, count))

    def append(self, request: Request, pages: int) -> None:
        self._requests[request] = pages
        self.pages += pages

    def prepend(self, request: Request, pages: int) -> None:
        self.append(request, pages)
        self._requests.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        self.pages -= self._requests.pop(request)
