"""The fused indexer prologue: both GEMMs, then both epilogues."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.graphs.streams import overlap
from dsa_runtime.kernels.arguments import CacheTarget, IndexFormat, KeyWeights, QueryProjection, Rope
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.gemm import invariant_linear, linear, split_linear
from dsa_runtime.kernels.hopper import prologue as hopper
from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.kernels.tiles import PAGE, hadamard, rotate, sum_splits, to_fp8
from dsa_runtime.memory.layout import index_dtype, index_parts

DIM = tl.constexpr(128)


@triton.jit
def _write_key(
    key: tl.tensor, scale: tl.tensor, slot: tl.tensor, reserved: tl.tensor, keys: tl.tensor, scales: tl.tensor
) -> None:
    """Store a [1, DIM] key, and its [1] scale if the cache has scales."""
    if (slot >= 0) & (slot != reserved):
        page = (slot // PAGE).to(tl.int64)
        offset = slot % PAGE
        page_size: tl.constexpr = PAGE * DIM if scales is None else PAGE * (DIM + 4)
        tl.store(keys + page * page_size + offset * DIM + tl.arange(0, DIM)[None, :], key)
        if scales is not None:
            tl.store(scales + page * (page_size // 4) + offset + tl.arange(0, 1), scale)


@triton.jit
def finish_queries(
    query: tl.tensor, gate: tl.tensor, queries: tl.tensor, gates: tl.tensor, HADAMARD: tl.constexpr, UE8M0: tl.constexpr
) -> None:
    """Store queries [heads, DIM] in the type of their place, and gates that have absorbed any scales."""
    if HADAMARD:
        query = hadamard(query)
    if queries.dtype.element_ty == tl.float8e4nv:
        quantized, scale = to_fp8(query, UE8M0)
        tl.store(queries, quantized)
        gate *= scale
    else:
        tl.store(queries, query)
    tl.store(gates, gate)


@triton.jit(do_not_specialize=["rows"])
def _finish_kernel(
    key_gates: tl.tensor, gain: tl.tensor, bias: tl.tensor, table: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    keys: tl.tensor, scales: tl.tensor, reserved: tl.tensor, raw: tl.tensor, queries: tl.tensor, gates: tl.tensor,
    rows: tl.tensor, HEADS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr, HADAMARD: tl.constexpr, UE8M0: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A row's first program finishes its key, and each of the others a block of its queries."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, DIM)[None, :]
    rows = rows.to(tl.int64)
    position = tl.load(positions + row)
    key_gates += row * (DIM + HEADS)
    if tl.program_id(1) == 0:
        slot = tl.load(slots + row)
        gains = tl.load(gain + column)
        biases = tl.load(bias + column)
        key = sum_splits(key_gates + column, rows * (DIM + HEADS), column < DIM, SPLITS)
        key -= tl.sum(key) / DIM
        key = rotate(key * tl.rsqrt(tl.sum(key * key) / DIM + 1e-6) * gains + biases, table, position, INTERLEAVED)
        if HADAMARD:
            key = hadamard(key)
        if scales is None:
            _write_key(key, None, slot, reserved, keys, None)
        else:
            values, key_scale = to_fp8(key, UE8M0)
            _write_key(values, key_scale, slot, reserved, keys, scales)
    elif raw is not None:
        head = (tl.program_id(1) - 1) * BLOCK + tl.arange(0, BLOCK)
        at = (row * HEADS + head[:, None]) * DIM + column
        gate = sum_splits(key_gates + DIM + head, rows * (DIM + HEADS), head < HEADS, SPLITS) * (HEADS * DIM) ** -0.5
        query = rotate(tl.load(raw + at).to(tl.float32), table, position, INTERLEAVED)
        finish_queries(query, gate, queries + at, gates + row * HEADS + head, HADAMARD, UE8M0)


@triton.jit
def _store_kernel(
    values: tl.tensor, value_scales: tl.tensor, slots: tl.tensor, keys: tl.tensor, scales: tl.tensor,
    reserved: tl.tensor, PDL: tl.constexpr,
) -> None:  # fmt: skip
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    key = tl.load(values + row * DIM + tl.arange(0, DIM)[None, :])
    slot = tl.load(slots + row)
    if scales is None:
        _write_key(key, None, slot, reserved, keys, None)
    else:
        _write_key(key, tl.load(value_scales + row + tl.arange(0, 1)), slot, reserved, keys, scales)


def store_index(keys: Tensor, scales: Tensor | None, target: CacheTarget) -> None:
    cached_keys, cached_scales = index_parts(target.cache)
    launch(
        _store_kernel,
        (len(keys),),
        keys,
        scales,
        target.slots,
        cached_keys,
        cached_scales,
        target.reserved,
        num_warps=1,
    )


def _finish(
    key_gates: Tensor,
    weights: KeyWeights,
    rope: Rope,
    target: CacheTarget,
    interleaved: bool,
    encoding: IndexFormat,
    backend: Backend,
    query_side: hopper.QuerySide = hopper.NO_QUERIES,
    early: bool = False,
) -> None:
    """Launch the epilogues: the key's, and the queries' if there are any. `early` is `hopper.finish`'s."""
    constants = {"INTERLEAVED": interleaved, "HADAMARD": encoding.hadamard, "UE8M0": encoding.ue8m0}
    if backend is Backend.HOPPER:
        hopper.finish(key_gates, weights, rope, target, query_side, early, **constants)
        return
    splits, rows, width = key_gates.shape
    heads = width - DIM.value
    query_programs = 0 if query_side.raw is None else heads // 8
    launch(
        _finish_kernel, (rows, 1 + query_programs), key_gates, weights.gain, weights.bias, *rope, target.slots,
        *index_parts(target.cache), target.reserved, *query_side, rows, HEADS=heads, SPLITS=splits, BLOCK=8,
        **constants,
    )  # fmt: skip


