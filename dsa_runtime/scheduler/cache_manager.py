"""Where requests get their pages, and leave them for later requests with the same prefix."""

from collections.abc import Iterable

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import Component, Full, Units
from dsa_runtime.cache.radix import Hit, Keys, RadixTree, common_length, keys_of
from dsa_runtime.memory.paging import PAGE, MoveKind
from dsa_runtime.scheduler.request import Request
from dsa_runtime.scheduler.sliding_window import WindowPages
from dsa_runtime.scheduler.snapshots import Checkpoints, Move


class Pages:
    """Without `reuse` nothing is published, so the tree stays empty."""

    def __init__(
        self,
        count: int,
        reuse: bool,
        looks_ahead: bool,
        checkpoints: Checkpoints | None = None,
        window: WindowPages | None = None,
    ) -> None:
        self.allocator, self.reuse, self.looks_ahead = PageAllocator(count), reuse, looks_ahead
        self.full, self.checkpoints, self.window = Full(self.allocator), checkpoints, window
        self.components: dict[str, Component] = {"full": self.full}
        if window is not None:
            self.components["window"] = window.component
        if checkpoints is not None:
            self.components["state"] = checkpoints.component
        self.tree = RadixTree(list(self.components.values()))
        self.moves: list[Move] = []  # for the start of the next step, in order
        self.hits = self.hit_tokens = self.flushes = 0

    @property
    def available(self) -> int:
        return self.allocator.free + self.allocator.cached

    def take(self, count: int) -> list[int]:
        pages = self.tree.take(self.full, count)
        assert pages is not None
        return pages

    def match(self, request: Request, prefilling: Iterable[Request]) -> Hit | None:
        """What a request can reuse. None if it should wait, because another is computing more of its prefix."""
        # The last token must run to give logits, and so must every row whose logprob is still wanted.
        usable = len(request.tokens) - 1 if self.reuse else 0
        if request.params.prompt_logprobs and len(request.prompt_logprobs) < request.prompt_length - 1:
            usable = min(usable, len(request.prompt_logprobs))
        hit = self.tree.match(request.namespace, self._keys(request, usable))
        for other in prefilling if usable else ():
            common = self._common(request, other, usable) if other.flushes == self.flushes else 0
            if common >= (least := hit.length + PAGE) and (
                self.checkpoints is None or self.checkpoints.awaits(other, least, common)
            ):
                return None
        return hit

    def plan_cuts(self, request: Request, hit: Hit, waiting: Iterable[Request]) -> None:
        if self.checkpoints is not None and self.reuse:
            shared = (self._common(other, request, len(other.tokens) - 1) for other in waiting)
            self.checkpoints.plan_cuts(request, hit, shared)

    def grant(self, request: Request, hit: Hit, count: int, entry: int) -> list[int] | None:
        """A request's first `count` pages, and its state in `entry`. None if too few are available."""
        found = list(hit.units[self.full].values())
        whole, partial = found[: hit.length // PAGE], found[hit.length // PAGE :]
        self.allocator.hold(whole)
        if self.window is not None:
            self.window.hold(request, hit)
        # This may evict the partial page. Its rows outlast that, since a step copies before it writes.
        if (own := self.tree.take(self.full, count - len(whole))) is None:
            self.allocator.release(whole)
            if self.window is not None:
                self.window.release(request)
            return None
        request.flushes, request.entry, request.hit_length = self.flushes, entry, hit.length
        if request.cached_tokens is None:  # not when it resumes
            request.cached_tokens = hit.length
            self.hits, self.hit_tokens = self.hits + bool(hit.length), self.hit_tokens + hit.length
        self.moves += [(MoveKind.COPY, page, own[0]) for page in partial]
        if self.window is not None:
            self.moves += self.window.start(self.tree, request, hit)
        if self.checkpoints is not None:
            self.moves.append(self.checkpoints.start(request, hit))
        return whole + own

    def cover(self, request: Request, rows: int) -> list[tuple[int, int, int]]:
        """The mappings that extend its window to `rows` tokens."""
        return [] if self.window is None else self.window.cover(self.tree, request, rows)

    def slide(self, request: Request, rows: int) -> None:
        if self.window is not None:
            self.window.slide(request, rows)

    def release(self, request: Request) -> None:
        self.allocator.release(request.pages)
        if self.window is not None:
            self.window.release(request)

    def save(self, request: Request, rows: int) -> list[Move]:
        """What keeps the request's state after `rows` tokens, for `publish` to offer."""
        return [] if self.checkpoints is None else self.checkpoints.save(self.tree, request, rows)

    def publish(self, request: Request, rows: int) -> None:
        """Offer a request's first rows, which steps that have landed wrote for tokens that it kept."""
        request.published = rows
        units: dict[Component, Units] = {self.full: dict(enumerate(request.pages))}
        if self.window is not None:
            units[self.window.component] = request.window_pages
        if self.checkpoints is not None:
            units[self.checkpoints.component] = self.checkpoints.held(request, rows)
        # Pages that no checkpoint ends could never be hit.
        if self.reuse and request.error is None and request.flushes == self.flushes and all(units.values()):
            self.tree.insert(request.namespace, self._keys(request, rows), units)
            self._demote(request, rows)
        self.slide(request, rows)
        if self.checkpoints is not None:
            self.checkpoints.hand_over(request, rows)

    def flush(self) -> None:
        """Running requests publish no more, since that would bring their whole prefixes back."""
        self.tree.flush()
        self.flushes += 1

    def keep_counts(self, old: "Pages") -> None:
        self.hits, self.hit_tokens = old.hits, old.hit_tokens
        for name, component in self.components.items():
            self.tree.evictions[component] = old.tree.evictions[old.components[name]]

    def report(self) -> dict[str, object]:
        components = {
            name: {
                "free": c.pool.free,
                "cached": c.pool.cached,
                "held": c.pool.held,
                "evictions": self.tree.evictions[c],
            }
            for name, c in self.components.items()
        }
        return {"hits": self.hits, "hit_tokens": self.hit_tokens, "components": components}

    def _demote(self, request: Request, rows: int) -> None:
        """Neither a long prompt's chunks nor a conversation's earlier turns should push out another's end."""
        keys = self._keys(request, rows)
        if rows < request.prefill_end and rows not in request.cuts:
            for component in self.tree.components[1:]:
                self.tree.demote(request.namespace, keys, component)
        elif rows > request.prefill_end and request.hit_length < request.prefill_end - 1:  # a repeat may come again
            self.tree.supersede(request.namespace, keys, request.hit_length)

    def _common(self, request: Request, other: Request, rows: int) -> int:
        """Of a request's first rows, those that another's prompt has too."""
        if other.namespace != request.namespace:
            return 0
        return common_length(self._keys(request, rows), self._keys(other, other.prefill_end))

    def _keys(self, request: Request, rows: int) -> Keys:
        # Only for new tokens, since converting a long prompt costs more than matching it.
        if len(request.keys) < min(rows, len(request.tokens) - self.looks_ahead):
            request.keys = keys_of(request.tokens, self.looks_ahead)
        return request.keys[:rows]
