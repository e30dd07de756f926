"""Attention for row groups, whose rows read the keys that they have in common only once.

Only Hopper has kernels for it. On another GPU no row group gets a union, and so its rows are attended one by one.
"""

from torch import Tensor

from dsa_runtime.kernels.arguments import Unions
from dsa_runtime.kernels.attend import LOG2_E, attend
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import attend as hopper
from dsa_runtime.memory.paging import cdiv

SMALL_GROUP_ROWS = 4
LARGE_GROUP_ROWS = 8
MOST_HEADS = 16
WINDOW_ROWS = 4  # of the shortest verify window whose rows gain from a union

# With fewer rows, the two further launches often cost more than unions save. profiles/attention.md has the figures.
LEAST_ROWS = 256
LEAST_ROWS_OF_32_HEADS = 96  # row groups of 32 heads are faster, and pay sooner


def unions_may_pay(rows: int, heads: int, rope: int, max_query_len: int) -> bool:
    """Whether a batch is of a kind that has been measured to gain from unions.

    Its longest context does not count, because the other requests may be short.
    """
    if heads > MOST_HEADS or rope == 0 or max_query_len < WINDOW_ROWS:
        return False
    group_heads = choose_group_rows(heads, max_query_len) * 8 * hopper.row_octets(heads)  # with padding
    return rows >= (LEAST_ROWS_OF_32_HEADS if group_heads == 32 else LEAST_ROWS)


def choose_group_rows(heads: int, max_query_len: int) -> int:
    """The rows of a row group. It holds at most 64 heads, and verify windows of four rows each get their own."""
    is_small = hopper.row_octets(heads) > 1 or max_query_len <= WINDOW_ROWS
    return SMALL_GROUP_ROWS if is_small else LARGE_GROUP_ROWS


def most_share(group_rows: int) -> float:
    """A union is faster up to about this share of the keys that its rows have one by one. It is exact in float32.

    For four rows, the same share suits 8 heads and 16.
    """
    return 13 / 32 if group_rows == LARGE_GROUP_ROWS else 21 / 32


def empty_unions(selection: Tensor, heads: int, group_rows: int) -> tuple[Tensor, Tensor]:
    """Room for the `Unions` of a selection."""
    rows, k = selection.shape
    groups = cdiv(rows, group_rows)
    return selection.new_empty(groups, int(most_share(group_rows) * group_rows * k)), selection.new_empty(groups)


def unite(selection: Tensor, heads: int, group_rows: int, *, backend: Backend) -> tuple[Tensor, Tensor]:
    entries, lengths = empty_unions(selection, heads, group_rows)
    if backend is Backend.HOPPER:
        hopper.unite(selection, heads, most_share(group_rows), Unions(entries, lengths, group_rows))
        return entries, lengths
    return entries.zero_(), lengths.fill_(-1)


def attend_unions(
    queries: Tensor,
    rotated_queries: Tensor,
    cache: Tensor,
    selection: Tensor,
    unions: Unions,
    scale: float,
    *,
    backend: Backend,
) -> Tensor:
    if backend is not Backend.HOPPER or not hopper.fits(cache, selection.shape[1]):
        return attend(queries, rotated_queries, cache, selection, scale, backend=backend)
    out = queries.new_empty(queries.shape)
    call = hopper.Call(queries, rotated_queries, cache, scale * LOG2_E, out, log_sums=None)
    hopper.attend_in_groups(call, selection, unions)
    return out
