"""Continuous batching, on the host alone.

It plans step n + 1 while step n runs, so it counts what it has launched rather than what it has seen.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.engine.request import Request
from dsa_runtime.memory.layout import PAGE, cdiv


class Span(NamedTuple):
    request: Request
    start: int
    end: int

    @property
    def last(self) -> bool:
        return self.end == self.request.prefill_end


@dataclass
class Plan:
    admitted: list[Request] = field(default_factory=list)
    mappings: list[tuple[int, int, int]] = field(default_factory=list)  # entry, number within the request, page
    prefill: list[Span] = field(default_factory=list)
    decode: list[Request] = field(default_factory=list)

    @property
    def requests(self) -> list[Request]:
        return [*self.decode, *(span.request for span in self.prefill)]


class Scheduler:
    """First come, first served. When pages run out, the newest request gives up its own and is computed again later."""

    def __init__(self, pages: int, max_requests: int, chunk_tokens: int) -> None:
        self.allocator, self.chunk_tokens = PageAllocator(pages), chunk_tokens
        self.free_entries = list(range(max_requests, 0, -1))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0

    def plan(self) -> Plan:
        """The next step. It is empty if there is no work, or if the step in flight must end first."""
        plan = Plan()
        while True:
            decoding = [r for r in self.running if not r.finish_reason and r.prefill_end <= r.scheduled < r.limit - 1]
            growing = [r for r in decoding if r.scheduled == len(r.pages) * PAGE]
            if len(growing) <= self.allocator.free:
                break
            if any(r.in_flight for r in self.running):  # it may free pages, and a victim's tokens must all be known
                return plan
            self._preempt(self.running[-1])
        for request in growing:
            self._grow(request, 1, plan)
        for request in decoding:
            request.scheduled += 1
        plan.decode = decoding

        budget = self.chunk_tokens
        for request in self.running:
            budget -= self._prefill(request, budget, plan)
        while budget and (admitted := self._admit(plan)):
            budget -= self._prefill(admitted, budget, plan)
        for request in plan.requests:
            request.in_flight += 1
        return plan

    def landed(self, plan: Plan) -> None:
        for request in plan.requests:
            request.in_flight -= 1

    def retire(self) -> None:
        """Free what finished requests hold, unless a step in flight still uses it."""
        for request in [r for r in self.running if r.finish_reason and not r.in_flight]:
            self._release(request)

    def abort(self, request: Request) -> None:
        request.abort()
        if request in self.waiting:
            self.waiting.remove(request)

    def _admit(self, plan: Plan) -> Request | None:
        if not self.waiting or not self.free_entries:
            return None
        request = self.waiting[0]
        pages = cdiv(len(request.tokens), PAGE)
        if pages > self.allocator.free:
            return None
        self.running.append(request)
        self.waiting.popleft()
        request.entry, request.prefill_end, request.scheduled = self.free_entries.pop(), len(request.tokens), 0
        self._grow(request, pages, plan)
        plan.admitted.append(request)
        return request

    def _prefill(self, request: Request, budget: int, plan: Plan) -> int:
        count = 0 if request.finish_reason else max(min(request.prefill_end - request.scheduled, budget), 0)
        if count:
            plan.prefill.append(Span(request, request.scheduled, request.scheduled + count))
            request.scheduled += count
        return count

    def _grow(self, request: Request, count: int, plan: Plan) -> None:
        for page in self.allocator.take(count):
            plan.mappings.append((request.entry, len(request.pages), page))
            request.pages.append(page)

    def _preempt(self, request: Request) -> None:
        self.waiting.appendleft(request)
        self._release(request)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        self.allocator.release(request.pages)
        self.free_entries.append(request.entry)
        request.pages, request.entry = [], 0
