"""Sizing arithmetic: the graphs' buckets, and estimates of the memory that no ledger sees before a step runs."""

from collections.abc import Iterable
from typing import assert_never

import torch

from dsa_runtime.config.layers import DenseMlpSpec, HyperConnectionSpec, KdaSpec, LayerSpec, MlaSpec, MoeSpec
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.memory.paging import PAGE, cdiv

LOGIT_ROWS = 256  # prompt logprobs are computed this many rows at a time
RUNTIME_BYTES = 2**30  # loaded kernels and cuBLAS workspaces
NODE_BYTES = 2**17  # that the driver takes for a layer in one graph
SEGMENT_BYTES = 2 * 2**20  # the CUDA allocator rounds each large tensor up to this
COLLECTIVE_BYTES = 2 * 2**30  # the buffers of a group's two NCCL communicators
LATE_COLLECTIVE_BYTES = 2**28  # what NCCL may still take after its warm-up
LEAST_CACHED_WINDOWS = 16


def buckets_up_to(largest: int, sizes: Iterable[int]) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


def request_buckets(max_requests: int, pages: int) -> list[int]:
    """The numbers of requests for which a round is captured."""
    sizes = 1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, max_requests, 64)
    return buckets_up_to(min(max_requests, pages), sizes)


def mixed_request_buckets(most_requests: int) -> list[int]:
    """The same for a mixed round. They are coarser, since each has a graph for every bucket of tokens."""
    return buckets_up_to(most_requests, (4, 16, 64, 256))


def token_buckets(most_tokens: int) -> list[int]:
    """The numbers of prompt tokens for which a mixed round is captured. From 2,048 on, each doubling takes four."""
    many = (quarters * 512 << doublings for doublings in range(20) for quarters in (4, 5, 6, 7))
    return buckets_up_to(most_tokens, (32, 128, 192, 256, 320, 384, 512, 768, 1024, 1536, *many))


def context_buckets(shapes: Shapes, pages: int) -> list[int]:
    """The contexts for which a round is captured.

    The first is the shortcut's. The rest can be coarse, since kernels stop at each row's real length.
    """
    return _contexts(shapes, pages, (8192, 32768, 131072))


def processed_context_buckets(shapes: Shapes, pages: int) -> list[int]:
    """Fewer, for the processed round. It keeps 8,192, because only up to there is the attention of many rows fused."""
    return _contexts(shapes, pages, (8192, 131072))


def coarse_context_buckets(shapes: Shapes, pages: int) -> list[int]:
    """Fewer still, for the mixed round, which would otherwise need too many graphs."""
    return _contexts(shapes, pages, (131072,))


def _contexts(shapes: Shapes, pages: int, sizes: Iterable[int]) -> list[int]:
    shortcut = shapes.indexer.selection_width
    longer = (size for size in sizes if size > shortcut)
    return buckets_up_to(min(shapes.max_positions, pages * PAGE), (shortcut, *longer))


def sliding_pages(sliding_tokens: int, requests: int, window_rows: int, chunk: int, cached_tokens: int | None) -> int:
    """The most pages that requests can hold, with two rounds or chunks on their way, and what the prefix cache adds."""
    pages_each = cdiv(sliding_tokens + 3 * window_rows, PAGE) + 2
    if cached_tokens is None:
        cached_pages = max(requests, LEAST_CACHED_WINDOWS) * pages_each
    else:
        cached_pages = cdiv(cached_tokens, PAGE)
    return requests * pages_each + 2 * cdiv(chunk, PAGE) + cached_pages


def working_bytes(
    share: Shapes, vocab: int, dtype: torch.dtype, rows: int, logit_rows: int, tuned: bool, groups: int
) -> int:
    """An upper estimate of what a step allocates and frees again, on a rank with this share of a model.

    Its experts get as many rows from each of the data-parallel `groups`.
    """
    states = rows * _values_of_a_row(share, groups) * dtype.itemsize
    logits = 2 * logit_rows * vocab * 4
    if tuned:
        return states + logits
    # The references compute in float32 and widen one weight at a time, of which the head is the largest.
    return 2 * states + 4 * logits + vocab * share.hidden * 4


def _values_of_a_row(share: Shapes, groups: int) -> int:
    """The largest need of each stage is summed, since the allocator cannot always reuse one's blocks for the next."""
    by_stage: dict[str, int] = {}
    for layer in (*share.stored_layers, share.mtp.layer):
        for name, values in _values_by_stage(layer, share.hidden, groups).items():
            by_stage[name] = max(by_stage.get(name, 0), values)
    if (drafter := share.drafter) is not None:
        taps = len(drafter.taps) * share.hidden
        by_stage["drafter"] = 3 * (taps + drafter.width + drafter.heads * drafter.dim) + drafter.token_values
    return sum(by_stage.values())


def _values_by_stage(layer: LayerSpec, hidden: int, groups: int) -> dict[str, int]:
    streams = layer.residual.streams if isinstance(layer.residual, HyperConnectionSpec) else 1
    values = {"residual": 8 * hidden * streams}
    match layer.attention:
        case MlaSpec() as mla:
            values["attention"] = mla.heads * (mla.nope + 2 * mla.rope + 2 * mla.latent + 2 * mla.value)
        case KdaSpec() as kda:
            values["recurrence"] = 6 * kda.inputs
        case _:
            assert_never(layer.attention)
    if (indexer := layer.indexer) is not None:
        values["indexer"] = 6 * indexer.heads * indexer.dim + 7 * indexer.top_k  # two selections, with unions
    match layer.mlp:
        case DenseMlpSpec() as dense:
            values["mlp"] = 4 * dense.width
        case MoeSpec() as moe:
            values["mlp"] = moe.experts_per_token * (4 * moe.expert_width + hidden + 2 * moe.experts)
            if groups > 1:  # the rows are gathered, copied apart from their routes, and returned
                values["mlp"] = groups * (values["mlp"] + 4 * hidden)
        case _:
            assert_never(layer.mlp)
    return values
