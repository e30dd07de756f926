"""Sizing arithmetic. It allocates nothing and asks no device."""

from collections.abc import Iterable, Mapping
from math import prod

import torch

from dsa_runtime.config.shapes import DrafterShapes, Shapes
from dsa_runtime.memory.layout import index_page, latent_page
from dsa_runtime.memory.paging import PAGE, cdiv

LOGIT_ROWS = 256  # prompt logprobs are computed this many rows at a time
RUNTIME_BYTES = 2**30  # loaded kernels and cuBLAS workspaces
NODE_BYTES = 2**17  # that the driver takes for a layer in one graph
COLLECTIVE_BYTES = 2 * 2**30  # the buffers of a group's two NCCL communicators
LATE_COLLECTIVE_BYTES = 2**28  # what NCCL may still take after its warm-up
FETCH_BUFFERS = 2  # under the layer split: one for the layer that runs, and one for the next
FETCHED, DRAFTER_CACHE = "fetched cache", "drafter cache"
LEAST_WINDOWS = 16


def bytes_per_token(
    shapes: Shapes, layers: Mapping[int, bool], latent_dtype: torch.dtype, index_dtype: torch.dtype, fetches: bool
) -> dict[str, int]:
    """For each pool of a rank that keeps these `cached_layers`. Only those that own an indexer have an index cache."""
    pages = (
        latent_page(shapes.latent, shapes.rope, latent_dtype),
        index_page(shapes.index_dim, index_dtype, PAGE // shapes.index_pool),
    )
    latent, index = (cdiv(prod(shape) * dtype.itemsize, PAGE) for shape, dtype in pages)
    kept = {"latent cache": latent * len(layers), "index cache": index * sum(layers.values())}
    return kept | ({FETCHED: FETCH_BUFFERS * (latent + index)} if fetches else {})


def drafter_bytes_per_token(own: DrafterShapes | None, dtype: torch.dtype) -> dict[str, int]:
    """Of the layers that see all tokens."""
    layers = 0 if own is None else own.slides.count(False)
    return {DRAFTER_CACHE: layers * own.token_values * dtype.itemsize} if own and layers else {}


def window_pages(size: int, requests: int, rows: int, chunk: int, cached_tokens: int | None) -> int:
    """The most that requests can hold, with two rounds or chunks on their way, and what the prefix cache adds."""
    each = cdiv(size + 3 * rows, PAGE) + 2
    cached = max(requests, LEAST_WINDOWS) * each if cached_tokens is None else cdiv(cached_tokens, PAGE)
    return requests * each + 2 * cdiv(chunk, PAGE) + cached


def round_buckets(shapes: Shapes, requests: int, pages: int, fetches: bool) -> tuple[list[int], list[int]]:
    """The requests and the contexts for which a round is captured.

    The first context is the shortcut's. The rest can be coarse, since kernels stop at each row's real length. But a
    round that fetches sends its whole bucket, so those are powers of two, and count the tokens of all its requests.
    """

    def up_to(most: int, sizes: Iterable[int]) -> list[int]:
        return [*(size for size in sizes if size < most), most]

    rows = up_to(min(requests, pages), (1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, requests, 64)))
    if fetches:
        return rows, up_to(pages * PAGE, (PAGE << power for power in range(31)))
    coarse = (size for size in (8192, 32768, 131072) if size > shapes.selection_width)
    return rows, up_to(min(shapes.max_positions, pages * PAGE), (shapes.selection_width, *coarse))


def working_bytes(s: Shapes, dtype: torch.dtype, rows: int, logit_rows: int, tuned: bool) -> int:
    """An upper estimate of what a step allocates and frees again.

    A layer's stages are summed although they do not live together, since the allocator cannot always reuse one
    stage's blocks for the next.
    """
    attention = s.heads * (s.nope + 2 * s.rope + 2 * s.latent + 2 * s.value)
    indexer = 6 * s.index_heads * s.index_dim + 4 * s.index_topk
    mlp = max(4 * s.dense_width, s.experts_per_token * (4 * s.expert_width + s.hidden + 2 * s.experts))
    recurrence = 0 if s.kda is None else 6 * s.kda.inputs
    residual = 8 * s.hidden * (1 if s.hyper is None else s.hyper.streams)
    d = s.drafter
    drafter = 0 if d is None else 3 * len(d.taps) * s.hidden + 3 * d.width + 3 * d.heads * d.dim + d.token_values
    states = rows * (attention + indexer + mlp + recurrence + residual + drafter) * dtype.itemsize
    logits = 2 * logit_rows * s.vocab * 4
    # The references compute in float32 and widen one weight at a time, of which the head is the largest.
    return states + logits if tuned else 2 * states + 4 * logits + s.vocab * s.hidden * 4
