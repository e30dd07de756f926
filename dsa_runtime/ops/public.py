"""The three DSA stages for other engines: checked, and taking caches in the shapes that those engines give them.

They run the engine's own kernels on a GPU and its references on a CPU. docs/ops.md has the contracts in full.
"""

from contextlib import AbstractContextManager, nullcontext
from math import prod

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import (
    Bounds,
    CacheTarget,
    IndexFormat,
    KeyWeights,
    QueryProjection,
    Rope,
    VisibleKeys,
)
from dsa_runtime.kernels.launch import device_obstacle
from dsa_runtime.kernels.select import scratch_words
from dsa_runtime.kernels.topk import MAX_K
from dsa_runtime.memory.layout import FP8, GROUP, index_page, latent_page
from dsa_runtime.memory.paging import PAGE, RESERVED_SLOT, cdiv
from dsa_runtime.ops import attention, indexer, selection
from dsa_runtime.ops.checks import Checker, backend_of

DIM = 128
LATENT = 512
ROPE = 64
INDEX_PAGE_BYTES = prod(index_page(DIM, FP8)[0])
FP8_SLOT_BYTES = prod(latent_page(LATENT, ROPE, FP8)[0]) // PAGE
SCRATCH_WORDS = 256 * 10**6 // 4
BF16, F32, I32, I64, U8 = torch.bfloat16, torch.float32, torch.int32, torch.int64, torch.uint8
BYTES = [FP8, U8]  # FP8 values come as either


def _on_device_of(op: str, cache: Tensor) -> AbstractContextManager[object]:
    """Make the cache's GPU current, or refuse one that cannot run the kernels."""
    obstacle = device_obstacle(cache.device) if cache.is_cuda else None
    Checker(op, cache).require(obstacle is None, str(obstacle))
    return torch.cuda.device(cache.device) if cache.is_cuda else nullcontext()


def _as_values(tensor: Tensor) -> Tensor:
    """Bytes as the FP8 values that they hold, and any other tensor as it is."""
    return tensor.view(FP8) if tensor.dtype == U8 else tensor


def _check_index(op: str, cache: Tensor, heads: int) -> Checker:
    check = Checker(op, cache)
    check.tensor("cache", cache, BYTES, None)
    paged = prod(cache.shape[1:]) == INDEX_PAGE_BYTES
    check.require(paged, f"cache must have pages of {INDEX_PAGE_BYTES} bytes, not the shape {list(cache.shape)}")
    check.require(heads in (8, 16, 32, 64), f"there must be 8, 16, 32 or 64 index heads, not {heads}")
    return check


def _prologue_outputs(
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
    *_: object,
    **__: object,
) -> tuple[Tensor, Tensor]:
    """Check `prologue`'s arguments and allocate its results. It is also the op's fake."""
    heads = int(key_gate_weight.shape[0]) - DIM if key_gate_weight.dim() else 0
    stacked = f"key_gate_weight must have {DIM} rows for the key and one for each head, not {heads + DIM} rows"
    Checker("prologue", cache).require(heads > 0, stacked)
    check = _check_index("prologue", cache, heads)
    check.tensor("x", x, [BF16], ["rows", "hidden"])
    check.tensor("key_gate_weight", key_gate_weight, [BF16], [DIM + heads, "hidden"])
    check.tensor("norm_weight", norm_weight, [F32], [DIM])
    check.tensor("norm_bias", norm_bias, [F32], [DIM])
    check.tensor("latent", latent, [BF16, *BYTES], ["rows", "rank"])
    weight_dtypes = [BF16, *BYTES] if latent.dtype == BF16 else BYTES
    check.tensor("query_weight", query_weight, weight_dtypes, [heads * DIM, "rank"])
    for name, scale, values, blocks in (
        ("latent_scale", latent_scale, latent, x.shape[0]),
        ("query_scale", query_scale, query_weight, heads),
    ):
        check.require((scale is None) == (values.dtype == BF16), f"{name} must be given for FP8 values, and only then")
        if scale is not None:
            check.tensor(name, scale, [F32], [blocks, cdiv(latent.shape[1], GROUP)])
    check.tensor("rope_table", rope_table, [F32], ["positions", ROPE])
    check.tensor("positions", positions, [I32, I64], ["rows"])
    check.tensor("slots", slots, [I32, I64], ["rows"])
    return x.new_empty(x.shape[0], heads, DIM, dtype=FP8), x.new_empty(x.shape[0], heads, dtype=F32)


