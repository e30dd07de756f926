"""Where requests get their pages, and leave them for later requests with the same prefix."""

from collections.abc import Iterable
from typing import NamedTuple

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import Full
from dsa_runtime.cache.radix import Keys, RadixTree, common_length, keys_of
from dsa_runtime.engine.request import Request
from dsa_runtime.memory.layout import PAGE


class Grant(NamedTuple):
    cached: int  # leading tokens that need no prefill
    pages: list[int]
    copies: list[tuple[int, int]]  # source and target: a partly shared page


class Pages:
    """Without `reuse` nothing is published, so the tree stays empty."""

    def __init__(self, count: int, reuse: bool, looks_ahead: bool) -> None:
        self.allocator, self.reuse, self.looks_ahead = PageAllocator(count), reuse, looks_ahead
        self.full = Full(self.allocator)
        self.tree = RadixTree([self.full])
        self.hits = self.hit_tokens = 0

    @property
    def available(self) -> int:
        return self.allocator.free + self.allocator.cached

    def take(self, count: int) -> list[int]:
        pages = self.tree.take(self.full, count)
        assert pages is not None
        return pages

    def grant(self, request: Request, count: int, prefilling: Iterable[Request]) -> Grant | None:
        """A request's first `count` pages. None if too few are available, or if another is computing its prefix."""
        # The last token must run to give logits, and so must every row whose logprob is still wanted.
        usable = len(request.tokens) - 1 if self.reuse else 0
        if request.params.prompt_logprobs and len(request.prompt_logprobs) < request.prompt_length - 1:
            usable = min(usable, len(request.prompt_logprobs))
        keys = self._keys(request, usable)
        hit = self.tree.match(request.namespace, keys)
        for other in prefilling if usable else ():
            coming = self._keys(other, other.prefill_end)
            if other.namespace == request.namespace and common_length(keys, coming) >= hit.length + PAGE:
                return None
        found = list(hit.units[self.full].values())
        whole, partial = found[: hit.length // PAGE], found[hit.length // PAGE :]
        self.allocator.hold(whole)
        # This may evict the partial page. Its rows outlast that, since a step copies before it writes.
        if (own := self.tree.take(self.full, count - len(whole))) is None:
            self.allocator.release(whole)
            return None
        self.hits, self.hit_tokens = self.hits + bool(hit.length), self.hit_tokens + hit.length
        return Grant(hit.length, whole + own, [(page, own[0]) for page in partial])

    def publish(self, request: Request, rows: int) -> None:
        """Offer a request's first rows, which steps that have landed wrote for tokens that it kept."""
        request.published = rows
        if self.reuse and request.error is None:
            self.tree.insert(request.namespace, self._keys(request, rows), {self.full: dict(enumerate(request.pages))})

    def keep_counts(self, old: "Pages") -> None:
        self.hits, self.hit_tokens = old.hits, old.hit_tokens
        self.tree.evictions[self.full] = old.tree.evictions[old.full]

    def report(self) -> dict[str, object]:
        pool = self.allocator
        full = {
            "free": pool.free,
            "cached": pool.cached,
            "held": pool.held,
            "evictions": self.tree.evictions[self.full],
        }
        return {"hits": self.hits, "hit_tokens": self.hit_tokens, "components": {"full": full}}

    def _keys(self, request: Request, rows: int) -> Keys:
        # Only for new tokens, since converting a long prompt costs more than matching it.
        if len(request.keys) < min(rows, len(request.tokens) - self.looks_ahead):
            request.keys = keys_of(request.tokens, self.looks_ahead)
        return request.keys[:rows]
