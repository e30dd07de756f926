"""The keys and values of a drafter that is a model of its own."""

from typing import NamedTuple

from torch import Tensor


class DraftCache(NamedTuple):
    """One layer's pages, and the table that finds a request's among them."""

    pool: Tensor  # [pages, 64, the heads' keys and then their values]
    page_table: Tensor
