"""The indexer of GLM-5.3-Flash, which scores pools of tokens and has no RoPE."""

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.pools import Pools
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.memory.layout import RESERVED_SLOT
from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.pooled import pooled_queries, select_pooled, store_pooled
from dsa_runtime.ops.selection import select_all


class PooledIndexer(nn.Module):
    """It is called like `Indexer`. Fused, its three projections of the layer's input are one GEMM."""

    def __init__(self, build: Build, layer: int) -> None:
        super().__init__()
        s, weights, variant, name = build.shapes, build.weights, build.variant, build.layer(layer, "self_attn.indexer")
        self.layer, self.k, self.size, self.width = layer, s.index_topk, s.index_pool, s.selection_width
        self.query = Linear(build, [(f"{name}.wq_b.weight", s.index_heads * s.index_dim)], s.query_rank)
        parts = [(f"{name}.{part}", s.index_dim) for part in ("wk.weight", "index_kpool_compress_gate")]
        parts.append((f"{name}.weights_proj.weight", s.index_heads))
        together = [parts] if variant.fused else [[part] for part in parts]
        self.projections = [weights.plain(own, s.hidden) for own in together]
        self.gain, self.shift = (weights.vector(f"{name}.k_norm.{part}", s.index_dim) for part in ("weight", "bias"))
        self.places = weights.small([f"{name}.index_kpool_compress_ape"], (s.index_pool, s.index_dim))
        self.form = variant.hadamard, variant.ue8m0
        self.unscored = self.width if variant.shortcut else 0  # the longest context that needs no scores
        self.linear, self.store = linear.pick(variant.tuned), store_pooled.pick(variant.tuned)
        self.queries, self.select = pooled_queries.pick(variant.tuned), select_pooled.pick(variant.tuned)
        self.select_all = select_all.pick(variant.tuned)

    def write_keys(self, x: Tensor, batch: Batch, pools: Pools) -> Tensor:
        """Returns the heads' gates, which come out of the same GEMM."""
        with stage("prologue"):
            both = torch.cat([self.linear(x, None, own, None, torch.float32) for own in self.projections], dim=1)
            self.store(
                both[:, : (end := 2 * len(self.gain))], self.gain, self.shift, self.places,
                pools.open_pools[self.layer].live, batch.row_starts, batch.requests, batch.positions, batch.slots,
                pools.index[self.layer], RESERVED_SLOT, *self.form,
            )  # fmt: skip
        return both[:, end:]

    def forward(self, x: Tensor, latent: Tensor, made: Operand | None, batch: Batch, pools: Pools) -> Tensor:
        gates, cache = self.write_keys(x, batch, pools), pools.index[self.layer]
        sight = batch.page_table, batch.requests, batch.prefix
        if batch.context <= self.unscored:
            return self.select_all(*sight, None, self.width)
        with stage("prologue"):
            queries, gates = self.queries(self.query(latent, made), gates, cache, *self.form)
        return self.select(queries, gates, cache, *sight, self.size, self.k)
