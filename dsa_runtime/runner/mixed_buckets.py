"""The buckets of the mixed round. Each graph costs start-up time and memory, so only common steps get fine ones."""

from collections.abc import Sequence

from dsa_runtime.graphs.region import TokenGrid
from dsa_runtime.memory.sizing import mixed_request_buckets, token_buckets


def plain_grids(most_requests: int, most_tokens: int, sizes: Sequence[int]) -> list[TokenGrid]:
    """For steps of plain requests. The smallest of `sizes` is only for few requests, and the next has all buckets."""
    requests = mixed_request_buckets(most_requests)
    tokens = token_buckets(most_tokens)
    short = TokenGrid([count for count in tokens if count <= sizes[0]], requests[:1], sizes[:1])
    common = TokenGrid(tokens, requests, sizes[1:2] or sizes)
    return [short, common, coarse_grid(most_requests, most_tokens, sizes)]


def coarse_grid(most_requests: int, most_tokens: int, sizes: Sequence[int]) -> TokenGrid:
    """Few buckets that hold any step: every second one of tokens, and not the smallest of the others."""
    requests = mixed_request_buckets(most_requests)
    every_second = sorted(token_buckets(most_tokens)[::-2])
    return TokenGrid(every_second, requests[1:] or requests, sizes[1:] or sizes)


def exact_grid(most_requests: int, most_tokens: int, sizes: Sequence[int]) -> TokenGrid:
    """A bucket for every step, where there are no graphs."""
    return TokenGrid(range(1, 1 + most_tokens), range(1, 1 + most_requests), range(1, 1 + sizes[-1]))
