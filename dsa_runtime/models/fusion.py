"""The ops that compute a few rows' attention in fewer kernels, and which of them a layer can use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.config.layers import MlaSpec
from dsa_runtime.kernels.arguments import CacheTarget, MlaWeights, Rope
from dsa_runtime.kernels.hopper.fused_attention import fits_layer, most_rows_that_gain
from dsa_runtime.kernels.hopper.unquantized_attention import most_unquantized_rows
from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.ops.fused_attention import fused_attention
from dsa_runtime.ops.unquantized_attention import unquantized_attention
from dsa_runtime.weights.formats import UNQUANTIZED
from dsa_runtime.weights.formats.fp8 import BlockFp8


class FusedInputs(NamedTuple):
    """The arguments of both ops. `fused_attention` describes them."""

    raw: Tensor
    weights: MlaWeights
    angles: Rope
    target: CacheTarget
    selection: Tensor
    scale: float
    interleaved: bool


class Fusion(Protocol):
    """All of a layer's attention after its down-projections and its indexer."""

    def most_rows(self, batch: Batch, cache: Tensor) -> int:
        """Up to how many rows it is the faster way, in a batch of this kind."""

    def __call__(self, inputs: FusedInputs, out: Linear) -> Tensor:
        """Store the rows' keys, attend, and apply `out`, which is the layer's `o_proj`."""


@dataclass(frozen=True)
class Fp8Fusion:
    """For a layer whose `q_b_proj` and `o_proj` are in FP8 with block scales."""

    op: Callable[..., Operand]
    heads: int

    def most_rows(self, batch: Batch, cache: Tensor) -> int:
        return most_rows_that_gain(self.heads, cache, batch.max_query_len, batch.max_seq_len)

    def __call__(self, inputs: FusedInputs, out: Linear) -> Tensor:
        return out.of_operand(self.op(*inputs))


@dataclass(frozen=True)
class UnquantizedFusion:
    """For a layer whose `q_b_proj` is in BF16, as in most 4-bit checkpoints."""

    op: Callable[..., Tensor]
    rows: int

    def most_rows(self, batch: Batch, cache: Tensor) -> int:
        return self.rows

    def __call__(self, inputs: FusedInputs, out: Linear) -> Tensor:
        product: Tensor = out(self.op(*inputs))
        return product


def choose_fusion(
    build: Build, spec: MlaSpec, query: Linear, out: Linear, mla_weights: Callable[[], MlaWeights]
) -> Fusion | None:
    """The one that computes this layer and has kernels for its widths, if any does.

    `mla_weights` is called only if `query` is in FP8 or BF16, since a packed matrix has no such form.
    """
    if not build.variant.takes_fastest_kernels:
        return None
    if build.communicator.cp is not None:  # such ranks exchange their keys between storing and attending
        return None
    if query.format is UNQUANTIZED and (rows := most_unquantized_rows(mla_weights(), spec.rope)):
        return UnquantizedFusion(build.pick(unquantized_attention), rows)
    in_fp8 = isinstance(query.format, BlockFp8) and isinstance(out.format, BlockFp8)
    if in_fp8 and fits_layer(mla_weights(), spec.rope, build.shapes.indexer.selection_width):
        return Fp8Fusion(build.pick(fused_attention), spec.heads)
    return None
