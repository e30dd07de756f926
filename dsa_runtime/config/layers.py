"""Layer specs: what each decoder layer is made of, and how large its parts are.

An architecture's parser makes them, and the decoder, the weights' slices and the caches are all derived from them.
"""

import math
from dataclasses import dataclass

from dsa_runtime.config.caches import CacheSpec, IndexCacheSpec, KdaStateSpec, LatentCacheSpec, OpenPoolSpec


@dataclass(frozen=True)
class Yarn:
    """YaRN's stretching of RoPE beyond the context that a model was first trained for."""

    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    amplitude: float  # multiplies cos and sin
    softmax_factor: float


@dataclass(frozen=True)
class RopeSpec:
    """RoPE's frequencies."""

    theta: float
    yarn: Yarn | None

    @property
    def amplitude(self) -> float:
        return 1.0 if self.yarn is None else self.yarn.amplitude

    @property
    def softmax_factor(self) -> float:
        return 1.0 if self.yarn is None else self.yarn.softmax_factor


@dataclass(frozen=True)
class IndexerSpec:
    """DSA's indexer, which selects the `top_k` keys that a row attends to."""

    heads: int
    dim: int
    top_k: int
    interleaved: bool  # RoPE pairs neighbours, and not a value of each half
    pool: int = 1  # the tokens that share an index key

    @property
    def selection_width(self) -> int:
        """The most keys that a row attends to. A pooled indexer adds the open pool's."""
        return self.top_k + self.pool - 1

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (IndexCacheSpec(self.dim, self.pool),)


@dataclass(frozen=True)
class PooledIndexerSpec(IndexerSpec):
    """An indexer that scores pools of tokens, each by a learned mixture of its tokens' keys. It has no RoPE."""

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return IndexCacheSpec(self.dim, self.pool), OpenPoolSpec(self.pool, self.dim)


@dataclass(frozen=True)
class MlaSpec:
    """Sparse multi-head latent attention."""

    heads: int
    query_rank: int
    latent: int
    nope: int  # a head's query values without RoPE
    rope: int  # and those with it
    value: int
    rotary: RopeSpec
    interleaved: bool  # RoPE pairs neighbours, and not a value of each half
    indexer: IndexerSpec | None  # None if the layer reuses the last selection

    @property
    def softmax_scale(self) -> float:
        return (self.nope + self.rope) ** -0.5 * self.rotary.softmax_factor

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        latent_cache = LatentCacheSpec(self.latent, self.rope)
        if self.indexer is None:
            return (latent_cache,)
        return latent_cache, *self.indexer.caches


@dataclass(frozen=True)
class KdaSpec:
    """Kimi Delta Attention, a recurrence that stands in attention's place."""

    heads: int
    dim: int
    taps: int  # of the convolution
    floor: float  # of a token's log decay

    @property
    def inputs(self) -> int:
        """How many values determine a row's update of the state."""
        return self.heads * (4 * self.dim + 1)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (KdaStateSpec(self.heads, self.dim, self.taps, self.inputs),)


@dataclass(frozen=True)
class DenseMlpSpec:
    """A SwiGLU MLP."""

    width: int
    swiglu_limit: float = math.inf


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of SwiGLU experts, with DeepSeek-V3's grouped sigmoid routing."""

    experts: int
    held_experts: range  # all of them, except in a rank's share
    expert_width: int
    shared_width: int  # of the shared experts together
    experts_per_token: int
    groups: int
    top_groups: int
    normalize_routes: bool
    route_scale: float
    swiglu_limit: float = math.inf


@dataclass(frozen=True)
class PlainResidualSpec:
    """One residual stream, to which every sublayer's output is added."""


@dataclass(frozen=True)
class HyperConnectionSpec:
    """Manifold-constrained hyper-connections: several residual streams, which are mixed around every sublayer."""

    streams: int
    iterations: int  # of Sinkhorn's normalization
    eps: float


AttentionSpec = MlaSpec | KdaSpec
MlpSpec = DenseMlpSpec | MoeSpec
ResidualSpec = PlainResidualSpec | HyperConnectionSpec


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer."""

    number: int  # as in the checkpoint's names
    attention: AttentionSpec
    mlp: MlpSpec
    residual: ResidualSpec

    @property
    def indexer(self) -> IndexerSpec | None:
        return self.attention.indexer if isinstance(self.attention, MlaSpec) else None

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return self.attention.caches
