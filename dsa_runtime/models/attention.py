"""Sparse multi-head latent attention."""

from functools import partial

from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.config.layers import MlaSpec, PooledIndexerSpec
from dsa_runtime.kernels import arguments
from dsa_runtime.memory.paging import RESERVED_SLOT
from dsa_runtime.models.fusion import FusedInputs, choose_fusion
from dsa_runtime.models.indexer import Indexer
from dsa_runtime.models.parts import Build, Linear, Norm, Operand
from dsa_runtime.models.pooled import PooledIndexer
from dsa_runtime.models.selection import Selection, choose_key_sharing
from dsa_runtime.ops.attention import attend, store_latent
from dsa_runtime.ops.dense_chunk import attend_with_dense_chunk
from dsa_runtime.ops.linear import absorb, per_head, per_head_fp8
from dsa_runtime.ops.unions import attend_unions


class Attention(nn.Module):
    """MLA over the keys that an indexer selects.

    It has the absorbed form: `kv_b_proj` is applied to queries and outputs, so keys and values stay latent.
    """

    def __init__(self, build: Build, spec: MlaSpec, layer: int, rope_table: Tensor) -> None:
        super().__init__()
        hidden = build.shapes.hidden
        name = f"{build.layer_name(layer)}.self_attn"
        self.spec = spec
        self.layer = layer
        self.table = rope_table
        self.interleaved = spec.interleaved
        self.scale = spec.softmax_scale
        self.eps = build.shapes.eps

        query_down = f"{name}.q_a_proj.weight", spec.query_rank
        key_value_down = f"{name}.kv_a_proj_with_mqa.weight", spec.latent + spec.rope
        self.down = Linear(build, [query_down, key_value_down], hidden)
        self.query_norm = Norm(build, f"{name}.q_a_layernorm", spec.query_rank, self.eps, build.input_format)
        self.latent_gain = build.weights.vector(f"{name}.kv_a_layernorm.weight", spec.latent)
        self.query = Linear(build, [(f"{name}.q_b_proj.weight", spec.heads * (spec.nope + spec.rope))], spec.query_rank)
        # A head's rows straddle the FP8 blocks, so this matrix is dequantized before it is split.
        up = build.weights.plain([(f"{name}.kv_b_proj.weight", spec.heads * (spec.nope + spec.value))], spec.latent)
        self.up = up.view(spec.heads, spec.nope + spec.value, spec.latent)
        self.out = Linear(build, [(f"{name}.o_proj.weight", hidden)], spec.heads * spec.value)
        self.indexer = _build_indexer(build, spec, layer, rope_table)

        self.absorb = build.pick(absorb)
        self.per_head = build.pick(per_head)
        self.per_head_fp8 = build.pick(per_head_fp8)
        self.store = build.pick(store_latent)
        self.attend = build.pick(attend)
        self.attend_unions = build.pick(attend_unions)
        self.attend_with_dense_chunk = build.pick(attend_with_dense_chunk)
        self.key_sharing = choose_key_sharing(build, spec, self.up, self.out)
        self.fusion = choose_fusion(build, spec, self.query, self.out, self._mla_weights)

    @property
    def may_go_dense(self) -> bool:
        """Whether it can attend to a dense chunk."""
        return self.key_sharing is not None and self.key_sharing.choose_dense_chunk is not None

    def forward(
        self, x: Tensor, quantized: Operand | None, batch: Batch, kv_cache: KvCache, selection: Selection | None
    ) -> tuple[Tensor, Selection]:
        """Returns a share of the output, and the selection that it used. Without one, the layer's indexer makes it."""
        cache = kv_cache.latent[self.layer]
        if self.fusion is not None and x.shape[0] <= self.fusion.most_rows(batch, cache):
            return self._forward_fused(x, quantized, batch, kv_cache, selection)
        query_latent, quantized_latent = self.query_norm(self._write_latent(x, quantized, batch, kv_cache))
        kv_cache.written("latent", self.layer)
        if selection is None:
            assert self.indexer is not None
            slots = self.indexer(x, query_latent, quantized_latent, batch, kv_cache)
            selection = Selection(slots) if self.key_sharing is None else self.key_sharing(slots, batch, cache)
        attend = partial(self._attend, query_latent, quantized_latent, batch, cache, selection)
        return kv_cache.during(self.layer, attend), selection

    def write_keys(self, x: Tensor, quantized: Operand | None, batch: Batch, kv_cache: KvCache) -> None:
        """The cache writes of `forward` alone."""
        self._write_latent(x, quantized, batch, kv_cache)
        if self.indexer is not None:
            self.indexer.write_keys(x, batch, kv_cache)

    def absorbed(self, queries: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """From queries [rows, heads, nope + rope], their parts in the latent space and under RoPE."""
        key_up = self.up[:, : self.spec.nope]
        return self.absorb(queries, key_up, self.table, batch.positions, self.interleaved)

    def _mla_weights(self) -> arguments.MlaWeights:
        norms = self.query_norm.gain, self.latent_gain, self.eps
        return arguments.MlaWeights(*norms, self.query.weight, self.query.scale, self.up)

    def _forward_fused(
        self, x: Tensor, quantized: Operand | None, batch: Batch, kv_cache: KvCache, selection: Selection | None
    ) -> tuple[Tensor, Selection]:
        """`forward` in fewer kernels. The indexer needs the query latent earlier, so that is then normalized twice."""
        assert self.fusion is not None
        raw = self.down(x, quantized)
        if selection is None:
            assert self.indexer is not None
            query_latent, quantized_latent = self.query_norm(raw[:, : self.spec.query_rank])
            selection = Selection(self.indexer(x, query_latent, quantized_latent, batch, kv_cache))
        angles = arguments.Rope(self.table, batch.positions)
        target = arguments.CacheTarget(batch.slots, kv_cache.latent[self.layer], RESERVED_SLOT)
        inputs = FusedInputs(raw, self._mla_weights(), angles, target, selection.slots, self.scale, self.interleaved)
        return self.fusion(inputs, self.out), selection

    def _attend(
        self, query_latent: Tensor, quantized: Operand | None, batch: Batch, cache: Tensor, selection: Selection
    ) -> Tensor:
        spec = self.spec
        queries = self.query(query_latent, quantized).view(-1, spec.heads, spec.nope + spec.rope)
        choice = selection.dense_choice
        if choice is not None and self.may_go_dense:  # a layer with other weight formats may have made the selection
            angles = arguments.Rope(self.table, batch.positions)
            keys = arguments.SelectedKeys(cache, selection.slots), choice.unions, choice.chunk
            values = self.attend_with_dense_chunk(queries, self.up, angles, *keys, self.scale, self.interleaved)
            return self.out.of_operand(values)
        absorbed, rotated = self.absorbed(queries, batch)
        if selection.unions is None:
            latents = self.attend(absorbed, rotated, cache, selection.slots, self.scale)
        else:
            latents = self.attend_unions(absorbed, rotated, cache, selection.slots, selection.unions, self.scale)
        value_up = self.up[:, spec.nope :].mT
        if self.out.operand.takes_fp8:
            return self.out.of_operand(self.per_head_fp8(latents, value_up))
        return self.out(self.per_head(latents, value_up).flatten(1))

    def _write_latent(self, x: Tensor, quantized: Operand | None, batch: Batch, kv_cache: KvCache) -> Tensor:
        """Store the rows in the latent cache. Returns the query latent, which comes out of the same GEMM."""
        spec = self.spec
        query_latent, key_value = self.down(x, quantized).split([spec.query_rank, spec.latent + spec.rope], dim=1)
        norm = arguments.Norm(self.latent_gain, self.eps)
        angles = arguments.Rope(self.table, batch.positions)
        target = arguments.CacheTarget(batch.slots, kv_cache.latent[self.layer], RESERVED_SLOT)
        self.store(key_value, norm, angles, target, self.interleaved)
        return query_latent


def _build_indexer(build: Build, spec: MlaSpec, layer: int, rope_table: Tensor) -> Indexer | PooledIndexer | None:
    if spec.indexer is None:
        return None
    if isinstance(spec.indexer, PooledIndexerSpec):
        return PooledIndexer(build, spec.indexer, spec.query_rank, layer)
    return Indexer(build, spec.indexer, spec.query_rank, layer, rope_table)
