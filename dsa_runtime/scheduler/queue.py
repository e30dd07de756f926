"""The line of requests that wait to be admitted."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

from dsa_runtime.scheduler.request import Request


class RequestQueue:
    """Requests in their order of arrival. Unlike a deque, it lets any of them leave in constant time."""

    def __init__(self) -> None:
        self._requests: OrderedDict[Request, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def first(self, count: int) -> list[Request]:
        return list(islice(self._requests, count))

    def append(self, request: Request) -> None:
        self._requests[request] = None

    def prepend(self, request: Request) -> None:
        self._requests[request] = None
        self._requests.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        del self._requests[request]
