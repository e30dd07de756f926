"""Sizing arithmetic. It allocates nothing and asks no device."""

from math import prod

import torch

from dsa_runtime.memory.layout import PAGE, index_page, latent_page
from dsa_runtime.shapes import Shapes

LOGIT_ROWS = 256  # prompt logprobs are computed this many rows at a time
RUNTIME_BYTES = 2**30  # loaded kernels, cuBLAS workspaces and instantiated graphs


def bytes_per_token(shapes: Shapes, latent_dtype: torch.dtype, index_dtype: torch.dtype) -> int:
    """Cache bytes over all layers. Only layers that own an indexer have an index cache."""
    pages = latent_page(shapes.latent, shapes.rope, latent_dtype), index_page(shapes.index_dim, index_dtype)
    latent, index = (prod(shape) * dtype.itemsize // PAGE for shape, dtype in pages)
    return sum(latent + owns_indexer * index for owns_indexer in shapes.cached_layers.values())


def working_bytes(s: Shapes, dtype: torch.dtype, chunk_tokens: int, round_rows: int, tuned: bool) -> int:
    """An upper estimate of what a step allocates and frees again.

    A layer's stages are summed although they do not live together, since the allocator cannot always reuse one
    stage's blocks for the next.
    """
    attention = s.heads * (s.nope + 2 * s.rope + 2 * s.latent + 2 * s.value)
    indexer = 6 * s.index_heads * s.index_dim + 4 * s.index_topk
    mlp = max(4 * s.dense_width, s.experts_per_token * (4 * s.expert_width + s.hidden + 2 * s.experts))
    rows = (chunk_tokens + round_rows) * (attention + indexer + mlp + 8 * s.hidden) * dtype.itemsize
    logits = 2 * (LOGIT_ROWS + round_rows) * s.vocab * 4
    # The references compute in float32 and widen one weight at a time, of which the head is the largest.
    return rows + logits if tuned else 2 * rows + 4 * logits + 2 * s.vocab * s.hidden * 4
