"""The recurrent layer of GLM-5.3-Flash."""

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.pools import Pools
from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.ops.kda import gated_norm, kda


class Kda(nn.Module):
    """Rows that may be rejected leave the state as it is, and only record their inputs for `replay`."""

    def __init__(self, build: Build, layer: int) -> None:
        super().__init__()
        s, weights, tuned, name = build.shapes, build.weights, build.variant.tuned, build.layer(layer, "self_attn")
        assert s.kda is not None
        heads, dim, width = s.kda.heads, s.kda.dim, s.kda.heads * s.kda.dim
        self.layer, self.floor, self.eps, self.sizes = layer, s.kda.floor, s.eps, [3 * width, heads, dim, dim]
        parts = {"q": width, "k": width, "v": width, "b": heads, "f_a": dim, "g_a": dim}
        self.down = Linear(build, [(f"{name}.{part}_proj.weight", rows) for part, rows in parts.items()], s.hidden)
        self.forget = Linear(build, [(f"{name}.f_b_proj.weight", width)], dim)
        self.gate = Linear(build, [(f"{name}.g_b_proj.weight", width)], dim)
        self.taps = weights.small([f"{name}.{part}_conv1d.weight" for part in "qkv"], (width, 1, s.kda.taps))[:, 0]
        self.log_rate, self.bias = weights.vector(f"{name}.A_log", heads), weights.vector(f"{name}.dt_bias", width)
        self.gain = weights.vector(f"{name}.o_norm.weight", dim)
        self.out = Linear(build, [(f"{name}.o_proj.weight", s.hidden)], width)
        self.kda, self.norm = kda.pick(tuned), gated_norm.pick(tuned)

    def forward(
        self, x: Tensor, made: Operand | None, batch: Batch, pools: Pools, selection: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """As `Attention`, but the selection only passes through."""
        mixed, strength, forget, gate = self.down(x, made).split(self.sizes, dim=1)
        inputs = torch.cat([mixed, self.forget(forget), strength], dim=1)
        if not batch.committed:
            pools.recurrent[self.layer].records[: inputs.shape[0]] = inputs
        read = self._run(inputs, batch, pools, batch.committed)
        return self.out(self.norm(read, self.gate(gate), self.gain, self.eps)), selection

    def replay(self, accepted: Batch, pools: Pools) -> None:
        """Commit the recorded rows that still have a slot."""
        self._run(pools.recurrent[self.layer].records[: len(accepted.slots)], accepted, pools, True)

    def _run(self, inputs: Tensor, batch: Batch, pools: Pools, commit: bool) -> Tensor:
        own = pools.recurrent[self.layer]
        return self.kda(
            inputs, own.history.live, own.state.live, self.taps, self.log_rate, self.bias, self.floor, batch.row_starts,
            batch.requests, batch.slots, commit,
        )  # fmt: skip
