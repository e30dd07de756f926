"""What a request can reuse from the prefix cache, now or once another request has computed it."""

from collections.abc import Iterable

from dsa_runtime.cache.radix import Hit, Keys, RadixTree, common_length, keys_of
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.scheduler.host_hits import find_host_hit
from dsa_runtime.scheduler.host_tier import HostTier
from dsa_runtime.scheduler.request import Request
from dsa_runtime.scheduler.snapshots import Snapshots


class PrefixLookup:
    """Looks requests up in the prefix tree, and compares them with each other. It takes and holds no page."""

    def __init__(
        self, tree: RadixTree, host: HostTier | None, snapshots: Snapshots | None, reuse: bool, looks_ahead: bool
    ) -> None:
        self._tree = tree
        self._host = host
        self._snapshots = snapshots
        self._reuse = reuse
        self._looks_ahead = looks_ahead

    def match(self, request: Request, prefilling: Iterable[Request]) -> Hit | None:
        """What a request can reuse. None if it should wait, because more of its prefix is being computed or copied."""
        reusable = self._reusable_tokens(request)
        keys = self.keys(request, reusable)
        hit = self._tree.match(request.namespace, keys)
        if reusable < hit.length + PAGE:
            return hit
        if any(self._is_worth_waiting_for(other, request, hit, reusable) for other in prefilling):
            return None
        if self._host is not None and (host_hit := find_host_hit(self._host, request.namespace, keys, hit)):
            return host_hit if self._host.are_written(host_hit.host_units) else None
        return hit

    def device_hit(self, request: Request) -> Hit:
        """What the device could serve of a request now."""
        return self._tree.match(request.namespace, self.keys(request, self._reusable_tokens(request)))

    def tokens_on_host(self, request: Request) -> int:
        """What the host tier could serve of a request now."""
        if self._host is None:
            return 0
        return self._host.match(request.namespace, self.keys(request, self._reusable_tokens(request))).length

    def best_source(self, request: Request, hit: Hit, others: Iterable[Request]) -> tuple[Request | None, int]:
        """The other request whose prefill will add the most to a hit, if any adds a page, and their common length."""
        reusable = self._reusable_tokens(request)
        source = None
        source_tokens = 0
        if reusable < hit.length + PAGE:
            return source, source_tokens
        for other in others:
            if _share_a_page_after(hit, request, other):
                common = self._common_length(request, other, reusable)
                if common >= hit.length + PAGE and common > max(source_tokens, other.held.published):
                    source = other
                    source_tokens = common
        return source, source_tokens

    def plan_cuts(self, request: Request, hit: Hit, waiting: Iterable[Request]) -> None:
        """Choose where a newly admitted request's chunks end, so that its snapshots serve others."""
        if self._snapshots is not None and self._reuse:
            alike = (other for other in waiting if _share_a_page_after(hit, request, other))
            shared = (self._common_length(other, request, len(other.tokens) - 1) for other in alike)
            self._snapshots.plan_cuts(request.held, hit, shared)

    def keys(self, request: Request, tokens: int) -> Keys:
        """A request's first tokens, as the prefix tree names them."""
        # They are made anew only for new tokens, since converting a long prompt costs more than matching it.
        possible_keys = len(request.tokens) - 1 if self._looks_ahead else len(request.tokens)
        if len(request.keys) < min(tokens, possible_keys):
            request.keys = keys_of(request.tokens, self._looks_ahead)
        return request.keys[:tokens]

    def _reusable_tokens(self, request: Request) -> int:
        """The most tokens that a hit may serve. The last must run for its logits, as must all that need a logprob."""
        if not self._reuse:
            return 0
        scored = len(request.prompt_logprobs)
        if request.params.prompt_logprobs and scored < request.prompt_length - 1:
            return scored
        return len(request.tokens) - 1

    def _is_worth_waiting_for(self, other: Request, request: Request, hit: Hit, reusable: int) -> bool:
        """Whether another request's prefill will add at least a page to a request's hit."""
        least = hit.length + PAGE
        if not _share_a_page_after(hit, request, other):
            return False
        common = self._common_length(request, other, reusable)
        if common < least:
            return False
        return self._snapshots is None or self._snapshots.promise(other.held, least, common)

    def _common_length(self, request: Request, other: Request, tokens: int) -> int:
        """How many of a request's first tokens another has too."""
        if other.namespace != request.namespace:
            return 0
        return common_length(self.keys(request, tokens), self.keys(other, len(other.tokens)))


def _share_a_page_after(hit: Hit, request: Request, other: Request) -> bool:
    """A quick test that spares comparing two long prompts from their start."""
    end = hit.length + PAGE
    return request.tokens[hit.length : end] == other.tokens[hit.length : end]
