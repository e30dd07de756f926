"""What every indexer does. indexer.py and pooled.py have the two kinds.

An indexer works in two stages. Its *prologue* writes the rows' index keys, and computes their index queries and a gate
for each head. Then it scores the cached keys, and selects the best. A prologue is either fused, or split into a kernel
for each operation, as a control with the same arithmetic.
"""

from abc import ABC, abstractmethod
from functools import partial

from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.config import quantization
from dsa_runtime.config.layers import IndexerSpec
from dsa_runtime.kernels import arguments
from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.ops.selection import select_all
from dsa_runtime.weights.formats import QUANTIZED

INDEXER_FORMAT = QUANTIZED[quantization.FP8]  # the one quantized format that the indexers' ops take
# With more, the queries' GEMM fills the card by itself. In BF16 it can also make a fork replay on a third stream.
MOST_FORKED_ROWS = 512


def visible_keys(batch: Batch) -> arguments.VisibleKeys:
    return arguments.VisibleKeys(batch.page_table, batch.requests, batch.prefix_lens, batch.ancestors)


class BasePrologue(nn.Module):
    """The weights that all prologues hold alike, and the names of those that they arrange differently."""

    def __init__(self, build: Build, spec: IndexerSpec, query_rank: int, layer: int) -> None:
        super().__init__()
        self.name = f"{build.layer_name(layer)}.self_attn.indexer"
        self.query = Linear(build, [(f"{self.name}.wq_b.weight", spec.heads * spec.dim)], query_rank, INDEXER_FORMAT)
        self.gain = build.weights.vector(f"{self.name}.k_norm.weight", spec.dim)
        self.shift = build.weights.vector(f"{self.name}.k_norm.bias", spec.dim)
        self.key_part = f"{self.name}.wk.weight", spec.dim
        self.gate_part = f"{self.name}.weights_proj.weight", spec.heads
        self.encoding = arguments.IndexFormat(build.variant.hadamard, build.variant.ue8m0)
        self.two_streams = build.variant.two_streams

    def may_fork(self, x: Tensor) -> bool:
        """Whether the keys of these rows may be made on the second stream."""
        if x.shape[0] > MOST_FORKED_ROWS:  # as a branch, so that torch.compile knows the answer
            return False
        return self.two_streams

    def query_projection(self, latent: Operand) -> arguments.QueryProjection:
        """The GEMM that makes the queries, for a fused op."""
        values, scales = latent
        return arguments.QueryProjection(values, scales, self.query.weight, self.query.scale)


class BaseIndexer(nn.Module, ABC):
    """Picks the keys that each row attends to. Where no row sees more than it may pick, it takes all without scores."""

    def __init__(self, build: Build, spec: IndexerSpec, layer: int, prologue: BasePrologue) -> None:
        super().__init__()
        self.layer = layer
        self.prologue = prologue
        self.top_k = spec.top_k
        self.width = spec.selection_width
        self.max_unscored_len = self.width if build.variant.shortcut else 0
        self.select_all = build.pick(select_all)

    def forward(
        self, x: Tensor, query_latent: Tensor, quantized_latent: Operand | None, batch: Batch, kv_cache: KvCache
    ) -> Tensor:
        """The selected slots [rows, selection_width], from the layer's input and its query latent."""
        if batch.max_seq_len <= self.max_unscored_len:
            self.write_keys(x, batch, kv_cache)
            kv_cache.written("index", self.layer)
            return self.select_all(visible_keys(batch), self.width)
        latent = self.prologue.query.operand(query_latent, quantized_latent)
        queries, gates = self.run_prologue(x, latent, batch, kv_cache)
        kv_cache.written("index", self.layer)
        # Verify windows and prompt chunks are scored in tiles of different shapes.
        return batch.by_part(partial(self.select_best, kv_cache), queries, gates)

    @abstractmethod
    def write_keys(self, x: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        """The prologue's cache writes alone."""

    @abstractmethod
    def run_prologue(self, x: Tensor, latent: Operand, batch: Batch, kv_cache: KvCache) -> tuple[Tensor, Tensor]:
        """Write the keys, and return the queries [rows, heads, dim] and the gates [rows, heads]."""

    @abstractmethod
    def select_best(self, kv_cache: KvCache, batch: Batch, queries: Tensor, gates: Tensor) -> Tensor:
        """Score the keys that each row sees, and return the slots of the best."""
