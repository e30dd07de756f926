"""Sparse multi-head latent attention."""

from functools import partial

from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.memory.paging import RESERVED_SLOT
from dsa_runtime.models.indexer import Indexer
from dsa_runtime.models.parts import Build, Linear, Norm, Operand
from dsa_runtime.models.pooled import PooledIndexer
from dsa_runtime.ops.attention import attend, store_latent
from dsa_runtime.ops.linear import absorb, per_head


class Attention(nn.Module):
    """In absorbed form: `kv_b_proj` is applied to queries and outputs, so keys and values stay latent."""

    def __init__(self, build: Build, layer: int, table: Tensor) -> None:
        super().__init__()
        s, weights = build.shapes, build.weights
        name = build.layer(layer, "self_attn")
        self.shapes, self.layer, self.table, self.scale = s, layer, table, s.softmax_scale
        self.interleaved = s.interleaved
        down = [(f"{name}.q_a_proj.weight", s.query_rank), (f"{name}.kv_a_proj_with_mqa.weight", s.latent + s.rope)]
        self.down = Linear(build, down, s.hidden)
        self.query_norm = Norm(build, f"{name}.q_a_layernorm", s.query_rank)
        self.latent_gain = weights.vector(f"{name}.kv_a_layernorm.weight", s.latent)
        self.query = Linear(build, [(f"{name}.q_b_proj.weight", s.heads * (s.nope + s.rope))], s.query_rank)
        # A head's rows straddle the FP8 blocks, so this matrix is dequantized before it is split.
        up = weights.plain([(f"{name}.kv_b_proj.weight", s.heads * (s.nope + s.value))], s.latent)
        self.up = up.view(s.heads, s.nope + s.value, s.latent)
        self.out = Linear(build, [(f"{name}.o_proj.weight", s.hidden)], s.heads * s.value)
        self.indexer: Indexer | PooledIndexer | None = None
        if s.cached_layers[layer]:
            self.indexer = Indexer(build, layer, table) if s.kda is None else PooledIndexer(build, layer)
        self.absorb, self.per_head = build.pick(absorb), build.pick(per_head)
        self.store, self.attend = build.pick(store_latent), build.pick(attend)

    def write_keys(self, x: Tensor, made: Operand | None, batch: Batch, kv_cache: KvCache) -> None:
        """The cache writes of `forward` alone."""
        self._write_latent(x, made, batch, kv_cache)
        if self.indexer is not None:
            self.indexer.write_keys(x, batch, kv_cache)

    def forward(
        self, x: Tensor, made: Operand | None, batch: Batch, kv_cache: KvCache, selection: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the selection that it used. Without one, the layer's own indexer makes it."""
        query_latent, operand = self.query_norm(self._write_latent(x, made, batch, kv_cache))
        kv_cache.written("latent", self.layer)
        if selection is None:
            assert self.indexer is not None
            selection = self.indexer(x, query_latent, operand, batch, kv_cache)
        attend = partial(self._attend, query_latent, operand, batch, kv_cache.latent[self.layer], selection)
        return kv_cache.during(self.layer, attend), selection

    def absorbed(self, queries: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.absorb(queries, self.up[:, : self.shapes.nope], self.table, batch.positions, self.interleaved)

    def _attend(
        self, query_latent: Tensor, operand: Operand | None, batch: Batch, cache: Tensor, selection: Tensor
    ) -> Tensor:
        s = self.shapes
        absorbed, rotated = self.absorbed(self.query(query_latent, operand).view(-1, s.heads, s.nope + s.rope), batch)
        mixed = self.attend(absorbed, rotated, cache, selection, self.scale)
        return self.out(self.per_head(mixed, self.up[:, s.nope :].mT).flatten(1))

    def _write_latent(self, x: Tensor, made: Operand | None, batch: Batch, kv_cache: KvCache) -> Tensor:
        """Returns the query latent, which comes out of the same GEMM."""
        s = self.shapes
        query_latent, key_value = self.down(x, made).split([s.query_rank, s.latent + s.rope], dim=1)
        self.store(
            key_value, self.latent_gain, s.eps, self.table, batch.positions, batch.slots, kv_cache.latent[self.layer],
            RESERVED_SLOT, self.interleaved,
        )  # fmt: skip
        return query_latent
