"""The indexer of GLM-5.3-Flash, which has a key for each pool of tokens, and no RoPE."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.config.layers import IndexerSpec
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.kernels import arguments
from dsa_runtime.memory.paging import RESERVED_SLOT
from dsa_runtime.models.indexer_base import BaseIndexer, BasePrologue
from dsa_runtime.models.parts import Build, Operand
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.pooled import pooled_keys, pooled_prologue, pooled_queries, select_pooled, store_pooled


class _Pooling(NamedTuple):
    """The arguments with which all three of the ops that write keys pool and store them."""

    weights: arguments.PoolWeights
    rings: Tensor
    rows: arguments.PoolRows
    cache: Tensor
    reserved: int
    encoding: arguments.IndexFormat


class PooledPrologue(BasePrologue, ABC):
    """Calling it adds the rows to their pools, writes the full pools' keys, and returns the queries and the gates."""

    def __init__(self, build: Build, spec: IndexerSpec, query_rank: int, layer: int) -> None:
        super().__init__(build, spec, query_rank, layer)
        self.layer = layer
        # A pool mixes its tokens' keys by a softmax over logits, which depend on the token and its place in the pool.
        self.logit_part = f"{self.name}.index_kpool_compress_gate", spec.dim
        position_logits = build.weights.small([f"{self.name}.index_kpool_compress_ape"], (spec.pool, spec.dim))
        self.pool_weights = arguments.PoolWeights(self.gain, self.shift, position_logits)

    @abstractmethod
    def write_keys(self, x: Tensor, batch: Batch, kv_cache: KvCache) -> None: ...

    def _pooling(self, batch: Batch, kv_cache: KvCache) -> _Pooling:
        return _Pooling(
            weights=self.pool_weights,
            rings=kv_cache.open_pools[self.layer].live,
            rows=arguments.PoolRows(batch.requests, batch.positions, batch.slots, batch.max_query_len),
            cache=kv_cache.index[self.layer],
            reserved=RESERVED_SLOT,
            encoding=self.encoding,
        )


class FusedPrologue(PooledPrologue):
    """The prologue as one op. The three projections of the layer's input are one GEMM, beside that of the queries."""

    def __init__(self, build: Build, spec: IndexerSpec, query_rank: int, layer: int) -> None:
        super().__init__(build, spec, query_rank, layer)
        self.weight = build.weights.plain([self.key_part, self.logit_part, self.gate_part], build.shapes.hidden)
        self.keys_and_queries = build.pick(pooled_prologue)
        self.keys_alone = build.pick(pooled_keys)

    def write_keys(self, x: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        self.keys_alone(x, self.weight, *self._pooling(batch, kv_cache))

    def forward(self, x: Tensor, latent: Operand, batch: Batch, kv_cache: KvCache) -> tuple[Tensor, Tensor]:
        pooling = self._pooling(batch, kv_cache)
        return self.keys_and_queries(x, self.weight, *pooling, self.query_projection(latent), self.may_fork(x))


class SplitPrologue(PooledPrologue):
    """The control: a GEMM for each projection, on one stream."""

    def __init__(self, build: Build, spec: IndexerSpec, query_rank: int, layer: int) -> None:
        super().__init__(build, spec, query_rank, layer)
        self.key = build.weights.plain([self.key_part], build.shapes.hidden)
        self.logits = build.weights.plain([self.logit_part], build.shapes.hidden)
        self.gates = build.weights.plain([self.gate_part], build.shapes.hidden)
        self.linear = build.pick(linear)
        self.store = build.pick(store_pooled)
        self.encode_queries = build.pick(pooled_queries)

    def write_keys(self, x: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        with stage("prologue"):
            keys = self.linear(x, None, self.key, None, torch.float32)
            logits = self.linear(x, None, self.logits, None, torch.float32)
            self.store(torch.cat([keys, logits], dim=1), *self._pooling(batch, kv_cache))

    def forward(self, x: Tensor, latent: Operand, batch: Batch, kv_cache: KvCache) -> tuple[Tensor, Tensor]:
        self.write_keys(x, batch, kv_cache)
        with stage("prologue"):
            queries = self.linear(*latent, self.query.weight, self.query.scale, x.dtype)
            gates = self.linear(x, None, self.gates, None, torch.float32)
            return self.encode_queries(queries, gates, kv_cache.index[self.layer], self.encoding)


class PooledIndexer(BaseIndexer):
    """Selects the tokens of each row's best full pools, `top_k` in all, and those of its open pool.

    A request's rows must form a chain, since it has only one open pool.
    """

    prologue: PooledPrologue

    def __init__(self, build: Build, spec: IndexerSpec, query_rank: int, layer: int) -> None:
        kind = FusedPrologue if build.variant.fused else SplitPrologue
        super().__init__(build, spec, layer, kind(build, spec, query_rank, layer))
        self.pool = spec.pool
        self.select = build.pick(select_pooled)

    def write_keys(self, x: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        self.prologue.write_keys(x, batch, kv_cache)

    def run_prologue(self, x: Tensor, latent: Operand, batch: Batch, kv_cache: KvCache) -> tuple[Tensor, Tensor]:
        return self.prologue(x, latent, batch, kv_cache)

    def select_best(self, kv_cache: KvCache, batch: Batch, queries: Tensor, gates: Tensor) -> Tensor:
        cache = kv_cache.index[self.layer]
        visible = arguments.VisiblePrefixes(batch.page_table, batch.requests, batch.prefix_lens)
        bounds = arguments.Bounds(batch.max_seq_len, batch.max_query_len)
        return self.select(queries, gates, cache, visible, kv_cache.scratch, bounds, self.top_k, self.pool)
