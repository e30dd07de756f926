"""The paged caches. A slot means the same token in every layer's latent and index cache."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_runtime.memory.layout import index_page, index_parts, latent_page
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.shapes import Shapes


@dataclass(frozen=True)
class Pools:
    latent: dict[int, Tensor]  # by layer
    index: dict[int, Tensor]  # by layer, for those that own an indexer
    scratch: Tensor  # index scores, which all layers use in turn

    def planes(self, layers: Container[int]) -> list[Tensor]:
        """Views [pages, 64, bytes] that together hold all that these layers keep of a token."""
        parts = [cache for layer, cache in self.latent.items() if layer in layers]
        for layer, cache in self.index.items():
            parts += [part for part in index_parts(cache) if part is not None and layer in layers]
        return [torch.atleast_3d(part).view(torch.uint8) for part in parts]


def allocate_pools(
    ledger: Ledger, shapes: Shapes, pages: int, latent_dtype: torch.dtype, index_dtype: torch.dtype, scratch_words: int
) -> Pools:
    """`pages` usable pages behind the reserved page 0. Nothing is cleared: no reader depends on unwritten memory."""

    def pool(owner: str, page: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return ledger.empty(owner, (1 + pages, *page), dtype)

    latent, index = latent_page(shapes.latent, shapes.rope, latent_dtype), index_page(shapes.index_dim, index_dtype)
    return Pools(
        latent={layer: pool("latent cache", *latent) for layer in shapes.cached_layers},
        index={layer: pool("index cache", *index) for layer, owns in shapes.cached_layers.items() if owns},
        scratch=ledger.empty("score scratch", (scratch_words,), torch.float32),
    )
