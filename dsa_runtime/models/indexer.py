"""The indexer, which writes each token's index key and picks the keys that a row attends to."""

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.memory.paging import RESERVED_SLOT
from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.ops.indexer import hadamard_matrix, key_norm, prologue, prologue_keys, store_index, transform
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.rowwise import quantize, rope
from dsa_runtime.ops.selection import select, select_all


class _Prologue(nn.Module):
    """What the fused and the split prologue have in common."""

    def __init__(self, build: Build, name: str) -> None:
        super().__init__()
        s = build.shapes
        self.query = Linear(build, [(f"{name}.wq_b.weight", s.index_heads * s.index_dim)], s.query_rank)
        self.gain = build.weights.vector(f"{name}.k_norm.weight", s.index_dim)
        self.shift = build.weights.vector(f"{name}.k_norm.bias", s.index_dim)
        self.interleaved = s.index_interleaved
        self.key_rows = f"{name}.wk.weight", s.index_dim
        self.gate_rows = f"{name}.weights_proj.weight", s.index_heads


class FusedPrologue(_Prologue):
    """Two kernels for a few rows. More take up to four, on two streams."""

    def __init__(self, build: Build, name: str, table: Tensor) -> None:
        super().__init__(build, name)
        variant = build.variant
        self.key_gates = build.weights.plain([self.key_rows, self.gate_rows], build.shapes.hidden)
        self.table, self.two_streams = table, variant.two_streams
        self.form = variant.hadamard, variant.ue8m0
        self.both_sides, self.key_side = build.pick(prologue), build.pick(prologue_keys)

    def write_keys(self, x: Tensor, batch: Batch, cache: Tensor) -> None:
        self.key_side(
            x, self.key_gates, self.gain, self.shift, self.table, batch.positions, batch.slots, cache, RESERVED_SLOT,
            self.interleaved, *self.form,
        )  # fmt: skip

    def forward(self, x: Tensor, latent: Operand, batch: Batch, cache: Tensor) -> tuple[Tensor, Tensor]:
        return self.both_sides(
            x, self.key_gates, self.gain, self.shift, self.table, batch.positions, batch.slots, cache, RESERVED_SLOT,
            self.interleaved, *self.form, *latent, self.query.weight, self.query.scale, self.two_streams,
        )  # fmt: skip


class SplitPrologue(_Prologue):
    """The control: the same arithmetic and roundings, a kernel for each step, on one stream."""

    def __init__(self, build: Build, name: str, table: Tensor) -> None:
        super().__init__(build, name)
        s = build.shapes
        self.key = Linear(build, [self.key_rows], s.hidden)
        self.gates = build.weights.plain([self.gate_rows], s.hidden)
        self.table, self.ue8m0 = table, build.variant.ue8m0
        self.hadamard = None
        if build.variant.hadamard:
            self.hadamard = build.weights.ledger.empty("weights", (s.index_dim, s.index_dim), torch.float32)
            self.hadamard.copy_(hadamard_matrix(s.index_dim, torch.device("cpu")))
        self.linear, self.rope = build.pick(linear), build.pick(rope)
        self.norm, self.transform = build.pick(key_norm), build.pick(transform)
        self.quantize, self.store = build.pick(quantize), build.pick(store_index)

    def _encode(self, x: Tensor, batch: Batch, cache: Tensor) -> Operand:
        x = self.rope(x, self.table, batch.positions, self.interleaved).flatten(0, 1)
        if self.hadamard is not None:
            x = self.transform(x, self.hadamard)
        return self.quantize(x, self.ue8m0) if cache.dtype == torch.uint8 else (x.to(cache.dtype), None)

    def write_keys(self, x: Tensor, batch: Batch, cache: Tensor) -> None:
        with stage("prologue"):
            # x stays unquantized, as it does in the fused GEMM.
            keys = self.linear(x, None, self.key.weight, self.key.scale, torch.float32)
            keys = self.norm(keys, self.gain, self.shift)
            self.store(*self._encode(keys[:, None], batch, cache), batch.slots, cache, RESERVED_SLOT)

    def forward(self, x: Tensor, latent: Operand, batch: Batch, cache: Tensor) -> tuple[Tensor, Tensor]:
        self.write_keys(x, batch, cache)
        with stage("prologue"):
            shape = x.shape[0], self.gates.shape[0], self.gain.shape[0]
            raw = self.linear(*latent, self.query.weight, self.query.scale, x.dtype)
            queries, scales = self._encode(raw.float().view(shape), batch, cache)
            gates = self.linear(x, None, self.gates, None, torch.float32) * raw.shape[1] ** -0.5
            return queries.view(shape), gates if scales is None else gates * scales.view_as(gates)


class Indexer(nn.Module):
    def __init__(self, build: Build, layer: int, table: Tensor) -> None:
        super().__init__()
        self.layer, variant, name = layer, build.variant, build.layer(layer, "self_attn.indexer")
        self.prologue = FusedPrologue(build, name, table) if variant.fused else SplitPrologue(build, name, table)
        self.k = build.shapes.index_topk
        self.unscored = self.k if variant.shortcut else 0  # the longest context that needs no scores
        self.select, self.select_all = build.pick(select), build.pick(select_all)

    def write_keys(self, x: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        self.prologue.write_keys(x, batch, kv_cache.index[self.layer])

    def forward(self, x: Tensor, latent: Tensor, made: Operand | None, batch: Batch, kv_cache: KvCache) -> Tensor:
        """Slots [rows, index_topk] from the layer's input and its query latent, of which `made` is an operand."""
        cache, sight = (
            kv_cache.index[self.layer],
            (batch.page_table, batch.requests, batch.prefix_lens, batch.ancestors),
        )
        if batch.max_seq_len <= self.unscored:
            self.prologue.write_keys(x, batch, cache)
            kv_cache.written("index", self.layer)
            return self.select_all(*sight, self.k)
        queries, gates = self.prologue(x, self.prologue.query.operand(latent, made), batch, cache)
        kv_cache.written("index", self.layer)
        return self.select(
            queries, gates, cache, *sight, kv_cache.scratch, batch.max_seq_len, batch.max_query_len, self.k
        )
