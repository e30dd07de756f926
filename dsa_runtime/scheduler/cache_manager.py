"""Where requests get their pages, and leave them for later requests with the same prefix."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import Component, Full, Units
from dsa_runtime.cache.radix import Hit, RadixTree
from dsa_runtime.config.settings import Settings
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.memory.paging import PAGE, MoveKind
from dsa_runtime.scheduler.host_hits import HostHit
from dsa_runtime.scheduler.host_tier import HostTier, host_components
from dsa_runtime.scheduler.output import HostCopy, Move, PageMapping
from dsa_runtime.scheduler.prefix_lookup import PrefixLookup
from dsa_runtime.scheduler.request import Holdings, Request, RequestStatus
from dsa_runtime.scheduler.sliding_window import SlidingWindowPages, pages_in_transit, sliding_window_tokens
from dsa_runtime.scheduler.snapshots import Snapshots


class KvCacheManager:
    """Keeps track of the pages that each request holds, and of the prefix tree over them. It holds no tensor."""

    def __init__(
        self,
        pages: int,
        reuse: bool,
        looks_ahead: bool,
        snapshots: Snapshots | None = None,
        sliding_window: SlidingWindowPages | None = None,
        host_units: Mapping[str, int] | None = None,
    ) -> None:
        """`reuse` turns the prefix cache on. In a cache that `looks_ahead`, a row also depends on its next token.

        With `host_units`, which has a size for each component, there is a host tier.
        """
        self.reuse = reuse
        self.looks_ahead = looks_ahead
        self.allocator = PageAllocator(pages)
        self.full = Full(self.allocator)
        self.snapshots = snapshots
        self.sliding_window = sliding_window

        self.components: dict[str, Component] = {"full": self.full}
        if sliding_window is not None:
            self.components["window"] = sliding_window.component
        if snapshots is not None:
            self.components["state"] = snapshots.component
        on_host = host_components(self.components, host_units) if host_units else {}
        self.tree = RadixTree(list(self.components.values()), list(on_host.values()))
        self.host = HostTier(self.tree, self.components, on_host) if on_host else None
        self.lookup = PrefixLookup(self.tree, self.host, snapshots, reuse, looks_ahead)

        self.hits = 0
        self.hit_tokens = 0
        self.flushes = 0
        self._moves: list[Move] = []

    @classmethod
    def for_model(
        cls,
        shapes: Shapes,
        pages: int,
        snapshots: int,
        sliding_pages: int,
        host_units: Mapping[str, int],
        settings: Settings,
    ) -> Self:
        """A manager whose prefix tree has a component for each kind of cache that the model has."""
        sliding_window = None
        if sliding_tokens := sliding_window_tokens(shapes):
            sliding_window = SlidingWindowPages(sliding_pages, sliding_tokens, 1 + settings.scheduler.max_requests)
        return cls(
            pages,
            reuse=settings.cache.prefix,
            looks_ahead=shapes.uses_mtp,
            snapshots=Snapshots(snapshots) if shapes.has_state else None,
            sliding_window=sliding_window,
            host_units=host_units,
        )

    @property
    def available_pages(self) -> int:
        return self.allocator.free + self.allocator.cached

    @property
    def is_copying(self) -> bool:
        return self.host is not None and self.host.is_copying

    @property
    def must_wait_for_copies(self) -> bool:
        """Whether stores hold so many sliding pages that the requests might not get theirs."""
        if self.host is None or self.sliding_window is None:
            return False
        return self.host.units_being_stored("window") > pages_in_transit(self.sliding_window.component.size)

    def will_publish(self, request: Request) -> bool:
        """Whether a running request has yet to add some of its prompt to the prefix tree."""
        held = request.held
        return not request.is_finished and held.published < held.prefill_end and held.flushes == self.flushes

    def take_copies(self) -> list[HostCopy]:
        """The copies to and from the host tier that the next step must start, after its moves."""
        return [] if self.host is None else self.host.take_copies()

    def whole_pages(self, hit: Hit) -> list[int]:
        """Those of a hit's pages that a request would share, and not copy."""
        return list(hit.units[self.full].values())[: hit.length // PAGE]

    def allocate(self, request: Request, hit: Hit, pages: int, entry: int) -> list[PageMapping] | None:
        """Give a request its first pages, the hit's among them, and its state. None if too few pages are available."""
        hit_pages = list(hit.units[self.full].values())
        whole_pages = hit_pages[: hit.length // PAGE]
        partial_pages = hit_pages[hit.length // PAGE :]  # at most one, of which the request gets a copy

        if isinstance(hit, HostHit) and not hit.has_room():
            return None
        held = Holdings(entry, hit.length, len(request.tokens), self.flushes)
        self.allocator.hold(whole_pages)
        if self.sliding_window is not None:
            self.sliding_window.hold(held, hit)
        # This may evict the partial page. Its rows outlast that, since a step copies before it writes.
        new_pages = self.tree.take(self.full, pages - len(whole_pages))
        if new_pages is None:
            self.allocator.release(whole_pages)
            if self.sliding_window is not None:
                self.sliding_window.release(held)
            return None

        request.held = held
        if request.cached_tokens is None:  # a preempted request that resumes is no hit
            request.cached_tokens = hit.length
            self.hit_tokens += hit.length
            if hit.length:
                self.hits += 1
        self._moves += [Move(MoveKind.COPY, page, new_pages[0]) for page in partial_pages]
        if self.sliding_window is not None:
            self._moves += self.sliding_window.start(self.tree, held, hit)
        if self.snapshots is not None:
            self._moves.append(self.snapshots.start(held, hit))
        mappings = _add_pages(held, whole_pages + new_pages)
        if isinstance(hit, HostHit):
            hit.load(held, when_done=partial(self._finish_loading, request))
        return mappings

    def grow(self, request: Request, pages: int) -> list[PageMapping]:
        """Give a request more pages, which must be available."""
        new_pages = self.tree.take(self.full, pages)
        assert new_pages is not None
        return _add_pages(request.held, new_pages)

    def cover(self, request: Request, tokens: int) -> list[PageMapping]:
        """Extend a request's sliding window to these tokens."""
        if self.sliding_window is None:
            return []
        return self.sliding_window.cover(self.tree, request.held, tokens)

    def slide(self, request: Request, tokens: int) -> None:
        """Let go of what lies before the sliding window of a request that has these tokens."""
        if self.sliding_window is not None:
            self.sliding_window.slide(request.held, tokens)

    def snapshot(self, request: Request, tokens: int) -> list[Move]:
        """The moves that keep a request's recurrent state after these tokens, for `publish` to offer."""
        if self.snapshots is None:
            return []
        return self.snapshots.take(self.tree, request.held, tokens)

    def publish(self, request: Request, tokens: int) -> None:
        """Offer a request's first tokens to the prefix tree. Steps that have ended must have written them."""
        held = request.held
        held.published = tokens
        units: dict[Component, Units] = {self.full: dict(enumerate(held.pages))}
        if self.sliding_window is not None:
            units[self.sliding_window.component] = held.sliding_pages
        if self.snapshots is not None:
            units[self.snapshots.component] = self.snapshots.units_at(held, tokens)

        is_whole = all(units.values())  # pages that no snapshot ends could never be hit
        if self.reuse and is_whole and request.error is None and held.flushes == self.flushes:
            keys = self.lookup.keys(request, tokens)
            self.tree.insert(request.namespace, keys, units)
            if self.host is not None:
                self.host.store(request.namespace, keys, units, with_end=not _is_between_chunks(held, tokens))
            self._demote(request, tokens)
        self.slide(request, tokens)
        if self.snapshots is not None:
            self.snapshots.release(held, tokens)

    def release(self, request: Request) -> None:
        """Publish what a request has generated, and take back all that it holds."""
        cached_tokens = len(request.tokens) - 1  # the last token has not been run
        if cached_tokens > request.held.prefill_end:
            if request.device_stopped_with_it:
                self._moves += self.snapshot(request, cached_tokens)
            self.publish(request, cached_tokens)
        self.allocator.release(request.held.pages)
        if self.sliding_window is not None:
            self.sliding_window.release(request.held)
        request.held = Holdings()

    def take_moves(self) -> list[Move]:
        """The moves with which the next step must begin, in their order."""
        moves = self._moves
        self._moves = []
        return moves

    def flush(self) -> None:
        """Forget all prefixes. Running requests publish no more, since that would bring theirs back."""
        self.tree.flush()
        self.flushes += 1

    def continue_counts(self, previous: "KvCacheManager") -> None:
        self.hits = previous.hits
        self.hit_tokens = previous.hit_tokens
        for component, earlier in zip(self.tree.components, previous.tree.components, strict=True):
            self.tree.evictions[component] = previous.tree.evictions[earlier]
        if self.host is not None and previous.host is not None:
            self.host.counts = previous.host.counts

    def report(self) -> dict[str, Any]:
        report = {"hits": self.hits, "hit_tokens": self.hit_tokens, "components": self._report_units(self.components)}
        if self.host is not None:
            report["host"] = {**self.host.counts, "components": self._report_units(self.host.components)}
        return report

    def _report_units(self, components: Mapping[str, Component]) -> dict[str, dict[str, int]]:
        return {
            name: {
                "free": component.allocator.free,
                "cached": component.allocator.cached,
                "held": component.allocator.held,
                "evictions": self.tree.evictions[component],
            }
            for name, component in components.items()
        }

    def _finish_loading(self, request: Request) -> None:
        """Its hit has arrived from the host tier, so it can run, and others can share those pages."""
        held = request.held
        held.is_loading = False
        held.cuts.add(held.hit_length)
        if self.snapshots is not None:
            self._moves.append(Move(MoveKind.LOAD, held.snapshots[held.hit_length], held.entry))
        self.publish(request, held.hit_length)
        if not request.is_finished:
            request.change_status(RequestStatus.RUNNING)

    def _demote(self, request: Request, tokens: int) -> None:
        """Let a long prompt's chunks and a conversation's earlier turns be evicted before another text's end."""
        held = request.held
        keys = self.lookup.keys(request, tokens)
        if _is_between_chunks(held, tokens):
            for component in self.tree.device.others:
                self.tree.demote(request.namespace, keys, component)
        elif tokens > held.prefill_end and held.hit_length < held.prefill_end - 1:  # a repeat may come again
            self.tree.supersede(request.namespace, keys, held.hit_length)


def _is_between_chunks(held: Holdings, tokens: int) -> bool:
    """Whether a prompt was cut there only because the step was full, so that no other text is likely to go on there."""
    return tokens < held.prefill_end and tokens not in held.cuts


def _add_pages(held: Holdings, pages: list[int]) -> list[PageMapping]:
    mappings = [(held.entry, number, page) for number, page in enumerate(pages, start=len(held.pages))]
    held.pages += pages
    return mappings
