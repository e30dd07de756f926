"""The indexer of GLM-5.3-Flash, which scores pools of tokens and has no RoPE."""

from typing import Any

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.memory.paging import RESERVED_SLOT
from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.pooled import pooled_keys, pooled_prologue, pooled_queries, select_pooled, store_pooled
from dsa_runtime.ops.selection import select_all


class _Prologue(nn.Module):
    """What the fused and the split prologue have in common."""

    def __init__(self, build: Build, layer: int) -> None:
        super().__init__()
        s, weights, name = build.shapes, build.weights, build.layer(layer, "self_attn.indexer")
        self.layer, self.form = layer, (build.variant.hadamard, build.variant.ue8m0)
        self.query = Linear(build, [(f"{name}.wq_b.weight", s.index_heads * s.index_dim)], s.query_rank)
        self.gain, self.shift = (weights.vector(f"{name}.k_norm.{part}", s.index_dim) for part in ("weight", "bias"))
        self.places = weights.small([f"{name}.index_kpool_compress_ape"], (s.index_pool, s.index_dim))
        self.parts = [(f"{name}.{part}", s.index_dim) for part in ("wk.weight", "index_kpool_compress_gate")]
        self.parts.append((f"{name}.weights_proj.weight", s.index_heads))

    def _key_side(self, batch: Batch, kv_cache: KvCache) -> tuple[Any, ...]:
        rows = batch.requests, batch.positions, batch.slots, batch.max_query_len
        rings, cache = kv_cache.open_pools[self.layer].live, kv_cache.index[self.layer]
        return self.gain, self.shift, self.places, rings, *rows, cache, RESERVED_SLOT, *self.form


class FusedPrologue(_Prologue):
    """The three projections of the layer's input are one GEMM, which runs beside the queries'."""

    def __init__(self, build: Build, layer: int) -> None:
        super().__init__(build, layer)
        self.weight, variant = build.weights.plain(self.parts, build.shapes.hidden), build.variant
        self.both_sides, self.key_side = build.pick(pooled_prologue), build.pick(pooled_keys)
        self.two_streams = variant.two_streams

    def write_keys(self, x: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        self.key_side(x, self.weight, *self._key_side(batch, kv_cache))

    def forward(self, x: Tensor, latent: Operand, batch: Batch, kv_cache: KvCache) -> tuple[Tensor, Tensor]:
        rest: Any = *self._key_side(batch, kv_cache), *latent, self.query.weight, self.query.scale, self.two_streams
        return self.both_sides(x, self.weight, *rest)


class SplitPrologue(_Prologue):
    """The control: a GEMM for each projection, on one stream."""

    def __init__(self, build: Build, layer: int) -> None:
        super().__init__(build, layer)
        self.key, self.logits, self.gates = (build.weights.plain([part], build.shapes.hidden) for part in self.parts)
        self.linear, self.store, self.queries = build.pick(linear), build.pick(store_pooled), build.pick(pooled_queries)

    def write_keys(self, x: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        with stage("prologue"):
            raw = torch.cat([self.linear(x, None, own, None, torch.float32) for own in (self.key, self.logits)], dim=1)
            self.store(raw, *self._key_side(batch, kv_cache))

    def forward(self, x: Tensor, latent: Operand, batch: Batch, kv_cache: KvCache) -> tuple[Tensor, Tensor]:
        self.write_keys(x, batch, kv_cache)
        with stage("prologue"):
            raw = self.linear(*latent, self.query.weight, self.query.scale, x.dtype)
            gates = self.linear(x, None, self.gates, None, torch.float32)
            return self.queries(raw, gates, kv_cache.index[self.layer], *self.form)


class PooledIndexer(nn.Module):
    """It is called like `Indexer`."""

    def __init__(self, build: Build, layer: int) -> None:
        super().__init__()
        s, variant = build.shapes, build.variant
        self.layer, self.k, self.size, self.width = layer, s.index_topk, s.index_pool, s.selection_width
        self.prologue = FusedPrologue(build, layer) if variant.fused else SplitPrologue(build, layer)
        self.unscored = self.width if variant.shortcut else 0  # the longest context that needs no scores
        self.select, self.select_all = build.pick(select_pooled), build.pick(select_all)

    def write_keys(self, x: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        self.prologue.write_keys(x, batch, kv_cache)

    def forward(self, x: Tensor, latent: Tensor, made: Operand | None, batch: Batch, kv_cache: KvCache) -> Tensor:
        sight = batch.page_table, batch.requests, batch.prefix_lens
        if batch.max_seq_len <= self.unscored:
            self.prologue.write_keys(x, batch, kv_cache)
            return self.select_all(*sight, None, self.width)
        queries, gates = self.prologue(x, self.prologue.query.operand(latent, made), batch, kv_cache)
        bounds = kv_cache.scratch, batch.max_seq_len, batch.max_query_len
        return self.select(queries, gates, kv_cache.index[self.layer], *sight, *bounds, self.k, self.size)