@torch.library.custom_op("dsa_runtime::prologue", mutates_args=("cache",))
def prologue(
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
    weights = KeyWeights(key_gate_weight, norm_weight, norm_bias)
    query = QueryProjection(_as_values(latent), latent_scale, _as_values(query_weight), query_scale)
    outputs = _prologue_outputs(
        x, key_gate_weight, norm_weight, norm_bias, query.latent, latent_scale, query.query_weight, query_scale,
        rope_table, positions, slots, cache,
    )  # fmt: skip
    if not len(x):
        return outputs
    with _on_device_of("prologue", cache):
        angles = Rope(rope_table, positions.int())
        target = CacheTarget(slots.int(), cache.view(U8).flatten(1), reserved_slot)
        encoding = IndexFormat(hadamard, ue8m0)
        two_streams = x.is_cuda
        run = indexer.prologue.pick(backend_of(cache))
        return run(x, weights, angles, target, interleaved, encoding, query, two_streams)


def _select_output(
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
) -> Tensor:
    """Check `select`'s arguments and allocate its result. It is also the op's fake."""
    check = _check_index("select", cache, int(queries.shape[1]) if queries.dim() == 3 else 32)
    check.tensor("queries", queries, BYTES, ["rows", "heads", DIM])
    check.tensor("gates", gates, [F32], ["rows", "heads"])
    check.tensor("page_table", page_table, [I32], ["entries", "pages"], strided=True)
    check.tensor("requests", requests, [I32, I64], ["rows"])
    check.tensor("lengths", lengths, [I32, I64], ["rows"])
    check.require(1 <= k <= MAX_K, f"k must lie between 1 and {MAX_K}")
    check.require(window >= 1, "window must be at least 1")
    reachable = max_length is None or 0 <= max_length <= PAGE * page_table.shape[1]
    check.require(reachable, f"max_length must lie between 0 and {PAGE} times the width of page_table")
    return queries.new_empty(queries.shape[0], k, dtype=I32)


@torch.library.custom_op("dsa_runtime::select", mutates_args=())
def select(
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
) -> Tensor:
    """The cache slots of each row's k best keys: int32 [rows, k], by ascending position, padded with -1."""
    out = _select_output(
        queries, gates, cache, page_table, requests, lengths, k=k, window=window, max_length=max_length
    )
    max_seq_len = PAGE * page_table.shape[1] if max_length is None else max_length
    if not len(out) or not max_seq_len:
        return out.fill_(-1)
    with _on_device_of("select", cache):
        backend = backend_of(cache)
        visible = VisibleKeys(page_table, requests.int(), lengths.int(), ancestors=None)
        if max_seq_len <= k:
            return selection.select_all.pick(backend)(visible, k)
        words = scratch_words(max_seq_len, k, backend)
        scratch = gates.new_empty(words * min(len(out), max(SCRATCH_WORDS // words, 1)))
        pages = cache.view(U8).flatten(1)
        bounds = Bounds(max_seq_len, max_query_len=window)
        return selection.select.pick(backend)(queries.view(FP8), gates, pages, visible, scratch, bounds, k)


def _attend_output(queries: Tensor, rotated_queries: Tensor, cache: Tensor, slots: Tensor, scale: float) -> Tensor:
    """Check `attend`'s arguments and allocate its result. It is also the op's fake."""
    check = Checker("attend", cache)
    width = LATENT + ROPE if cache.dtype == BF16 else FP8_SLOT_BYTES
    check.tensor("cache", cache, [BF16, *BYTES], [*cache.shape[:-1], width])
    check.tensor("queries", queries, [BF16], ["rows", "heads", LATENT], strided=True)
    check.tensor("rotated_queries", rotated_queries, [BF16], ["rows", "heads", ROPE], strided=True)
    check.tensor("slots", slots, [I32], ["rows", "k"])
    return queries.new_empty(queries.shape)


@torch.library.custom_op("dsa_runtime::attend", mutates_args=())
def attend(queries: Tensor, rotated_queries: Tensor, cache: Tensor, slots: Tensor, scale: float) -> Tensor:
    """Each head's softmax-weighted mean of the latents in `slots`: BF16 [rows, heads, 512]."""
    out = _attend_output(queries, rotated_queries, cache, slots, scale)
    if not out.numel() or not slots.numel():
        return out.zero_()
    with _on_device_of("attend", cache):
        stored = cache if cache.dtype == BF16 else cache.view(U8)
        return attention.attend.pick(backend_of(cache))(queries, rotated_queries, stored, slots, scale)


prologue.register_fake(_prologue_outputs)
select.register_fake(_select_output)
attend.register_fake(_attend_output)
