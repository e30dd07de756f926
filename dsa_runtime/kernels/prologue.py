"""The fused indexer prologue: both GEMMs, then both epilogues."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.graphs.streams import overlap
from dsa_runtime.kernels.gemm import invariant_linear, linear, split_linear
from dsa_runtime.kernels.hopper import prologue as hopper
from dsa_runtime.kernels.hopper.nvrtc import is_hopper
from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.kernels.tiles import PAGE, hadamard, rotate, sum_splits, to_fp8
from dsa_runtime.memory.layout import index_parts

DIM = tl.constexpr(128)


@triton.jit
def _write_key(
    key: tl.tensor, scale: tl.tensor, slot: tl.tensor, reserved: tl.tensor, keys: tl.tensor, scales: tl.tensor
) -> None:
    """Store a [1, DIM] key, and its [1] scale if the cache has scales."""
    if (slot >= 0) & (slot != reserved):
        page, offset = (slot // PAGE).to(tl.int64), slot % PAGE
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
    row, column, rows = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :], rows.to(tl.int64)
    position = tl.load(positions + row)
    key_gates += row * (DIM + HEADS)
    if tl.program_id(1) == 0:
        slot, gains, biases = tl.load(slots + row), tl.load(gain + column), tl.load(bias + column)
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
    key, slot = tl.load(values + row * DIM + tl.arange(0, DIM)[None, :]), tl.load(slots + row)
    if scales is None:
        _write_key(key, None, slot, reserved, keys, None)
    else:
        _write_key(key, tl.load(value_scales + row + tl.arange(0, 1)), slot, reserved, keys, scales)


def store_index(keys: Tensor, scales: Tensor | None, slots: Tensor, cache: Tensor, reserved: int) -> None:
    launch(_store_kernel, (len(keys),), keys, scales, slots, *index_parts(cache), reserved, num_warps=1)


def _finish(
    key_gates: Tensor, gain: Tensor, bias: Tensor, table: Tensor, positions: Tensor, slots: Tensor, cache: Tensor,
    reserved: int, interleaved: bool, hadamard: bool, ue8m0: bool, raw: Tensor | None = None,
    queries: Tensor | None = None, gates: Tensor | None = None, early: bool = False,
) -> None:  # fmt: skip
    form = {"INTERLEAVED": interleaved, "HADAMARD": hadamard, "UE8M0": ue8m0}
    if is_hopper(cache.device):
        return hopper.finish(
            key_gates, gain, bias, table, positions, slots, cache, reserved, raw, queries, gates, early, **form
        )
    splits, rows, width = key_gates.shape
    heads = width - DIM.value
    launch(
        _finish_kernel, (rows, 1 if raw is None else 1 + heads // 8), key_gates, gain, bias, table, positions, slots,
        *index_parts(cache), reserved, raw, queries, gates, rows, HEADS=heads, SPLITS=splits, BLOCK=8, **form,
    )  # fmt: skip


def thin_product(x: Tensor, weight: Tensor, invariant: bool = False) -> Tensor:
    """As `split_linear`."""
    if invariant or not hopper.fits_keys(x, weight):
        return split_linear(x, weight, invariant)
    return hopper.project(x, weight)[0]


def prologue_keys(
    x: Tensor, key_gate_weight: Tensor, gain: Tensor, bias: Tensor, table: Tensor, positions: Tensor, slots: Tensor,
    cache: Tensor, reserved: int, interleaved: bool, hadamard: bool, ue8m0: bool, invariant: bool = False,
) -> None:  # fmt: skip
    # The gates are computed too: the same tiles as in `prologue` give the same keys to the bit.
    key_gates = thin_product(x, key_gate_weight, invariant)
    _finish(key_gates, gain, bias, table, positions, slots, cache, reserved, interleaved, hadamard, ue8m0)


def prologue(
    x: Tensor, key_gate_weight: Tensor, gain: Tensor, bias: Tensor, table: Tensor, positions: Tensor, slots: Tensor,
    cache: Tensor, reserved: int, interleaved: bool, hadamard: bool, ue8m0: bool, latent: Tensor,
    latent_scale: Tensor | None, query_weight: Tensor, query_scale: Tensor | None, two_streams: bool,
    invariant: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows, heads = len(x), len(query_weight) // DIM.value
    queries = x.new_empty(rows, heads, DIM.value, dtype=index_parts(cache)[0].dtype)
    gates = x.new_empty(rows, heads, dtype=torch.float32)
    query = latent, latent_scale, query_weight, query_scale
    if early := not invariant and hopper.fits_keys(x, key_gate_weight) and hopper.fits_queries(latent, latent_scale):
        key_gates, raw = hopper.project(x, key_gate_weight, *query)  # a fork and a join would take longer
    else:
        main = partial(invariant_linear if invariant else linear, *query, x.dtype)
        raw, key_gates = overlap(main, partial(thin_product, x, key_gate_weight, invariant), two_streams)
    form = interleaved, hadamard, ue8m0
    _finish(key_gates, gain, bias, table, positions, slots, cache, reserved, *form, raw, queries, gates, early)
    return queries, gates
