"""vLLM's calls, expressed in our ops. Each function returns None for a call that it leaves to vLLM."""

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from dsa_runtime import ops
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.plugins import limits
from dsa_runtime.plugins.hooks import Arguments
from dsa_runtime.plugins.selection import fits_windows, select_windows

LATENT = 512


def has_plain_pages(cache: Tensor) -> bool:
    """Whether a cache [blocks, tokens, bytes] has our pages, with no other layer's in between."""
    return cache.dim() == 3 and cache.shape[1] == PAGE and cache.is_contiguous()


def select(call: Arguments) -> Tensor | None:
    """Batches that only decode or verify. vLLM keeps a selection as positions, in a buffer that layers share."""
    by_layer = get_forward_context().attn_metadata
    if not isinstance(by_layer, dict):  # vLLM is measuring its memory
        return None
    only_selects = call.skip_k_cache_insert and call.skip_topk_buffer_clear and call.candidate_blocks is None
    if not only_selects or call.use_fp4_cache or call.use_pcp or call.dcp_world_size > 1:
        return None
    metadata = by_layer[call.k_cache_prefix]
    decode = metadata.decode
    if metadata.num_prefills or decode is None or decode.requires_padding or decode.indices is not None:
        return None
    rows = metadata.num_decode_tokens
    requests = len(decode.decode_lens)
    lengths = decode.seq_lens[:requests]  # [requests, window]
    if lengths.numel() != rows or not lengths.is_contiguous() or not has_plain_pages(call.kv_cache):
        return None
    out = call.topk_indices_buffer[:rows, : call.topk_tokens]
    if not fits_windows(rows, lengths.shape[1], decode.block_table) or not out.is_contiguous():
        return None
    inputs = call.q_quant[:rows], call.weights[:rows], call.kv_cache, decode.block_table[:requests], lengths.view(-1)
    select_windows(*inputs, call.topk_tokens, out=out, as_positions=True)
    return call.topk_indices_buffer


def attend(call: Arguments) -> tuple[Tensor, Tensor] | None:
    """Returns the result [requests, window, heads, 512] and the log-sum-exps [requests, heads, window]."""
    requests, window, heads, _ = call.q.shape
    rows = requests * window
    if not limits.attend_is_faster(rows, heads) or call.topk_length is not None:
        return None
    if not call.kv_c_and_k_pe_cache.is_contiguous() or not call.topk_indices.is_contiguous():
        return None
    absorbed, rotated = call.q.flatten(0, 1).tensor_split([LATENT], dim=2)
    cache = call.kv_c_and_k_pe_cache.view(torch.uint8)
    log_sums = absorbed.new_empty(rows, heads, dtype=torch.float32)
    slots = call.topk_indices.flatten(0, 1)
    out = ops.attend(absorbed, rotated, cache, slots, call.self.softmax_scale, log_sums=log_sums)
    return out.view(requests, window, heads, LATENT), log_sums.view(requests, window, heads).transpose(1, 2)
