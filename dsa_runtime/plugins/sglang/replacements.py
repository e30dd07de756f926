"""SGLang's calls, expressed in our ops. Each function returns None for a call that it leaves to SGLang.

Our kernels get views of SGLang's tensors, and never copies. What was checked at start-up is checked again in each call,
since a draft model has the same classes as the target but layers and backends of its own.
"""

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from dsa_runtime import ops
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.ops.attention import pick_attend_into
from dsa_runtime.ops.checks import backend_of
from dsa_runtime.ops.rowwise import quantize
from dsa_runtime.plugins import limits
from dsa_runtime.plugins.hooks import Arguments
from dsa_runtime.plugins.selection import fits_windows, select_windows
from dsa_runtime.plugins.sglang.obstacles import (
    attend_obstacle,
    has_plain_pool,
    prefill_takes_slots,
    prologue_obstacle,
    select_obstacle,
)


def _index_cache(layer_id: int) -> Tensor:
    return get_attn_backend().token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=layer_id)


def prologue(call: Arguments) -> tuple[Tensor, Tensor] | None:
    indexer = call.self
    if call.forward_batch.forward_mode.is_extend_without_speculative() or call.num_tokens is not None:
        return None
    if prologue_obstacle(indexer) or not has_plain_pool(get_attn_backend()):
        return None
    slots = call.forward_batch.out_cache_loc
    by_row = call.x, call.positions, slots
    rows = len(call.positions)
    if not all(isinstance(tensor, Tensor) and tensor.is_contiguous() and len(tensor) == rows for tensor in by_row):
        return None
    if not 0 < rows <= limits.PROLOGUE_ROWS:
        return None
    # SGLang's own wq_b begins with the same quantization.
    latent, latent_scale = quantize.pick(backend_of(call.x))(call.q_lora, False)
    key_side = call.x, indexer.wk_weights_proj.weight, indexer.k_norm.weight, indexer.k_norm.bias
    query_side = latent, latent_scale, indexer.wq_b.weight, indexer.wq_b.weight_scale_inv
    places = indexer.rotary_emb.cos_sin_cache, call.positions, slots, _index_cache(call.layer_id)
    queries, gates = ops.prologue(*key_side, *query_side, *places)
    return queries, gates.unsqueeze(2)


def wants_slots(metadata: Any) -> bool:
    """Whether the attention that follows takes slots. Some prefill backends take places in a gathered copy."""
    return metadata.topk_transform_method.name == "PAGED" and not metadata.force_unfused_topk


def _can_select(call: Arguments) -> bool:
    backend = get_attn_backend()
    if select_obstacle(call.self, backend) or not has_plain_pool(backend) or not wants_slots(call.metadata):
        return False
    # Data-parallel attention can add rows of padding that the metadata does not know.
    return len(call.q_fp8) == len(call.metadata.get_seqlens_expanded())


def select(call: Arguments) -> Tensor | None:
    """Decode and verify. SGLang's page table repeats a request's pages for each of its rows."""
    if not _can_select(call):
        return None
    metadata = call.metadata
    by_row = metadata.get_page_table_64()
    rows = len(call.q_fp8)
    window, rest = divmod(rows, max(len(metadata.get_seqlens_int32()), 1))
    equal_windows = rest == 0 and len(by_row) == rows and len(set(metadata.get_dsa_extend_len_cpu())) == 1
    if not equal_windows or not fits_windows(rows, window, by_row):
        return None
    by_request = by_row[window - 1 :: window]  # a window's last row sees the most
    inputs = call.q_fp8, call.weights.squeeze(2), _index_cache(call.layer_id), by_request
    return select_windows(*inputs, metadata.get_seqlens_expanded(), call.self.index_topk)


def select_prefill(call: Arguments) -> Tensor | None:
    rows = call.q_fp8.shape[0]
    if rows < limits.PREFILL_ROWS or not _can_select(call):
        return None
    metadata = call.metadata
    selection = ops.select(
        call.q_fp8,
        call.weights.squeeze(2),
        _index_cache(call.layer_id),
        metadata.get_page_table_64(),
        metadata.get_token_to_batch_idx(),
        metadata.get_seqlens_expanded(),
        k=call.self.index_topk,
        window=max(metadata.get_dsa_extend_len_cpu()),
        out=None if call.topk_result is None else call.topk_result[:rows],
    )
    return selection if call.topk_result is None else call.topk_result


def attend(call: Arguments) -> Tensor | None:
    """Decode and verify, and any long chunk of prefill that `attend_prefill` has left."""
    rows = call.page_table_1.shape[0]
    is_prefill = call.metadata.token_to_batch_idx is not None
    if not rows or (is_prefill and rows < limits.PREFILL_ROWS):
        return None
    heads = call.layer.tp_q_head_num
    if not limits.attend_is_faster(rows, heads) or attend_obstacle(call.self) or getattr(call, "dcp_partial", False):
        return None
    # SGLang may have padded the heads already.
    queries = call.q_all.view(rows, -1, call.layer.head_dim)[:, :heads]
    absorbed, rotated = queries.tensor_split([call.v_head_dim], dim=2)
    out = ops.attend(absorbed, rotated, call.kv_cache.view(torch.uint8), call.page_table_1, call.sm_scale)
    return out.unsqueeze(1)


def _can_attend_prefill(call: Arguments) -> bool:
    is_sparse_prefill = call.forward_batch.forward_mode.is_extend_without_speculative() and not call.self.use_mha
    if not is_sparse_prefill or not prefill_takes_slots(call.self):
        return False
    slots = call.topk_indices
    if slots is None or call.q_rope is None or getattr(call, "attn_sink", None) is not None:
        return False
    rows = slots.shape[0]
    heads = call.layer.tp_q_head_num
    if not rows or not limits.attend_is_faster(rows, heads):
        return False
    # Data-parallel attention can add rows of padding that have no selection.
    has_all_rows = call.q.shape[:-1] == call.q_rope.shape[:-1] == (rows, heads)
    return has_all_rows and slots.dtype == torch.int32 and slots.is_contiguous()


def attend_prefill(call: Arguments) -> Tensor | None:
    """Store the new latents with SGLang's own code, and attend.

    SGLang runs this call eagerly between the pieces of a prefill graph, so a short prompt is bound by host time here.
    That is why it takes the queries before SGLang joins their two parts, and bypasses the checks of `ops.attend`.
    """
    if not _can_attend_prefill(call):
        return None
    batch = call.forward_batch
    layer = call.layer
    pool = call.self.token_to_kv_pool
    if call.k is not None and call.save_kv_cache:
        pool.set_mla_kv_buffer(layer, batch.out_cache_loc, call.k, call.k_rope)
    cache = pool.get_key_buffer(layer.layer_id).view(torch.uint8)
    # A prefill graph reads the result from a buffer of its own. SGLang copies it there if it lies anywhere else.
    buffer = batch._attn_output  # noqa: SLF001
    out = call.q.new_empty(call.q.shape) if buffer is None else buffer.view_as(call.q)
    attend_into = pick_attend_into(backend_of(cache))
    with stage("attend"):
        attend_into(call.q, call.q_rope, cache, call.topk_indices, layer.scaling, out, log_sums=None, cache_scale=1.0)
    return out.unsqueeze(1)  # FlashMLA's result is [rows, 1, heads, latent]
