"""The pooled indexer's prologue."""

import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.graphs.streams import overlap
from dsa_runtime.kernels.arguments import IndexFormat, PoolRows, PoolWeights, QueryProjection
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.gemm import linear
from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.kernels.prologue import DIM, finish_queries, thin_product
from dsa_runtime.kernels.tiles import PAGE, hadamard, sum_splits, to_fp8
from dsa_runtime.memory import layout
from dsa_runtime.memory.layout import index_parts

BLOCK_HEADS = 8


@triton.jit
def _is_live_row_of(
    row: tl.tensor, rows: tl.tensor, request: tl.tensor, requests: tl.tensor, slots: tl.tensor, reserved: tl.tensor
) -> tl.tensor:
    """Whether a row exists, is no padding, and belongs to the request."""
    inside = (row >= 0) & (row < rows)
    slot = tl.load(slots + row, inside, -1)
    return (slot >= 0) & (slot != reserved) & (tl.load(requests + row, inside, -1) == request)


@triton.jit(do_not_specialize=["rows", "reserved", "closes", "keeps"])
def _pool_kernel(
    raw: tl.tensor, gain: tl.tensor, bias: tl.tensor, places: tl.tensor, rings: tl.tensor, requests: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, keys: tl.tensor, scales: tl.tensor, reserved: tl.tensor, rows: tl.tensor,
    closes: tl.tensor, keeps: tl.tensor, SPLITS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    LENGTH: tl.constexpr, PAGE_SIZE: tl.constexpr, HADAMARD: tl.constexpr, UE8M0: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """If it `closes`, write the pool that a row completes. If it `keeps`, put the row into its request's ring."""
    row = tl.program_id(0).to(tl.int64)
    member = tl.arange(0, SIZE)[:, None]
    column = tl.arange(0, DIM)[None, :]
    gains = tl.load(gain + column)
    biases = tl.load(bias + column)
    offsets = tl.load(places + member * DIM + column)
    begin(PDL)
    request = tl.load(requests + row)
    position = tl.load(positions + row)
    slot = tl.load(slots + row)
    back = SIZE - 1 - member
    # Loaded before it is known which are wanted, since a few rows are all latency.
    at = raw + (row - back) * WIDTH + column
    inside = (back <= row) & (column < DIM)
    stride = rows.to(tl.int64) * WIDTH
    key = sum_splits(at, stride, inside, SPLITS)
    logits = sum_splits(at + DIM, stride, inside, SPLITS)
    here = _is_live_row_of(row - back, rows, request, requests, slots, reserved)
    superseded = _is_live_row_of(row + LENGTH, rows, request, requests, slots, reserved)
    if (slot < 0) | (slot == reserved):
        return
    closing = (closes != 0) & (position % SIZE == SIZE - 1)
    ring = rings + (request.to(tl.int64) * LENGTH + (position + LENGTH - back) % LENGTH) * 2 * DIM + column
    old_key = tl.load(ring, closing & ~here, 0.0)
    old_logits = tl.load(ring + DIM, closing & ~here, 0.0)
    key -= tl.sum(key, 1, keep_dims=True) / DIM
    key = key * tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) / DIM + 1e-6) * gains + biases
    kept = (keeps != 0) & (back == 0) & ~superseded
    tl.store(ring, key, kept)
    tl.store(ring + DIM, logits, kept)
    if closing:
        logits = tl.where(here, logits, old_logits) + offsets
        weights = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
        pooled = tl.sum(weights * tl.where(here, key, old_key), 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
        if HADAMARD:
            pooled = hadamard(pooled)
        page = (slot // PAGE).to(tl.int64)
        within = slot % PAGE // SIZE
        if scales is None:
            tl.store(keys + page * PAGE_SIZE + within * DIM + column, pooled)
        else:
            values, scale = to_fp8(pooled, UE8M0)
            tl.store(keys + page * PAGE_SIZE + within * DIM + column, values)
            tl.store(scales + page * (PAGE_SIZE // 4) + within + tl.arange(0, 1), scale)


@triton.jit
def _queries_kernel(
    raw: tl.tensor, raw_gates: tl.tensor, queries: tl.tensor, gates: tl.tensor, split_stride: tl.tensor,
    row_stride: tl.tensor, HEADS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, HADAMARD: tl.constexpr,
    UE8M0: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Encode some of one row's queries, and finish their gates."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = (row * HEADS + head[:, None]) * DIM + tl.arange(0, DIM)[None, :]
    gate = sum_splits(raw_gates + row * row_stride + head, split_stride, head < HEADS, SPLITS) * (HEADS * DIM) ** -0.5
    finish_queries(tl.load(raw + at).to(tl.float32), gate, queries + at, gates + row * HEADS + head, HADAMARD, UE8M0)


def store_pooled(
    raw: Tensor,
    weights: PoolWeights,
    rings: Tensor,
    rows: PoolRows,
    cache: Tensor,
    reserved: int,
    encoding: IndexFormat,
) -> None:
    """As the op, but `raw` may also be [splits, rows, width], to be summed."""
    count, width = raw.shape[-2:]
    pool_size = len(weights.places)
    ring_length = rings.shape[1]

    def run(closes: bool, keeps: bool) -> None:
        launch(
            _pool_kernel, (count,), raw, *weights, rings, rows.requests, rows.positions, rows.slots,
            *index_parts(cache, layout.PAGE // pool_size), reserved, count, int(closes), int(keeps),
            SPLITS=raw.numel() // (count * width), WIDTH=width, SIZE=pool_size, LENGTH=ring_length,
            PAGE_SIZE=cache.stride(0), HADAMARD=encoding.hadamard, UE8M0=encoding.ue8m0,
        )  # fmt: skip

    if rows.max_query_len + pool_size <= ring_length:
        run(closes=True, keeps=True)
    else:  # in one launch, so many rows would overwrite the open pool while it is being read
        run(closes=True, keeps=False)
        run(closes=False, keeps=True)


def pooled_queries(raw: Tensor, gates: Tensor, cache: Tensor, encoding: IndexFormat) -> tuple[Tensor, Tensor]:
    """As the op, but `gates` may also be [splits, rows, heads], to be summed."""
    if gates.dim() == 2:
        gates = gates[None]
    splits, rows, heads = gates.shape
    queries = raw.new_empty(rows, heads, DIM.value, dtype=layout.index_dtype(cache))
    out = gates.new_empty(rows, heads)
    launch(
        _queries_kernel, (rows, heads // BLOCK_HEADS), raw, gates, queries, out, *gates.stride()[:2], HEADS=heads,
        SPLITS=splits, BLOCK=BLOCK_HEADS, HADAMARD=encoding.hadamard, UE8M0=encoding.ue8m0,
    )  # fmt: skip
    return queries, out


def pooled_keys(
    x: Tensor,
    projection: Tensor,
    weights: PoolWeights,
    rings: Tensor,
    rows: PoolRows,
    cache: Tensor,
    reserved: int,
    encoding: IndexFormat,
    *,
    backend: Backend,
) -> None:
    store_pooled(thin_product(x, projection, backend), weights, rings, rows, cache, reserved, encoding)


def pooled_prologue(
    x: Tensor,
    projection: Tensor,
    weights: PoolWeights,
    rings: Tensor,
    rows: PoolRows,
    cache: Tensor,
    reserved: int,
    encoding: IndexFormat,
    query: QueryProjection,
    two_streams: bool,
    *,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    def query_side() -> Tensor:
        return linear(*query, x.dtype, backend=backend)

    def key_side() -> Tensor:
        """Store the keys, and return the gates, which come from the same product."""
        product = thin_product(x, projection, backend)
        store_pooled(product, weights, rings, rows, cache, reserved, encoding)
        return product[..., 2 * DIM.value :]

    raw, gates = overlap(query_side, key_side, two_streams)
    return pooled_queries(raw, gates, cache, encoding)
