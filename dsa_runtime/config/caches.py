"""What a layer keeps from one step to the next. These are descriptions alone: cache/ allocates what they describe.

In a rank's share of a model, the sizes are that rank's.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LatentCacheSpec:
    """MLA's paged cache. A token has one latent and one RoPE key, which all heads share."""

    latent: int
    rope: int  # 0 in a model without RoPE


@dataclass(frozen=True)
class IndexCacheSpec:
    """An indexer's paged cache, with one key for every `pool` tokens."""

    dim: int
    pool: int


@dataclass(frozen=True)
class OpenPoolSpec:
    """A pooled indexer's ring, one for each request. It holds the keys and logits of the pool that is not yet full."""

    pool: int
    dim: int


@dataclass(frozen=True)
class KdaStateSpec:
    """A KDA layer's recurrent state, one for each request: a [dim, dim] matrix a head, and its convolution's inputs."""

    heads: int
    dim: int
    taps: int  # of the convolution
    inputs: int  # the values that are recorded of a row until it is accepted or rejected


@dataclass(frozen=True)
class DraftCacheSpec:
    """The paged keys and values of one layer of a DSpark drafter."""

    token_values: int  # the keys and the values of all heads
    sliding_window: int | None  # None if the layer sees all tokens


CacheSpec = LatentCacheSpec | IndexCacheSpec | OpenPoolSpec | KdaStateSpec | DraftCacheSpec
