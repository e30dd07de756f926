"""Sizing arithmetic. It allocates nothing and asks no device."""

from collections.abc import Mapping
from math import prod

import torch

from dsa_runtime.memory.layout import PAGE, index_page, latent_page
from dsa_runtime.shapes import Shapes

LOGIT_ROWS = 256  # prompt logprobs are computed this many rows at a time
RUNTIME_BYTES = 2**30  # loaded kernels, cuBLAS workspaces and instantiated graphs
COLLECTIVE_BYTES = 2**30  # NCCL's buffers, for each group
FETCH_BUFFERS = 2  # under the layer split: one for the layer that runs, and one for the next
FETCHED = "fetched cache"


def bytes_per_token(
    shapes: Shapes, layers: Mapping[int, bool], latent_dtype: torch.dtype, index_dtype: torch.dtype, fetches: bool
) -> dict[str, int]:
    """For each pool of a rank that keeps these `cached_layers`. Only those that own an indexer have an index cache."""
    pages = latent_page(shapes.latent, shapes.rope, latent_dtype), index_page(shapes.index_dim, index_dtype)
    latent, index = (prod(shape) * dtype.itemsize // PAGE for shape, dtype in pages)
    kept = {"latent cache": latent * len(layers), "index cache": index * sum(layers.values())}
    return kept | ({FETCHED: FETCH_BUFFERS * (latent + index)} if fetches else {})


def working_bytes(s: Shapes, dtype: torch.dtype, rows: int, logit_rows: int, tuned: bool) -> int:
    """An upper estimate of what a step allocates and frees again.

    A layer's stages are summed although they do not live together, since the allocator cannot always reuse one
    stage's blocks for the next.
    """
    attention = s.heads * (s.nope + 2 * s.rope + 2 * s.latent + 2 * s.value)
    indexer = 6 * s.index_heads * s.index_dim + 4 * s.index_topk
    mlp = max(4 * s.dense_width, s.experts_per_token * (4 * s.expert_width + s.hidden + 2 * s.experts))
    states = rows * (attention + indexer + mlp + 8 * s.hidden) * dtype.itemsize
    logits = 2 * logit_rows * s.vocab * 4
    # The references compute in float32 and widen one weight at a time, of which the head is the largest.
    return states + logits if tuned else 2 * states + 4 * logits + s.vocab * s.hidden * 4
