"""`ops.select`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.kernels import select as kernels
from dsa_runtime.kernels.arguments import Bounds, VisibleKeys
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.topk import MAX_K
from dsa_runtime.memory.layout import FP8
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.ops import selection
from dsa_runtime.ops.checks import Checker, backend_of
from dsa_runtime.ops.public.common import BYTES, DIM, F32, I32, INDICES, U8, PublicOp, check_index, running

SCRATCH_WORDS = 256 * 10**6 // 4  # the most that the op allocates itself


class SelectArguments(NamedTuple):
    """One call's arguments, apart from the caller's buffers."""

    queries: Tensor
    gates: Tensor
    cache: Tensor
    page_table: Tensor
    requests: Tensor
    lengths: Tensor
    k: int = 2048
    window: int = 1
    max_length: int | None = None
    as_positions: bool = False


def _check(call: SelectArguments) -> Checker:
    check = check_index("select", call.cache, int(call.queries.shape[1]) if call.queries.dim() == 3 else 32)
    check.tensor("queries", call.queries, BYTES, ["rows", "heads", DIM])
    check.tensor("gates", call.gates, [F32], ["rows", "heads"])
    check.tensor("page_table", call.page_table, [I32], ["entries", "pages"], strided=True)
    check.tensor("requests", call.requests, INDICES, ["rows"])
    check.tensor("lengths", call.lengths, INDICES, ["rows"])
    check.require(1 <= call.k <= MAX_K, f"k must lie between 1 and {MAX_K}")
    check.require(call.window >= 1, "window must be at least 1")
    reachable = call.max_length is None or 0 <= call.max_length <= PAGE * call.page_table.shape[1]
    check.require(reachable, f"max_length must lie between 0 and {PAGE} times the width of page_table")
    return check


def _output(*arguments: Any, **options: Any) -> Tensor:
    """Check the arguments and allocate the result. It is also the op's fake."""
    call = SelectArguments(*arguments, **options)
    _check(call)
    return call.queries.new_empty(call.queries.shape[0], call.k, dtype=I32)


def _check_with_buffers(out: Tensor, scratch: Tensor | None, *arguments: Any) -> None:
    call = SelectArguments(*arguments)
    check = _check(call)
    check.tensor("out", out, [I32], ["rows", call.k])
    if scratch is not None:
        check.tensor("scratch", scratch, [F32], ["words"])


def _run(out: Tensor, scratch: Tensor | None, call: SelectArguments) -> None:
    max_seq_len = PAGE * call.page_table.shape[1] if call.max_length is None else call.max_length
    if not len(out) or not max_seq_len:
        out.fill_(-1)
        return
    with running("select", call.cache):
        backend = backend_of(call.cache)
        visible = VisibleKeys(call.page_table, call.requests, call.lengths, ancestors=None)
        if max_seq_len <= call.k and not call.as_positions:
            _select_all(out, visible, call.k, backend)
            return
        words = kernels.scratch_words(max_seq_len, call.k, backend)
        if scratch is None:
            scratch = call.gates.new_empty(words * min(len(out), max(SCRATCH_WORDS // words, 1)))
        too_small = f"scratch must hold at least one row's {words} values, not {len(scratch)}"
        Checker("select", call.cache).require(len(scratch) >= words, too_small)
        pages = call.cache.view(U8).flatten(1)
        bounds = Bounds(max_seq_len, max_query_len=call.window)
        arguments = call.queries.view(FP8), call.gates, pages, visible, scratch, bounds, call.k
        if backend is not Backend.REFERENCE:
            kernels.select(*arguments, backend=backend, out=out, as_positions=call.as_positions)
        elif call.as_positions:
            out.copy_(selection.select_positions(*arguments))
        else:
            out.copy_(selection.select.reference(*arguments))


def _select_all(out: Tensor, visible: VisibleKeys, k: int, backend: Backend) -> None:
    if backend is Backend.REFERENCE:
        out.copy_(selection.select_all.reference(visible, k))
    else:
        kernels.select_all(visible, k, out=out)


def _allocating(
    queries: Tensor,
    gates: Tensor,
    cache: Tensor,
    page_table: Tensor,
    requests: Tensor,
    lengths: Tensor,
    *,
    k: int = 2048,
    window: int = 1,
    max_length: int | None = None,
    as_positions: bool = False,
) -> Tensor:
    """The cache slots of each row's k best keys: int32 [rows, k], by ascending position, padded with -1."""
    call = SelectArguments(queries, gates, cache, page_table, requests, lengths, k, window, max_length, as_positions)
    out = _output(*call)
    _run(out, None, call)
    return out


@torch.library.custom_op("dsa_runtime::select.into", mutates_args=("out", "scratch"))
def _writing(
    out: Tensor,
    scratch: Tensor | None,
    queries: Tensor,
    gates: Tensor,
    cache: Tensor,
    page_table: Tensor,
    requests: Tensor,
    lengths: Tensor,
    k: int,
    window: int,
    max_length: int | None,
    as_positions: bool,
) -> None:
    call = SelectArguments(queries, gates, cache, page_table, requests, lengths, k, window, max_length, as_positions)
    _check_with_buffers(out, scratch, *call)
    _run(out, scratch, call)


def _with_buffers(*arguments: Any, out: Tensor | None = None, scratch: Tensor | None = None, **options: Any) -> Tensor:
    call = SelectArguments(*arguments, **options)
    if out is None:
        # The op refuses a negative k by name.
        out = call.queries.new_empty(call.queries.shape[0], max(call.k, 0), dtype=I32)
    _writing(out, scratch, *call)
    return out


_writing.register_fake(_check_with_buffers)
select = PublicOp("select", _allocating, _output, _with_buffers, buffers=("out", "scratch"))
