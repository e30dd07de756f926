"""Inputs at GLM-5.2's shapes, and our side of each stage. Every layer has its own weights and caches, so L2 is cold."""

from functools import cached_property

import torch

from dsa_runtime.batch import Batch
from dsa_runtime.config import presets
from dsa_runtime.config.architectures import parse_shapes
from dsa_runtime.kernels.arguments import Bounds
from dsa_runtime.memory.layout import index_parts
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.models.indexer import Indexer
from dsa_runtime.models.indexer_base import visible_keys
from dsa_runtime.models.parts import Build, Variant
from dsa_runtime.models.rope import rope_table
from dsa_runtime.ops.attention import attend
from dsa_runtime.ops.rowwise import quantize
from dsa_runtime.ops.selection import select, select_all
from dsa_runtime.weights.loader import Weights
from dsa_runtime.weights.random_tensors import RandomTensors
from tests.tensors import BF16, I32, index_cache, latent_cache, tuned_backend

GLM = parse_shapes(presets.CONFIGS["glm-5.2"])
OWNS_INDEXER = tuple(GLM.cached_layers.values())
SCRATCH_BYTES = 256 * 10**6


class Workload:
    """`requests` with `window` rows each, of which the last sees `context` keys. Pages are shuffled.

    `bucket` is the bound on the context that the kernels are given, if that is larger.
    """

    def __init__(self, requests, window, context, indexers=21, heads=8, bucket=None):
        self.rows, self.indexers, self.pages = requests * window, indexers, 1 + requests * -(-context // 64)
        table = torch.randperm(self.pages - 1, dtype=I32).view(requests, -1) + 1
        owners = torch.arange(requests, dtype=I32).repeat_interleave(window)
        positions = torch.arange(context - window, context, dtype=I32).repeat(requests)
        slots = table[owners, positions // 64] * 64 + positions % 64
        starts = torch.arange(0, self.rows + 1, window, dtype=I32)
        self.batch = Batch(
            owners, positions, owners, slots, positions + 1, None, starts, table, bucket or context, window
        )
        self.x = torch.randn(self.rows, GLM.hidden, dtype=BF16)
        # The attention's own query projection needs this operand too, so neither side is charged for it.
        self.latent = quantize.reference(torch.randn(self.rows, GLM.mla.query_rank), False)
        self.queries = torch.randn(self.rows, heads, 576, dtype=BF16)
        self.rope = rope_table(Ledger(self.x.device), GLM, context)

    @cached_property
    def index_caches(self):
        return [index_cache(self.pages) for _ in range(self.indexers)]

    def index_keys(self, cache):
        """The rows' own, as float32."""
        (keys, scales), at = index_parts(cache), (self.batch.slots // 64, self.batch.slots % 64)
        return keys[at].float() * scales[at][:, None]

    def latent_caches(self, layers, fp8=True):
        first = latent_cache(self.pages, fp8)
        return [first, *(first.clone() for _ in range(layers - 1))]

    def build_indexers(self, fused=True):
        weights = Weights(RandomTensors(GLM, self.x.device), Ledger(self.x.device), BF16)
        variant = Variant(
            backend=tuned_backend(), fused=fused, shortcut=True, hadamard=False, ue8m0=False, two_streams=True
        )
        build = Build(GLM, weights, variant)
        indexers = [Indexer(build, GLM.indexer, GLM.mla.query_rank, i, self.rope) for i in range(self.indexers)]
        weights.load()
        return indexers


class Ours:
    """The engine's own modules and ops, with every kernel that it launches for them."""

    def __init__(self, work, fused=True, shortcut=False):
        self.work = work
        self.shortcut = shortcut
        self.backend = tuned_backend()
        self.weights = [indexer.prologue for indexer in work.build_indexers(fused)]
        self.scratch = torch.empty(SCRATCH_BYTES // 4)
        self.queries = work.queries[..., :512].contiguous(), work.queries[..., 512:].contiguous()

    def prologue(self, layer):
        work = self.work
        return self.weights[layer](work.x, work.latent, work.batch, work.index_caches[layer])

    def select(self, layer, queries, gates):
        batch = self.work.batch
        visible = visible_keys(batch)
        if self.shortcut:
            return select_all.pick(self.backend)(visible, GLM.indexer.top_k)
        cache = self.work.index_caches[layer]
        bounds = Bounds(batch.max_seq_len, batch.max_query_len)
        return select.pick(self.backend)(queries, gates, cache, visible, self.scratch, bounds, GLM.indexer.top_k)

    def attend(self, cache, selection):
        return attend.pick(self.backend)(*self.queries, cache, selection, GLM.mla.softmax_scale)


def chain(side, caches, owns_indexer=OWNS_INDEXER, keep=False, after=lambda: None):
    """`after` follows each stage."""
    indexer, outputs = 0, []
    for cache, owns in zip(caches, owns_indexer, strict=True):
        if owns:
            queries = side.prologue(indexer)
            after()
            selection = side.select(indexer, *queries)
            after()
            indexer += 1
        outputs += [side.attend(cache, selection)] * keep
        after()
    return outputs
