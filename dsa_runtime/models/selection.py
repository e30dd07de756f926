"""A selection on its way through the layers, and what lets many rows read their common keys together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.config.layers import MlaSpec
from dsa_runtime.kernels.arguments import DenseChunk, Unions, VisiblePrefixes
from dsa_runtime.kernels.hopper import attend_dense
from dsa_runtime.kernels.unions import LARGE_GROUP_ROWS, choose_group_rows, unions_may_pay
from dsa_runtime.models.parts import Build, Linear
from dsa_runtime.ops.dense_chunk import choose_dense_chunk
from dsa_runtime.ops.unions import unite


class DenseChoice(NamedTuple):
    """How a batch's rows are divided, for a layer that can attend to a dense chunk. The GPU has made that choice."""

    chunk: DenseChunk  # it may be empty
    unions: Unions  # of the other rows


class Selection(NamedTuple):
    """The keys that a batch's rows attend to, in one layer or in several."""

    slots: Tensor  # int32 [rows, selection_width]
    unions: Unions | None = None  # if neighbouring rows are to read their common keys together
    dense_choice: DenseChoice | None = None  # if the batch is large enough to have a dense chunk


@dataclass(frozen=True)
class KeySharing:
    """Adds unions and a dense chunk to a new selection, once for all the layers that use it."""

    spec: MlaSpec
    unite: Callable[..., tuple[Tensor, Tensor]]
    choose_dense_chunk: Callable[..., tuple[Tensor, ...]] | None  # None if the layer could not attend to one

    def __call__(self, slots: Tensor, batch: Batch, cache: Tensor) -> Selection:
        rows = slots.shape[0]
        if not unions_may_pay(rows, self.spec.heads, self.spec.rope, batch.max_query_len):
            return Selection(slots)
        group_rows = choose_group_rows(self.spec.heads, batch.max_query_len)
        entries, lengths = self.unite(slots, self.spec.heads, group_rows)
        unions = Unions(entries, lengths, group_rows)
        suits_dense_chunk = rows >= attend_dense.LEAST_ROWS and group_rows == LARGE_GROUP_ROWS
        if self.choose_dense_chunk is None or not suits_dense_chunk:
            return Selection(slots, unions)
        prefixes = VisiblePrefixes(batch.page_table, batch.requests, batch.prefix_lens)
        marked_lengths, *chunk = self.choose_dense_chunk(slots, lengths, prefixes, batch.row_starts, cache.shape[0])
        return Selection(slots, unions, DenseChoice(DenseChunk(*chunk), Unions(entries, marked_lengths, group_rows)))


def choose_key_sharing(build: Build, spec: MlaSpec, up: Tensor, out: Linear) -> KeySharing | None:
    """None where each row must be attended alone, since sharing makes its bits depend on its neighbours.

    `up` is the layer's `kv_b_proj` by head, and `out` its `o_proj`.
    """
    if not build.variant.takes_fastest_kernels:
        return None
    has_adjacent_rows = build.communicator.cp is None  # context parallelism deals a chunk's tokens out to the ranks
    has_kernels = attend_dense.fits_layer(up, spec.nope, spec.rope, build.shapes.indexer.selection_width)
    may_go_dense = has_adjacent_rows and has_kernels and out.operand.takes_fp8
    return KeySharing(spec, build.pick(unite), build.pick(choose_dense_chunk) if may_go_dense else None)
