"""Kimi Delta Attention, the recurrence of GLM-5.3-Flash."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.config.layers import KdaSpec
from dsa_runtime.kernels import arguments
from dsa_runtime.kernels.kda import layer_directory
from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.models.selection import Selection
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

        # One GEMM gives queries, keys and values, the low-rank forget and output gates, and the write strengths.
        rows = {"q": width, "k": width, "v": width, "f_a": spec.dim, "g_a": spec.dim, "b": spec.heads}
        self.down = Linear(build, [(f"{name}.{part}_proj.weight", count) for part, count in rows.items()], hidden)
        self.down_widths = [3 * width, 2 * spec.dim, spec.heads]
        gates_up = [(f"{name}.f_b_proj.weight", width), (f"{name}.g_b_proj.weight", width)]
        self.up = weights.plain(gates_up, spec.dim).view(2, width, spec.dim)
        convolutions = [f"{name}.{part}_conv1d.weight" for part in ("q", "k", "v")]
        self.constants = arguments.KdaWeights(
            taps=weights.small(convolutions, (width, 1, spec.taps))[:, 0],
            log_rate=weights.vector(f"{name}.A_log", spec.heads),
            bias=weights.vector(f"{name}.dt_bias", width),
            gain=weights.vector(f"{name}.o_norm.weight", spec.dim),
            floor=spec.floor,
            eps=build.shapes.eps,
        )
        self.out = Linear(build, [(f"{name}.o_proj.weight", hidden)], width)

        self.kda = build.pick(kda)
        self.per_head = build.pick(per_head)

    def forward(
        self, x: Tensor, quantized: Operand | None, batch: Batch, kv_cache: KvCache, selection: Selection | None
    ) -> tuple[Tensor, Selection | None]:
        """Returns a share of the output. It is called like `Attention`, but the selection only passes through."""
        qkv, low_rank_gates, strength = self.down(x, quantized).split(self.down_widths, dim=1)
        forget, output_gate = self.per_head(low_rank_gates.unflatten(1, (2, -1)), self.up.mT).unbind(1)
        # The op commits either all of its rows or none.
        readings = batch.by_part(partial(self._recur, kv_cache), qkv, forget, strength, output_gate)
        return self.out(readings), selection

    def _recur(
        self, kv_cache: KvCache, batch: Batch, qkv: Tensor, forget: Tensor, strength: Tensor, gate: Tensor
    ) -> Tensor:
        """Each row's reading of its request's state."""
        inputs = arguments.KdaInputs(qkv, forget, strength)
        recurrence = kv_cache.recurrent[self.layer]
        records = None if batch.committed else recurrence.records  # without records, the op advances the state
        state = arguments.KdaState(recurrence.history.live, recurrence.state.live)
        return self.kda(inputs, gate, records, state, self.constants, _chains(batch))


class Replay:
    """Advances all KDA layers' states by the accepted rows of the last batch, which was not committed."""

    def __init__(self, build: Build, layers: Sequence[Kda], kv_cache: KvCache) -> None:
        recurrences = [kv_cache.recurrent[layer.layer] for layer in layers]
        self.layers = arguments.KdaLayers(
            records=[recurrence.records for recurrence in recurrences],
            histories=[recurrence.history.live for recurrence in recurrences],
            states=[recurrence.state.live for recurrence in recurrences],
            taps=[layer.constants.taps for layer in layers],
            log_rates=[layer.constants.log_rate for layer in layers],
            biases=[layer.constants.bias for layer in layers],
        )
        addresses = torch.tensor(layer_directory(*self.layers))
        self.directory = build.weights.ledger.empty("plane directory", addresses.shape, addresses.dtype)
        self.directory.copy_(addresses)
        self.floor = layers[0].constants.floor
        self.replay = build.pick(replay)

    def __call__(self, accepted: Batch) -> None:
        self.replay(self.layers, self.directory, self.floor, _chains(accepted))


def _chains(batch: Batch) -> arguments.ChainRows:
    return arguments.ChainRows(batch.row_starts, batch.requests, batch.slots, batch.max_query_len)
