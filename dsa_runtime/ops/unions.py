"""Sparse attention for row groups: neighbouring rows whose heads share one tile of the tensor cores.

Rows of one request select many of the same keys. Attention over the union of their selections, with a mask for each
key, reads each of those once.
"""

import torch
from torch import Tensor

from dsa_runtime.kernels import unions as kernels
from dsa_runtime.kernels.arguments import Unions
from dsa_runtime.kernels.hopper.attend import row_octets
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.ops.attention import attend
from dsa_runtime.ops.registry import op

# The limits of attend_union.cu.
SLOTS = 2**23
MOST_PAGES = 1216


@op("attend", tuned=kernels.unite, fake=kernels.empty_unions)
def unite(selection: Tensor, heads: int, group_rows: int) -> tuple[Tensor, Tensor]:
    """The entries and lengths of the `Unions` of a selection [rows, k], in which no row has a slot twice.

    A row group is 4 rows of up to 16 heads, or 8 rows of up to 8. Its union lists `slot << 8 | mask`, and then zeros.
    The rows take the mask's bits in turn, one for every eight heads, and set them if they have selected the slot. The
    pages come in the order in which the rows first name them, and a page's slots in ascending order.

    A row group has no union if that would hold more than `most_share` of the keys that its rows have one by one,
    touch more than `MOST_PAGES` pages, or hold a slot from `SLOTS` on.
    """
    entries, lengths = kernels.empty_unions(selection, heads, group_rows)
    entries.zero_()
    lengths.fill_(-1)
    bits_each = row_octets(heads)
    for group, rows in enumerate(selection.split(group_rows)):
        selected = rows >= 0
        slots, places = rows[selected].unique(return_inverse=True)
        shares_enough = len(slots) <= kernels.most_share(group_rows) * int(selected.sum())
        fits = len((slots // PAGE).unique()) <= MOST_PAGES and bool((slots < SLOTS).all())
        if shares_enough and fits:
            first_bits = selected.nonzero()[:, 0].int() * bits_each
            masks = torch.zeros_like(slots).index_add_(0, places, 2**bits_each - 1 << first_bits)
            entries[group, : len(slots)] = (slots << 8 | masks)[_by_first_use(slots, rows[selected])]
            lengths[group] = len(slots)
    return entries, lengths


def _by_first_use(slots: Tensor, named: Tensor) -> Tensor:
    """The order that sorts ascending slots by the first place at which `named` has a slot of their page."""
    pages, numbers = (named // PAGE).unique(return_inverse=True)
    places = torch.arange(len(named), device=named.device)
    first_places = places.new_zeros(len(pages)).scatter_reduce(0, numbers, places, "amin", include_self=False)
    return first_places[torch.searchsorted(pages, slots // PAGE)].argsort(stable=True)


@op("attend", tuned=kernels.attend_unions, fake=lambda queries, *_: queries.new_empty(queries.shape))
def attend_unions(
    queries: Tensor, rotated_queries: Tensor, cache: Tensor, selection: Tensor, unions: Unions, scale: float
) -> Tensor:
    """What `attend` returns, given also the selection's unions. A row's rounding depends on its row group."""
    return attend.reference(queries, rotated_queries, cache, selection, scale)
