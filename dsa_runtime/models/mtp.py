"""The multi-token prediction layer: from the state at position i and token i + 1, a state that predicts token i + 2."""

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.config.layers import LayerSpec
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.layer import DecoderLayer
from dsa_runtime.models.parts import Build, Linear, Norm, SublayerInput
from dsa_runtime.models.residual import PlainEnds
from dsa_runtime.models.selection import Selection
from dsa_runtime.ops.rowwise import rms_norm


class Mtp(nn.Module):
    """A decoder layer with its own indexer and caches. It shares the model's embedding and head."""

    def __init__(self, build: Build, spec: LayerSpec, rope_table: Tensor, embedding: nn.Module) -> None:
        super().__init__()
        hidden = build.shapes.hidden
        name = build.layer_name(spec.number)
        self.embedding = embedding
        self.communicator = build.communicator
        self.eps = build.shapes.eps
        self.token_gain = build.weights.vector(f"{name}.enorm.weight", hidden)
        self.state_gain = build.weights.vector(f"{name}.hnorm.weight", hidden)
        columns = build.shapes.mtp.projection_columns
        self.projection = Linear(build, [(f"{name}.eh_proj.weight", hidden)], len(columns))
        # This rank's columns of the projection may lie in either of its two inputs, or in both.
        self.token_columns = slice(min(columns.start, hidden), min(columns.stop, hidden))
        self.state_columns = slice(max(columns.start - hidden, 0), max(columns.stop - hidden, 0))
        self.layer = DecoderLayer(build, spec, rope_table)
        self.residual = PlainEnds(build, f"{name}.shared_head.norm", self.eps)
        self.norm = build.pick(rms_norm)

    def merge(self, tokens: Tensor, states: Tensor) -> Tensor:
        """The layer's input, from normalized states and the tokens that follow them."""
        embedded = self.communicator.all_reduce(self.embedding(tokens))
        # A rank normalizes only the inputs in which it has columns.
        parts = []
        if self.token_columns.start < self.token_columns.stop:
            parts.append(self.norm(embedded, self.token_gain, self.eps)[:, self.token_columns])
        if self.state_columns.start < self.state_columns.stop:
            parts.append(self.norm(states, self.state_gain, self.eps)[:, self.state_columns])
        inputs = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim=1)
        return self.communicator.all_reduce(self.projection(inputs))

    def write_keys(self, merged: Tensor, batch: Batch, kv_cache: KvCache) -> None:
        """Write the rows' keys alone. A row from which nothing is drafted needs no more, since no layer follows."""
        attention = self.layer.attention
        assert isinstance(attention, Attention)
        normed = self._normalize(merged)
        attention.write_keys(normed.hidden, normed.quantized, batch, kv_cache)

    def forward(
        self, merged: Tensor, batch: Batch, kv_cache: KvCache, selection: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Normalized states, and the selection that they used. Without one, the layer's own indexer makes it."""
        given = None if selection is None else Selection(selection)
        share, residual, used = self.layer(self._normalize(merged), batch, kv_cache, given)
        return self.residual.end(share, residual).hidden, used.slots

    def _normalize(self, merged: Tensor) -> SublayerInput:
        """The attention's input. Every rank has the whole of `merged`, so there is nothing to sum."""
        norm = self.layer.attention_norm
        assert isinstance(norm, Norm)
        hidden, quantized = norm(merged)
        return SublayerInput(hidden, quantized, merged)
