"""The fused indexer prologue: two GEMMs side by side, then two epilogues side by side."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.graphs.streams import overlap
from dsa_runtime.kernels.gemm import linear, split_linear
from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.kernels.tiles import PAGE, hadamard, rotate, sum_splits, to_fp8
from dsa_runtime.memory.layout import index_parts

DIM = tl.constexpr(128)


@triton.jit(do_not_specialize=["split_stride"])
def _query_kernel(
    raw: tl.tensor, key_gates: tl.tensor, table: tl.tensor, positions: tl.tensor, queries: tl.tensor,
    gates: tl.tensor, split_stride: tl.tensor, HEADS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr, HADAMARD: tl.constexpr, UE8M0: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    begin(PDL)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = (row * HEADS + head[:, None]) * DIM + tl.arange(0, DIM)[None, :]
    gate = sum_splits(key_gates + row * (DIM + HEADS) + DIM + head, split_stride, head < HEADS, SPLITS)
    query = rotate(tl.load(raw + at).to(tl.float32), table, tl.load(positions + row), INTERLEAVED)
    if HADAMARD:
        query = hadamard(query)
    gate *= (HEADS * DIM) ** -0.5
    if queries.dtype.element_ty == tl.float8e4nv:
        query, scale = to_fp8(query, UE8M0)
        gate *= scale
    tl.store(queries + at, query)
    tl.store(gates + row * HEADS + head, gate)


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


@triton.jit(do_not_specialize=["split_stride"])
def _key_kernel(
    key_gates: tl.tensor, gain: tl.tensor, bias: tl.tensor, table: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    keys: tl.tensor, scales: tl.tensor, reserved: tl.tensor, split_stride: tl.tensor, WIDTH: tl.constexpr,
    SPLITS: tl.constexpr, INTERLEAVED: tl.constexpr, HADAMARD: tl.constexpr, UE8M0: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    begin(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    slot, position = tl.load(slots + row), tl.load(positions + row)
    key = sum_splits(key_gates + row * WIDTH + column, split_stride, column < DIM, SPLITS)
    key -= tl.sum(key) / DIM
    key = key * tl.rsqrt(tl.sum(key * key) / DIM + 1e-6) * tl.load(gain + column) + tl.load(bias + column)
    key = rotate(key, table, position, INTERLEAVED)
    if HADAMARD:
        key = hadamard(key)
    if scales is None:
        _write_key(key, None, slot, reserved, keys, None)
    else:
        values, scale = to_fp8(key, UE8M0)
        _write_key(values, scale, slot, reserved, keys, scales)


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


def _finish_keys(
    key_gates: Tensor, gain: Tensor, bias: Tensor, table: Tensor, positions: Tensor, slots: Tensor, cache: Tensor,
    reserved: int, **form: bool,
) -> None:  # fmt: skip
    splits, rows, width = key_gates.shape
    launch(
        _key_kernel, (rows,), key_gates, gain, bias, table, positions, slots, *index_parts(cache), reserved,
        key_gates.stride(0), WIDTH=width, SPLITS=splits, num_warps=1, **form,
    )  # fmt: skip


def prologue_keys(
    x: Tensor, key_gate_weight: Tensor, gain: Tensor, bias: Tensor, table: Tensor, positions: Tensor, slots: Tensor,
    cache: Tensor, reserved: int, interleaved: bool, hadamard: bool, ue8m0: bool,
) -> None:  # fmt: skip
    # The gates are computed too: the same launch as in `prologue` gives the same keys to the bit.
    key_gates = split_linear(x, key_gate_weight)
    form = {"INTERLEAVED": interleaved, "HADAMARD": hadamard, "UE8M0": ue8m0}
    _finish_keys(key_gates, gain, bias, table, positions, slots, cache, reserved, **form)


def prologue(
    x: Tensor, key_gate_weight: Tensor, gain: Tensor, bias: Tensor, table: Tensor, positions: Tensor, slots: Tensor,
    cache: Tensor, reserved: int, interleaved: bool, hadamard: bool, ue8m0: bool, latent: Tensor,
    latent_scale: Tensor | None, query_weight: Tensor, query_scale: Tensor | None, two_streams: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows, heads = len(x), len(query_weight) // DIM.value
    form = {"INTERLEAVED": interleaved, "HADAMARD": hadamard, "UE8M0": ue8m0}
    queries = x.new_empty(rows, heads, DIM.value, dtype=index_parts(cache)[0].dtype)
    gates = x.new_empty(rows, heads, dtype=torch.float32)
    raw, key_gates = overlap(
        lambda: linear(latent, latent_scale, query_weight, query_scale, x.dtype),
        lambda: split_linear(x, key_gate_weight),
        two_streams,
    )
    block = 8 if rows <= 256 else heads
    overlap(
        lambda: launch(
            _query_kernel, (rows, heads // block), raw, key_gates, table, positions, queries, gates,
            key_gates.stride(0), HEADS=heads, SPLITS=len(key_gates), BLOCK=block, **form,
        ),
        lambda: _finish_keys(key_gates, gain, bias, table, positions, slots, cache, reserved, **form),
        two_streams,
    )  # fmt: skip
    return queries, gates
