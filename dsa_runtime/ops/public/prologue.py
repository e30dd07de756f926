"""`ops.prologue`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.kernels import prologue as kernels
from dsa_runtime.kernels.arguments import CacheTarget, IndexFormat, KeyWeights, QueryProjection, Rope
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.memory.layout import FP8, GROUP, lie_by_column
from dsa_runtime.memory.paging import RESERVED_SLOT, cdiv
from dsa_runtime.ops import indexer
from dsa_runtime.ops.checks import Checker, backend_of
from dsa_runtime.ops.public.common import (
    BF16,
    BYTES,
    DIM,
    F32,
    INDICES,
    ROPE,
    U8,
    PublicOp,
    as_values,
    check_index,
    running,
)


class PrologueArguments(NamedTuple):
    """One call's arguments, apart from the caller's buffers."""

    x: Tensor
    key_gate_weight: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    latent: Tensor
    latent_scale: Tensor | None
    query_weight: Tensor
    query_scale: Tensor | None
    rope_table: Tensor
    positions: Tensor
    slots: Tensor
    cache: Tensor
    interleaved: bool = True
    hadamard: bool = False
    ue8m0: bool = False
    reserved_slot: int = RESERVED_SLOT


def _heads(call: PrologueArguments) -> int:
    return int(call.key_gate_weight.shape[0]) - DIM if call.key_gate_weight.dim() else 0


def _check(call: PrologueArguments) -> Checker:
    heads = _heads(call)
    stacked = f"key_gate_weight must have {DIM} rows for the key and one for each head, not {heads + DIM} rows"
    Checker("prologue", call.cache).require(heads > 0, stacked)
    check = check_index("prologue", call.cache, heads)
    check.tensor("x", call.x, [BF16], ["rows", "hidden"])
    check.tensor("key_gate_weight", call.key_gate_weight, [BF16], [DIM + heads, "hidden"])
    check.tensor("norm_weight", call.norm_weight, [F32], [DIM])
    check.tensor("norm_bias", call.norm_bias, [F32], [DIM])
    check.tensor("latent", call.latent, [BF16, *BYTES], ["rows", "rank"])
    weight_dtypes = [BF16, *BYTES] if call.latent.dtype == BF16 else BYTES
    check.tensor("query_weight", call.query_weight, weight_dtypes, [heads * DIM, "rank"])
    for name, scale, values in (
        ("latent_scale", call.latent_scale, call.latent),
        ("query_scale", call.query_scale, call.query_weight),
    ):
        check.require((scale is None) == (values.dtype == BF16), f"{name} must be given for FP8 values, and only then")
    groups = cdiv(call.latent.shape[1], GROUP)
    if call.latent_scale is not None:
        by_column = lie_by_column(call.latent_scale)
        check.tensor("latent_scale", call.latent_scale, [F32], [call.x.shape[0], groups], any_strides=by_column)
    if call.query_scale is not None:
        check.tensor("query_scale", call.query_scale, [F32], [heads, groups])
    check.tensor("rope_table", call.rope_table, [F32], ["positions", ROPE])
    check.tensor("positions", call.positions, INDICES, ["rows"])
    check.tensor("slots", call.slots, INDICES, ["rows"])
    return check


def _outputs(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Check the arguments and allocate the results. It is also the op's fake."""
    call = PrologueArguments(*arguments, **options)
    _check(call)
    shape = call.x.shape[0], _heads(call)
    return call.x.new_empty(*shape, DIM, dtype=FP8), call.x.new_empty(shape, dtype=F32)


def _check_with_buffers(queries: Tensor, gates: Tensor, *arguments: Any) -> None:
    call = PrologueArguments(*arguments)
    check = _check(call)
    check.tensor("out[0]", queries, BYTES, ["rows", _heads(call), DIM])
    check.tensor("out[1]", gates, [F32], ["rows", _heads(call)])


def _run(queries: Tensor, gates: Tensor, call: PrologueArguments) -> None:
    if not len(call.x):
        return
    weights = KeyWeights(call.key_gate_weight, call.norm_weight, call.norm_bias)
    angles = Rope(call.rope_table, call.positions)
    target = CacheTarget(call.slots, call.cache.view(U8).flatten(1), call.reserved_slot)
    encoding = IndexFormat(call.hadamard, call.ue8m0)
    query = QueryProjection(as_values(call.latent), call.latent_scale, as_values(call.query_weight), call.query_scale)
    two_streams = call.x.is_cuda
    arguments = call.x, weights, angles, target, call.interleaved, encoding, query, two_streams
    out = as_values(queries), gates
    with running("prologue", call.cache):
        backend = backend_of(call.cache)
        if backend is Backend.REFERENCE:
            for buffer, result in zip(out, indexer.prologue.reference(*arguments), strict=True):
                buffer.copy_(result)
        else:
            kernels.prologue(*arguments, backend=backend, out=out)


def _allocating(
    x: Tensor,
    key_gate_weight: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    latent: Tensor,
    latent_scale: Tensor | None,
    query_weight: Tensor,
    query_scale: Tensor | None,
    rope_table: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,
    *,
    interleaved: bool = True,
    hadamard: bool = False,
    ue8m0: bool = False,
    reserved_slot: int = RESERVED_SLOT,
) -> tuple[Tensor, Tensor]:
    """Write each row's index key to `cache`, and return FP8 queries [rows, heads, 128] and gates [rows, heads]."""
    key_side = x, key_gate_weight, norm_weight, norm_bias
    query_side = latent, latent_scale, query_weight, query_scale
    places = rope_table, positions, slots, cache
    call = PrologueArguments(*key_side, *query_side, *places, interleaved, hadamard, ue8m0, reserved_slot)
    queries, gates = _outputs(*call)
    _run(queries, gates, call)
    return queries, gates


@torch.library.custom_op("dsa_runtime::prologue.into", mutates_args=("queries", "gates", "cache"))
def _writing(
    queries: Tensor,
    gates: Tensor,
    x: Tensor,
    key_gate_weight: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    latent: Tensor,
    latent_scale: Tensor | None,
    query_weight: Tensor,
    query_scale: Tensor | None,
    rope_table: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,
    interleaved: bool,
    hadamard: bool,
    ue8m0: bool,
    reserved_slot: int,
) -> None:
    key_side = x, key_gate_weight, norm_weight, norm_bias
    query_side = latent, latent_scale, query_weight, query_scale
    places = rope_table, positions, slots, cache
    call = PrologueArguments(*key_side, *query_side, *places, interleaved, hadamard, ue8m0, reserved_slot)
    _check_with_buffers(queries, gates, *call)
    _run(queries, gates, call)


def _with_buffers(*arguments: Any, out: tuple[Tensor, Tensor] | None, **options: Any) -> tuple[Tensor, Tensor]:
    if out is None:
        return prologue(*arguments, **options)
    call = PrologueArguments(*arguments, **options)
    is_pair = not isinstance(out, Tensor) and len(out) == 2
    Checker("prologue", call.cache).require(is_pair, "out must be a pair of tensors: the queries, then the gates")
    queries, gates = out
    _writing(queries, gates, *call)
    return queries, gates


_writing.register_fake(_check_with_buffers)
prologue = PublicOp("prologue", _allocating, _outputs, _with_buffers, buffers=("out",), mutates=("cache",))