def thin_product(x: Tensor, weight: Tensor, backend: Backend, invariant: bool = False) -> Tensor:
    """What `split_linear` returns, from Hopper's kernel for a few rows where that fits."""
    if backend is Backend.HOPPER and not invariant and hopper.fits_keys(x, weight):
        return hopper.project(x, weight)[0]
    return split_linear(x, weight, invariant)


def prologue_keys(
    x: Tensor,
    weights: KeyWeights,
    rope: Rope,
    target: CacheTarget,
    interleaved: bool,
    encoding: IndexFormat,
    *,
    backend: Backend,
    invariant: bool = False,
) -> None:
    # The gates are computed too: the same tiles as in `prologue` give the same keys to the bit.
    key_gates = thin_product(x, weights.key_gate_weight, backend, invariant)
    _finish(key_gates, weights, rope, target, interleaved, encoding, backend)


def prologue(
    x: Tensor,
    weights: KeyWeights,
    rope: Rope,
    target: CacheTarget,
    interleaved: bool,
    encoding: IndexFormat,
    query: QueryProjection,
    two_streams: bool,
    *,
    backend: Backend,
    invariant: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    rows = len(x)
    heads = len(query.query_weight) // DIM.value
    if out is None:
        queries = x.new_empty(rows, heads, DIM.value, dtype=index_dtype(target.cache))
        gates = x.new_empty(rows, heads, dtype=torch.float32)
    else:
        queries, gates = out

    def query_product() -> Tensor:
        if invariant:
            return invariant_linear(*query, x.dtype)
        return linear(*query, x.dtype, backend=backend, constant_weight=False)

    def key_product() -> Tensor:
        return thin_product(x, weights.key_gate_weight, backend, invariant)

    one_launch = (
        backend is Backend.HOPPER
        and not invariant
        and hopper.fits_keys(x, weights.key_gate_weight)
        and hopper.fits_queries(query)
    )
    if one_launch:  # a fork and a join would take longer
        key_gates, raw = hopper.project(x, weights.key_gate_weight, query)
    else:
        raw, key_gates = overlap(query_product, key_product, two_streams)
    query_side = hopper.QuerySide(raw, queries, gates)
    _finish(key_gates, weights, rope, target, interleaved, encoding, backend, query_side, early=one_launch)
    return queries, gates
