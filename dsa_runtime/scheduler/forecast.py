"""What the waiting requests will cost: the tokens that each must compute, and the pages that it must take.

These are estimates. Matching a long prompt is too slow to repeat for every waiting request in every step.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dsa_runtime.memory.paging import PAGE
from dsa_runtime.scheduler.cache_manager import KvCacheManager
from dsa_runtime.scheduler.request import Request

COMPARED_NEIGHBOURS = 16  # the waiting requests with which a later one is compared, to find a shared prefix


@dataclass(frozen=True)
class Forecast:
    """One waiting request's prospects, as they were when it was looked up."""

    tokens_to_compute: int  # those that neither tier has
    hit_pages: list[int]  # the whole pages of its hit on the device
    source: Request | None  # an earlier request, which will compute or load more of its prefix
    source_tokens: int  # the length of that prefix

    @property
    def awaits_a_prefill(self) -> bool:
        return self.source is not None and not self.source.is_in_queue


class Forecaster:
    """Keeps a forecast for each waiting request that it has seen, until it is told to `forget` that."""

    def __init__(self, cache: KvCacheManager, pages_to_admit: Callable[[Request], int]) -> None:
        self._cache = cache
        self._pages_to_admit = pages_to_admit
        self._forecasts: dict[Request, Forecast] = {}

    def ready_requests(self, waiting: Iterable[Request], running: Iterable[Request]) -> dict[Request, int]:
        """The waiting requests that could start now, in their order, each with the tokens that it must compute.

        They end where the pages do, since no one may take the pages that an earlier request needs.
        """
        prefilling = list(filter(self._cache.will_publish, running))
        neighbours: deque[Request] = deque(maxlen=COMPARED_NEIGHBOURS)
        claimed_pages: set[int] = set()
        pages_left = self._cache.available_pages
        ready = {}
        for request in waiting:
            forecast = self._forecasts.get(request)
            if forecast is None or self._has_lost_its_source(forecast):
                forecast = self._forecasts[request] = self._look_up(request, [*prefilling, *neighbours])

            shared_pages = self._claim(forecast.hit_pages, claimed_pages)
            if forecast.source is not None:
                shared_pages = forecast.source_tokens // PAGE
            pages_left -= self._pages_to_admit(request) - shared_pages
            if pages_left < 0:
                break

            if not forecast.awaits_a_prefill:
                ready[request] = forecast.tokens_to_compute
            shared_tokens = max(len(forecast.hit_pages) * PAGE, forecast.source_tokens)
            if len(request.tokens) > shared_tokens + PAGE:  # it adds a page that a later one might share
                neighbours.append(request)
        return ready

    def forget(self, request: Request) -> None:
        self._forecasts.pop(request, None)

    def _look_up(self, request: Request, earlier: Iterable[Request]) -> Forecast:
        lookup = self._cache.lookup
        hit = lookup.device_hit(request)
        cached_tokens = max(hit.length, lookup.tokens_on_host(request))
        hit_pages = self._cache.whole_pages(hit)
        source, source_tokens = lookup.best_source(request, hit, earlier)
        return Forecast(len(request.tokens) - cached_tokens, hit_pages, source, source_tokens)

    def _has_lost_its_source(self, forecast: Forecast) -> bool:
        """Whether the prefix that it expected from another request has arrived, or never will."""
        source = forecast.source
        if source is None or source.is_in_queue:
            return False
        return not self._cache.will_publish(source) or source.held.published >= forecast.source_tokens

    def _claim(self, hit_pages: list[int], claimed_pages: set[int]) -> int:
        """Claim a hit's pages. Returns how many cost nothing, since they were held or claimed already."""

        def is_available(page: int) -> bool:
            return page not in claimed_pages and not self._cache.allocator.is_held(page)

        first_available = bisect_left(hit_pages, True, key=is_available)  # requests share from their start
        claimed_pages.update(hit_pages[first_available:])
        return first_available
