"""Kimi Delta Attention, the recurrence of GLM-5.3-Flash."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.config.layers import KdaSpec
from dsa_runtime.kernels.kda import layer_directory
from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.ops.kda import kda, replay
from dsa_runtime.ops.linear import per_head


class Kda(nn.Module):
    """A short convolution, then a gated delta rule over a state for each request and head.

    Rows that may still be rejected leave the state as it is, and only record their inputs for `Replay`.
    """

    def __init__(self, build: Build, spec: KdaSpec, layer: int) -> None:
        super().__init__()
        weights = build.weights
        hidden = build.shapes.hidden
        name = f"{build.layer_name(layer)}.self_attn"
        width = spec.heads * spec.dim
        self.layer = layer
        self.floor = spec.floor
        self.eps = build.shapes.eps

        # One GEMM gives queries, keys and values, the low-rank forget and output gates, and the write strengths.
        rows = {"q": width, "k": width, "v": width, "f_a": spec.dim, "g_a": spec.dim, "b": spec.heads}
        self.down = Linear(build, [(f"{name}.{part}_proj.weight", count) for part, count in rows.items()], hidden)
        self.down_widths = [3 * width, 2 * spec.dim, spec.heads]
        gates_up = [(f"{name}.f_b_proj.weight", width), (f"{name}.g_b_proj.weight", width)]
        self.up = weights.plain(gates_up, spec.dim).view(2, width, spec.dim)
        convolutions = [f"{name}.{part}_conv1d.weight" for part in ("q", "k", "v")]
        self.taps = weights.small(convolutions, (width, 1, spec.taps))[:, 0]
        self.log_rate = weights.vector(f"{name}.A_log", spec.heads)
        self.bias = weights.vector(f"{name}.dt_bias", width)
        self.gain = weights.vector(f"{name}.o_norm.weight", spec.dim)
        self.out = Linear(build, [(f"{name}.o_proj.weight", hidden)], width)

        self.kda = build.pick(kda)
        self.per_head = build.pick(per_head)

    def forward(
        self, x: Tensor, quantized: Operand | None, batch: Batch, kv_cache: KvCache, selection: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns a share of the output. It is called like `Attention`, but the selection only passes through."""
        recurrence = kv_cache.recurrent[self.layer]
        qkv, low_rank_gates, strength = self.down(x, quantized).split(self.down_widths, dim=1)
        forget, output_gate = self.per_head(low_rank_gates.unflatten(1, (2, -1)), self.up.mT).unbind(1)
        records = None if batch.committed else recurrence.records  # without records, the op advances the state
        readings = self.kda(
            qkv,
            forget,
            strength,
            output_gate,
            records,
            recurrence.history.live,
            recurrence.state.live,
            self.taps,
            self.log_rate,
            self.bias,
            self.gain,
            self.floor,
            self.eps,
            batch.row_starts,
            batch.requests,
            batch.slots,
            batch.max_query_len,
        )
        return self.out(readings), selection


class Replay:
    """Advances all KDA layers' states by the accepted rows of the last batch, which was not committed."""

    def __init__(self, build: Build, layers: Sequence[Kda], kv_cache: KvCache) -> None:
        recurrences = [kv_cache.recurrent[layer.layer] for layer in layers]
        self.by_layer = (
            [recurrence.records for recurrence in recurrences],
            [recurrence.history.live for recurrence in recurrences],
            [recurrence.state.live for recurrence in recurrences],
            [layer.taps for layer in layers],
            [layer.log_rate for layer in layers],
            [layer.bias for layer in layers],
        )
        addresses = torch.tensor(layer_directory(*self.by_layer))
        self.directory = build.weights.ledger.empty("plane directory", addresses.shape, addresses.dtype)
        self.directory.copy_(addresses)
        self.floor = layers[0].floor
        self.replay = build.pick(replay)

    def __call__(self, accepted: Batch) -> None:
        self.replay(
            *self.by_layer,
            self.directory,
            self.floor,
            accepted.row_starts,
            accepted.requests,
            accepted.slots,
            accepted.max_query_len,
        )
