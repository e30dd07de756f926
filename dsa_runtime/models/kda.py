"""The recurrent layer of GLM-5.3-Flash."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.kernels.kda import layer_directory
from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.ops.kda import kda, replay
from dsa_runtime.ops.linear import per_head


class Kda(nn.Module):
    """Rows that may be rejected leave the state as it is, and only record their inputs for `Replay`."""

    def __init__(self, build: Build, layer: int) -> None:
        super().__init__()
        s, weights, name = build.shapes, build.weights, build.layer(layer, "self_attn")
        assert s.kda is not None
        heads, dim, width = s.kda.heads, s.kda.dim, s.kda.heads * s.kda.dim
        self.layer, self.floor, self.eps, self.sizes = layer, s.kda.floor, s.eps, [3 * width, 2 * dim, heads]
        parts = {"q": width, "k": width, "v": width, "f_a": dim, "g_a": dim, "b": heads}
        self.down = Linear(build, [(f"{name}.{part}_proj.weight", rows) for part, rows in parts.items()], s.hidden)
        self.up = weights.plain([(f"{name}.{part}_b_proj.weight", width) for part in "fg"], dim).view(2, width, dim)
        self.taps = weights.small([f"{name}.{part}_conv1d.weight" for part in "qkv"], (width, 1, s.kda.taps))[:, 0]
        self.log_rate, self.bias = weights.vector(f"{name}.A_log", heads), weights.vector(f"{name}.dt_bias", width)
        self.gain = weights.vector(f"{name}.o_norm.weight", dim)
        self.out = Linear(build, [(f"{name}.o_proj.weight", s.hidden)], width)
        self.kda, self.per_head = build.pick(kda), build.pick(per_head)

    def forward(
        self, x: Tensor, made: Operand | None, batch: Batch, kv_cache: KvCache, selection: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """As `Attention`, but the selection only passes through."""
        own, (mixed, low, strength) = kv_cache.recurrent[self.layer], self.down(x, made).split(self.sizes, dim=1)
        forget, gate = self.per_head(low.unflatten(1, (2, -1)), self.up.mT).unbind(1)
        read = self.kda(
            mixed, forget, strength, gate, None if batch.committed else own.records, own.history.live, own.state.live,
            self.taps, self.log_rate, self.bias, self.gain, self.floor, self.eps, batch.row_starts, batch.requests,
            batch.slots, batch.max_query_len,
        )  # fmt: skip
        return self.out(read), selection


class Replay:
    """Advances all layers' states by the accepted rows of the last batch, which was not committed."""

    def __init__(self, build: Build, layers: Sequence[Kda], kv_cache: KvCache) -> None:
        owned = [(kv_cache.recurrent[layer.layer], layer) for layer in layers]
        rows = [(r.records, r.history.live, r.state.live, k.taps, k.log_rate, k.bias) for r, k in owned]
        self.columns: list[Any] = [list(column) for column in zip(*rows, strict=True)]
        addresses = torch.tensor(layer_directory(*self.columns))
        self.directory = build.weights.ledger.empty("plane directory", addresses.shape, addresses.dtype).copy_(
            addresses
        )
        self.floor, self.replay = layers[0].floor, build.pick(replay)

    def __call__(self, accepted: Batch) -> None:
        rows = accepted.row_starts, accepted.requests, accepted.slots, accepted.max_query_len
        self.replay(*self.columns, self.directory, self.floor, *rows)  # type: ignore[call-arg]
