"""Continuous batching, on the host alone.

It plans step n + 1 while step n runs, so it reserves for the most that the step in flight may have added.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from dsa_runtime.cache.radix import Hit
from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.scheduler.cache_manager import Pages
from dsa_runtime.scheduler.request import Request
from dsa_runtime.scheduler.snapshots import Move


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
    moves: list[Move] = field(default_factory=list)
    mappings: list[tuple[int, int, int]] = field(default_factory=list)  # entry, number within the request, page
    prefill: list[Span] = field(default_factory=list)
    decode: list[Request] = field(default_factory=list)
    saves: list[Move] = field(default_factory=list)  # of the state after each chunk
    context: int = 0  # no row of the round sees further
    width: int = 0  # the round's rows for each request on average, if windows are sized by confidence

    @property
    def requests(self) -> list[Request]:
        return [*self.decode, *(span.request for span in self.prefill)]


def _decodes(request: Request) -> bool:
    """Whether it may still want a token after the step in flight, which gives it at least one."""
    ready = not request.finish_reason and request.prefilled == request.prefill_end
    return ready and len(request.tokens) + request.in_flight < request.limit


class Scheduler:
    """First come, first served. When pages run out, the newest request gives up its own and is computed again later."""

    def __init__(
        self, pages: Pages, max_requests: int, chunk_tokens: int, max_context: int, window: SpeculativeConfig
    ) -> None:
        self.pages, self.chunk_tokens = pages, chunk_tokens
        self.max_context, self.window = max_context, window
        self.free_entries = list(range(max_requests, 0, -1))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self.decoding = True  # a measurement turns it off until its whole batch is prefilled

    def plan(self) -> Plan:
        """The next step. It is empty if there is no work, or if the step in flight must end first."""
        plan = Plan()
        while True:
            ends = {r: self._round_end(r, r.in_flight) for r in self.running if self.decoding and _decodes(r)}
            growth = {request: max(cdiv(end, PAGE) - len(request.pages), 0) for request, end in ends.items()}
            if sum(growth.values()) <= self.pages.available:
                break
            if any(r.in_flight for r in self.running):  # it may free pages, and a victim's tokens must all be known
                return plan
            self._preempt(self.running[-1])
        for request, pages in growth.items():
            self._map(request, self.pages.take(pages), plan)
            plan.mappings += self.pages.cover(request, ends[request])
        plan.decode, plan.context = list(ends), max(ends.values(), default=0)

        budget = self.chunk_tokens
        for request in self.running:
            budget -= self._prefill(request, budget, plan)
        passed = 0  # requests that wait for another to compute their prefix; each keeps its place and an entry
        while budget and passed < min(len(self.waiting), len(self.free_entries)):
            request = self.waiting[passed]
            prefilling = (r for r in self.running if r.published < r.prefill_end and not r.finish_reason)
            if (hit := self.pages.match(request, prefilling)) is None:
                passed += 1
            elif self._admit(request, hit, plan):
                budget -= self._prefill(request, budget, plan)
            else:
                break
        for request in plan.requests:
            request.in_flight += 1
        if plan.requests:  # or it is not launched
            plan.moves, self.pages.moves = self.pages.moves, []
        return plan

    def landed(self, plan: Plan) -> None:
        for request in plan.requests:
            request.in_flight -= 1
        for request, _, end in plan.prefill:
            self.pages.publish(request, end)
        for request in plan.decode:
            self.pages.slide(request, len(request.tokens) - 1)

    def retire(self) -> None:
        """Free what finished requests hold, unless a step in flight still uses it."""
        for request in [r for r in self.running if r.finish_reason and not r.in_flight]:
            self._release(request)

    def abort(self, request: Request) -> None:
        request.abort()
        if request in self.waiting:
            self.waiting.remove(request)

    def _round_end(self, request: Request, steps_before: int) -> int:
        """A bound on the cache entries that the request has once a round's rows are written."""
        length = len(request.tokens) - 1 + steps_before * (self.window.depth + 1)
        # Rows past the limit are padding, but a tree's siblings take more entries than positions.
        last = request.limit - 1 + (self.window.reach if self.window.branching > 1 else 0)
        return min(length + self.window.reach, last, self.max_context)

    def _admit(self, request: Request, hit: Hit, plan: Plan) -> bool:
        # With room for the first round, or it might be preempted as soon as its prefill is done.
        pages = self.pages.grant(request, hit, cdiv(self._round_end(request, 1), PAGE), self.free_entries[-1])
        if pages is None:
            return False
        self.running.append(request)
        self.waiting.remove(request)
        self.free_entries.pop()
        request.prefill_end = len(request.tokens)
        request.prefilled = request.published = hit.length
        self.pages.plan_cuts(request, hit, islice(self.waiting, len(self.free_entries)))
        self._map(request, pages, plan)
        plan.admitted.append(request)
        return True

    def _prefill(self, request: Request, budget: int, plan: Plan) -> int:
        end = min((cut for cut in request.cuts if cut > request.prefilled), default=request.prefill_end)
        count = 0 if request.finish_reason else min(end - request.prefilled, budget)
        if count:
            plan.prefill.append(Span(request, request.prefilled, request.prefilled + count))
            request.prefilled += count
            plan.mappings += self.pages.cover(request, request.prefilled)
            if request.prefilled < request.prefill_end:  # at the end, the cut a token earlier serves as well
                plan.saves += self.pages.save(request, request.prefilled)
        return count

    def _map(self, request: Request, pages: list[int], plan: Plan) -> None:
        for page in pages:
            plan.mappings.append((request.entry, len(request.pages), page))
            request.pages.append(page)

    def _preempt(self, request: Request) -> None:
        self.waiting.appendleft(request)
        self._release(request)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        if (rows := len(request.tokens) - 1) > request.prefill_end:  # the device may have run further
            if request.in_step_with_device:
                self.pages.moves += self.pages.save(request, rows)
            self.pages.publish(request, rows)
        self.pages.release(request)
        self.free_entries.append(request.entry)
        request.pages, request.entry = [], 0
