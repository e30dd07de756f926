"""The indexer of GLM-5.2 and DeepSeek-V3.2, which has a key for each token, under RoPE."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.config.layers import IndexerSpec
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.kernels import arguments
from dsa_runtime.memory.paging import RESERVED_SLOT
from dsa_runtime.models.indexer_base import INDEXER_FORMAT, BaseIndexer, BasePrologue, visible_keys
from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.ops.indexer import hadamard_matrix, key_norm, prologue, prologue_keys, store_index, transform
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.rowwise import quantize, rope
from dsa_runtime.ops.selection import select


class Prologue(BasePrologue, ABC):
    """Calling it writes the keys to the layer's index `cache`, and returns the queries and the gates."""

    def __init__(self, build: Build, spec: IndexerSpec, query_rank: int, layer: int, rope_table: Tensor) -> None:
        super().__init__(build, spec, query_rank, layer)
        self.table = rope_table
        self.interleaved = spec.interleaved

    @abstractmethod
    def write_keys(self, x: Tensor, batch: Batch, cache: Tensor) -> None: ...


class FusedPrologue(Prologue):
    """The prologue as one op. That is two kernels for a few rows, and for more up to four, on two streams."""

    def __init__(self, build: Build, spec: IndexerSpec, query_rank: int, layer: int, rope_table: Tensor) -> None:
        super().__init__(build, spec, query_rank, layer, rope_table)
        self.key_gates = build.weights.plain([self.key_part, self.gate_part], build.shapes.hidden)
        self.key_weights = arguments.KeyWeights(self.key_gates, self.gain, self.shift)
        self.keys_and_queries = build.pick(prologue)
        self.keys_alone = build.pick(prologue_keys)

    def write_keys(self, x: Tensor, batch: Batch, cache: Tensor) -> None:
        angles = arguments.Rope(self.table, batch.positions)
        self.keys_alone(x, self.key_weights, angles, _target(batch, cache), self.interleaved, self.encoding)

    def forward(self, x: Tensor, latent: Operand, batch: Batch, cache: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys_and_queries(
            x,
            self.key_weights,
            arguments.Rope(self.table, batch.positions),
            _target(batch, cache),
            self.interleaved,
            self.encoding,
            self.query_projection(latent),
            self.may_fork(x),
        )


class SplitPrologue(Prologue):
    """The control: the same arithmetic and roundings, with a kernel for each operation, on one stream."""

    def __init__(self, build: Build, spec: IndexerSpec, query_rank: int, layer: int, rope_table: Tensor) -> None:
        super().__init__(build, spec, query_rank, layer, rope_table)
        self.key = Linear(build, [self.key_part], build.shapes.hidden, INDEXER_FORMAT)
        self.gates = build.weights.plain([self.gate_part], build.shapes.hidden)
        self.hadamard_matrix = None
        if self.encoding.hadamard:
            self.hadamard_matrix = build.weights.ledger.empty("weights", (spec.dim, spec.dim), torch.float32)
            self.hadamard_matrix.copy_(hadamard_matrix(spec.dim, torch.device("cpu")))
        self.linear = build.pick(linear)
        self.rope = build.pick(rope)
        self.norm = build.pick(key_norm)
        self.transform = build.pick(transform)
        self.quantize = build.pick(quantize)
        self.store = build.pick(store_index)

    def write_keys(self, x: Tensor, batch: Batch, cache: Tensor) -> None:
        with stage("prologue"):
            # x stays unquantized, as it does in the fused GEMM.
            keys = self.linear(x, None, self.key.weight, self.key.scale, torch.float32)
            keys = self.norm(keys, self.gain, self.shift)
            keys, scales = self._encode(keys[:, None], batch, cache)
            self.store(keys, scales, _target(batch, cache))

    def forward(self, x: Tensor, latent: Operand, batch: Batch, cache: Tensor) -> tuple[Tensor, Tensor]:
        self.write_keys(x, batch, cache)
        with stage("prologue"):
            shape = x.shape[0], self.gates.shape[0], self.gain.shape[0]  # rows, heads, dim
            projected = self.linear(*latent, self.query.weight, self.query.scale, x.dtype)
            queries, scales = self._encode(projected.float().view(shape), batch, cache)
            gates = self.linear(x, None, self.gates, None, torch.float32) * projected.shape[1] ** -0.5
            if scales is not None:
                gates = gates * scales.view_as(gates)
            return queries.view(shape), gates

    def _encode(self, vectors: Tensor, batch: Batch, cache: Tensor) -> Operand:
        """Rotate keys or queries [rows, heads, dim], and give them the cache's type: [rows * heads, dim]."""
        vectors = self.rope(vectors, self.table, batch.positions, self.interleaved).flatten(0, 1)
        if self.hadamard_matrix is not None:
            vectors = self.transform(vectors, self.hadamard_matrix)
        if cache.dtype == torch.uint8:
            return self.quantize(vectors, self.encoding.ue8m0)
        return vectors.to(cache.dtype), None


class Indexer(BaseIndexer):
    """Selects each row's `top_k` best tokens."""

    prologue: Prologue

    def __init__(self, build: Build, spec: IndexerSpec, query_rank: int, layer: int, rope_table: Tensor) -> None:
        kind = FusedPrologue if build.variant.fused else SplitPrologue
        super().__init__(build, spec, layer, kind(build, spec, query_rank, layer, rope_table))
        self.select = build.pick(select)

    def write_keys(self, x: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        self.prologue.write_keys(x, batch, kv_cache.index[self.layer])

    def run_prologue(self, x: Tensor, latent: Operand, batch: Batch, kv_cache: KvCache) -> tuple[Tensor, Tensor]:
        return self.prologue(x, latent, batch, kv_cache.index[self.layer])

    def select_best(self, kv_cache: KvCache, batch: Batch, queries: Tensor, gates: Tensor) -> Tensor:
        cache = kv_cache.index[self.layer]
        bounds = arguments.Bounds(batch.max_seq_len, batch.max_query_len)
        return self.select(queries, gates, cache, visible_keys(batch), kv_cache.scratch, bounds, self.top_k)


def _target(batch: Batch, cache: Tensor) -> arguments.CacheTarget:
    return arguments.CacheTarget(batch.slots, cache, RESERVED_SLOT)
