"""The decoder, which is the same for every architecture: they differ only in their layer specs."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.errors import blame
from dsa_runtime.models.dspark import DSpark
from dsa_runtime.models.kda import Kda
from dsa_runtime.models.layer import DecoderLayer
from dsa_runtime.models.mtp import Mtp
from dsa_runtime.models.parts import Build, Embedding, Head
from dsa_runtime.models.residual import residual_ends
from dsa_runtime.models.rope import rope_table
from dsa_runtime.weights.shards import HEAD, MTP_PLACE


class Decoder(nn.Module):
    """One rank's share of a model, for contexts of up to `positions` tokens.

    It also holds the drafter's module, so that all weights are built, sized and audited together. It never runs that.
    """

    def __init__(self, build: Build, positions: int) -> None:
        super().__init__()
        shapes = build.shapes
        weights = build.weights
        self.hidden = shapes.hidden
        self.taps = shapes.tapped_layers
        self.communicator = build.communicator

        table = rope_table(weights.ledger, shapes, positions)
        embedding = weights.plain([(shapes.storage.embedding_name, shapes.vocab)], shapes.hidden)
        self.embedding = Embedding(build, embedding)
        self.layers = nn.ModuleList(DecoderLayer(build, spec, table) for spec in shapes.layer_specs)
        self.recurrences = [module for module in self.layers.modules() if isinstance(module, Kda)]
        self.residual = residual_ends(build, shapes.residual, f"{shapes.storage.prefix}.norm")
        head = embedding if shapes.storage.tied_head else weights.plain([(HEAD, shapes.vocab)], shapes.hidden)
        self.head = Head(build, head)

        drafting = build.for_drafter()
        with blame(MTP_PLACE):
            self.mtp = None if shapes.mtp_spec is None else Mtp(drafting, shapes.mtp_spec, table, self.embedding)
        self.dspark = None if shapes.drafter is None else DSpark(drafting, shapes.drafter, self.embedding)

    def forward(self, batch: Batch, kv_cache: KvCache) -> Tensor:
        """Write the rows' keys to the caches, and return their normalized final states [rows, hidden].

        The outputs of the layers in `taps` follow as further columns.
        """
        share = self.embedding(batch.tokens)
        residual = self.residual.begin(share)
        selection = None
        tapped = []
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, DecoderLayer)
            normed = layer.attention_norm.of_sum(share, residual)
            if number - 1 in self.taps:  # a layer's output is whole only after the next one's norm
                tapped.append(normed.residual)
            if layer.has_indexer:
                selection = None
            share, residual, selection = layer(normed, batch, kv_cache, selection)
        final = self.residual.end(share, residual)
        if len(self.layers) - 1 in self.taps:
            tapped.append(final.residual)
        return torch.cat([final.hidden, *tapped], dim=1) if tapped else final.hidden

    def logits(self, states: Tensor) -> Tensor:
        """Float32 [rows, vocab], from what `forward` returned."""
        return self.communicator.gather_logits(self.head(states[:, : self.hidden].contiguous()))

    @contextmanager
    def abridged(self) -> Iterator[None]:
        """Leave out the layers that are like earlier ones meanwhile. A pass then only shows which kernels it needs."""
        layers = self.layers
        taps = self.taps
        first_of_kind: dict[Hashable, int] = {}
        for number, layer in enumerate(layers):
            first_of_kind.setdefault(_kind_of(layer), number)
        kept = sorted({*first_of_kind.values(), *taps})
        self.layers = nn.ModuleList(layers[number] for number in kept)
        self.taps = tuple(map(kept.index, taps))
        try:
            yield
        finally:
            self.layers = layers
            self.taps = taps


def _kind_of(layer: nn.Module) -> Hashable:
    """The shapes and types of a layer's tensors, by which its kernels are chosen."""
    attributes = tree_leaves([vars(module) for module in layer.modules()])
    return tuple((value.shape, value.dtype) for value in attributes if isinstance(value, Tensor))
