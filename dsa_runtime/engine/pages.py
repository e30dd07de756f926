"""Where requests get their pages, and leave them for later requests with the same prefix."""

from collections.abc import Iterable
from typing import NamedTuple

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import Full
from dsa_runtime.cache.radix import Hit, Keys, RadixTree, common_length, keys_of
from dsa_runtime.engine.request import Request
from dsa_runtime.memory.layout import PAGE


class Grant(NamedTuple):
    pages: list[int]
    copies: list[tuple[int, int]]  # source and target: a partly shared page


class Pages:
    """Without `reuse` nothing is published, so the tree stays empty."""

    def __init__(self, count: int, reuse: bool, looks_ahead: bool) -> None:
        self.allocator, self.reuse, self.looks_ahead = PageAllocator(count), reuse, looks_ahead
        self.full = Full(self.allocator)
        self.tree = RadixTree([self.full])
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
        keys = self._keys(request, usable)
        hit = self.tree.match(request.namespace, keys)
        for other in prefilling if usable else ():
            shares = (other.namespace, other.flushes) == (request.namespace, self.flushes)
            if shares and common_length(keys, self._keys(other, other.prefill_end)) >= hit.length + PAGE:
                return None
        return hit

    def grant(self, request: Request, hit: Hit, count: int) -> Grant | None:
        """A request's first `count` pages. None if too few are available."""
        found = list(hit.units[self.full].values())
        whole, partial = found[: hit.length // PAGE], found[hit.length // PAGE :]
        self.allocator.hold(whole)
        # This may evict the partial page. Its rows outlast that, since a step copies before it writes.
        if (own := self.tree.take(self.full, count - len(whole))) is None:
            self.allocator.release(whole)
            return None
        request.flushes = self.flushes
        if request.cached_tokens is None:  # not when it resumes
            request.cached_tokens = hit.length
            self.hits, self.hit_tokens = self.hits + bool(hit.length), self.hit_tokens + hit.length
        return Grant(whole + own, [(page, own[0]) for page in partial])

    def publish(self, request: Request, rows: int) -> None:
        """Offer a request's first rows, which steps that have landed wrote for tokens that it kept."""
        request.published = rows
        if self.reuse and request.error is None and request.flushes == self.flushes:
            self.tree.insert(request.namespace, self._keys(request, rows), {self.full: dict(enumerate(request.pages))})

    def flush(self) -> None:
        """Running requests publish no more, since that would bring their whole prefixes back."""
        self.tree.flush()
        self.flushes += 1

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
