"""Calls into vLLM for the start-up comparison. They take one real layer's settings, and caches of their own."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.v1.attention.backends.mla import flashmla_sparse
from vllm.v1.attention.backends.mla import indexer as indexer_backend

from dsa_runtime.memory.layout import FP8
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.plugins.comparison import Probe, RandomInputs
from dsa_runtime.plugins.hooks import Hook

ROWS = 2
LAYER_NAME = "probe"


def select_probe(hook: Hook, indexer: Any) -> Probe:
    """Two requests that decode, with half as many keys again as are selected."""
    real_cache = indexer.k_cache.kv_cache
    random = RandomInputs(real_cache.device)
    pages = cdiv(3 * indexer.topk_tokens // 2, PAGE)
    cache = real_cache.new_empty(pages, *real_cache.shape[1:])
    random.fill_index_pages(cache.flatten(1))
    queries = random.normal(ROWS, indexer.n_head, indexer.head_dim, dtype=FP8)
    gates = random.normal(ROWS, indexer.n_head, dtype=torch.float32)
    page_table = torch.stack([random.shuffled(pages) for _ in range(ROWS)])
    context = ForwardContext(no_compile_layers={}, attn_metadata={LAYER_NAME: _decoding(page_table)}, slot_mapping={})

    def run() -> list[Tensor]:
        selection = page_table.new_full((ROWS, indexer.topk_tokens), -1)
        with override_forward_context(context):
            hook.target.current()(
                hidden_states=gates,  # only its rows and its device count
                k_cache_prefix=LAYER_NAME,
                kv_cache=cache,
                q_quant=queries,
                q_scale=None,
                k=None,
                weights=gates,
                quant_block_size=indexer.quant_block_size,
                scale_fmt=indexer.scale_fmt,
                topk_tokens=indexer.topk_tokens,
                head_dim=indexer.head_dim,
                max_model_len=pages * PAGE,
                total_seq_lens=indexer.max_total_seq_len,
                topk_indices_buffer=selection,
                skip_k_cache_insert=True,
                use_pcp=False,
                pcp_shard_decode_requests=False,
                dense_mha_metadata_layer_name="",
                skip_topk_buffer_clear=True,
                topk_backend=indexer.indexer_op.topk_backend,
                logits_dtype=indexer.indexer_op.logits_dtype,
            )
        return [selection]

    return Probe("select", "decode", hook, run)


def _decoding(page_table: Tensor) -> Any:
    """The indexer's metadata for requests that nearly fill their pages."""
    longest = PAGE * page_table.shape[1] - 1
    lengths = longest - torch.arange(ROWS, dtype=torch.int32, device=page_table.device)
    schedule = indexer_backend.get_paged_mqa_logits_metadata(lengths[:, None], PAGE, indexer_backend.get_num_sms())
    decode = indexer_backend.DeepSeekV32IndexerDecodeMetadata(
        block_table=page_table,
        seq_lens=lengths[:, None],
        decode_lens=torch.ones_like(lengths),
        requires_padding=False,
        schedule_metadata=schedule,
    )
    return indexer_backend.DeepseekV32IndexerMetadata(
        seq_lens=lengths,
        max_seq_len=longest,
        slot_mapping=torch.full_like(lengths, -1, dtype=torch.int64),
        num_decodes=ROWS,
        num_decode_tokens=ROWS,
        num_prefills=0,
        num_prefill_tokens=0,
        decode=decode,
    )


def attend_probe(hook: Hook, layer: Any) -> Probe:
    """Two rows, of which one has fewer keys than are selected."""
    random = RandomInputs(layer.kv_cache.device)
    k = layer.topk_indices_buffer.shape[1]
    pages = cdiv(k, PAGE) + 1
    cache = torch.empty(pages, *layer.kv_cache.shape[1:], dtype=torch.uint8, device=random.device)
    random.fill_latent_slots(cache)
    queries = random.normal(1, ROWS, layer.impl.num_heads, layer.impl.q_head_size)
    slots = torch.stack([random.shuffled(pages * PAGE)[:k] for _ in range(ROWS)])[None]
    slots[0, 0, k // 2 :] = -1

    def run() -> list[Tensor]:
        schedule, _ = flashmla_sparse.get_mla_metadata()
        metadata = flashmla_sparse.FlashMLASparseMetadata.FP8KernelMetadata(
            scheduler_metadata=schedule,
            dummy_block_table=slots.new_zeros(1, 1),
            cache_lens=slots.new_full((1,), pages * PAGE),
        )
        out, log_sums = getattr(layer.impl, hook.target.name)(queries, cache, slots, metadata)
        return [out.clone(), log_sums.clone()]

    return Probe("attend", "decode", hook, run)
