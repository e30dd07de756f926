"""One layer of SGLang's real indexer, attention backend and caches on a CPU, with stand-ins for the CUDA kernels."""

import inspect
import sys
import textwrap
from types import SimpleNamespace

import torch
import transformers
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.model_runner import ModelRunner

from tests.plugins import stand_ins
from tests.tensors import BF16, FP8, angle_table, random_weight

HIDDEN, RANK, INDEX_HEADS, TOP_K, CONTEXT = 256, 256, 32, 512, 1024
SERVER_ARGS = {
    "device": "cpu",
    "dsa_prefill_backend": "flashmla_kv",
    "dsa_decode_backend": "flashmla_kv",
    "speculative_num_draft_tokens": 4,
}


def best_slots(self, logits, lengths, topk, topk_transform_method, attn_metadata, row_starts=None, **_):
    positions = stand_ins.best_positions(logits, lengths, topk, row_starts)
    table = attn_metadata.page_table_1
    if row_starts is not None:
        table = table[attn_metadata.token_to_batch_idx]
    return stand_ins.slots_of_positions(table, positions)


def lengths_by_row(new_tokens, lengths, *_):
    pairs = zip(new_tokens.tolist(), lengths.tolist(), strict=True)
    return torch.cat([torch.arange(length - new + 1, length + 1) for new, length in pairs]).int()


def stand_in_for_cuda(monkeypatch):
    def nothing(*_, **__):
        return torch.zeros(1)

    deep_gemm = SimpleNamespace(
        get_num_sms=lambda: 132,
        get_paged_mqa_logits_metadata=nothing,
        fp8_paged_mqa_logits=stand_ins.paged_logits,
        fp8_mqa_logits=stand_ins.ragged_logits,
    )
    in_indexer = {
        "_is_cuda": True,
        "deep_gemm": deep_gemm,
        "get_rope_wrapper": lambda *_, is_neox_style, **__: SimpleNamespace(is_neox_style=is_neox_style),
        "resolve_num_sms": deep_gemm.get_num_sms,
        "resolve_paged_mqa_logits_metadata_fn": lambda: nothing,
        "resolve_fp8_paged_mqa_logits_fn": lambda: stand_ins.paged_logits,
        "resolve_fp8_mqa_logits_fn": lambda: stand_ins.ragged_logits,
        "can_use_dsa_fused_store": lambda *_: True,
        "fused_q_indexer_rope_first_quant": stand_ins.finish_queries,
        "fused_k_indexer_norm_rope_store": stand_ins.store_keys,
    }
    for name, value in in_indexer.items():
        monkeypatch.setattr(dsa_indexer, name, value, raising=False)
    flash_mla = SimpleNamespace(
        get_mla_metadata=lambda **_: (None, None), flash_mla_with_kvcache=stand_ins.sparse_attention
    )
    for module in ("sgl_kernel.flash_mla", "sglang.kernels.ops.attention.flash_mla_interface"):
        monkeypatch.setitem(sys.modules, module, flash_mla)
    monkeypatch.setattr(dsa_backend, "seqlens_expand_triton", lengths_by_row)
    monkeypatch.setattr(DSATokenToKVPool, "_write_mla_kv_buffer", staticmethod(stand_ins.store_latents))
    monkeypatch.setattr(DSATopKBackend, "topk_transform", best_slots)
    monkeypatch.setattr(DSATopKBackend, "should_use_topk_v2", lambda self: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr("dsa_runtime.plugins.limits.is_hopper", lambda device: True)
    # The prefill's selection insists on a numbered device, which a CPU is not.
    source = textwrap.dedent(inspect.getsource(dsa_indexer.Indexer._get_topk_ragged)).replace("device.index", "0")
    found = {}
    exec("from __future__ import annotations\n" + source, vars(dsa_indexer), found)
    monkeypatch.setattr(dsa_indexer.Indexer, "_get_topk_ragged", found["_get_topk_ragged"])
    # The rank below has its backend from the start.
    monkeypatch.setattr(ModelRunner, "init_attention_backends", lambda self: None)


def make_indexer(config):
    indexer = dsa_indexer.Indexer(
        HIDDEN, INDEX_HEADS, 128, 64, TOP_K, RANK, CONTEXT, 10000, 0, "ue8m0", is_neox_style=False, config=config
    )
    indexer.requires_grad_(False)
    indexer.wk_weights_proj.weight.copy_(random_weight(128 + INDEX_HEADS, HIDDEN, False)[0])
    indexer.k_norm.weight.normal_()
    indexer.k_norm.bias.normal_()
    indexer.rotary_emb.cos_sin_cache = angle_table(CONTEXT)  # in float32, as on a GPU
    projection = indexer.wq_b
    projection.weight.data, projection.weight_scale_inv = random_weight(INDEX_HEADS * 128, RANK, True)
    projection.forward = lambda x: (stand_ins.fp8_linear(x, projection.weight, projection.weight_scale_inv), None)
    return indexer


def make_runner(server_args, heads=8, fp8=True):
    """What the plugin and the attention backend read of a `ModelRunner`."""
    config = transformers.PretrainedConfig(
        architectures=["GlmMoeDsaForCausalLM"], index_topk=TOP_K, index_head_dim=128, index_n_heads=INDEX_HEADS
    )
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    dtype = FP8 if fp8 else BF16
    pool = DSATokenToKVPool(
        size=4 * CONTEXT,
        page_size=64,
        dtype=dtype,
        layer_num=1,
        device="cpu",
        index_head_dim=128,
        enable_memory_saver=False,
        kv_cache_dim=656 if fp8 else 576,
        **widths,
    )
    expanded = RadixAttention(heads, 256, 0.1, num_kv_heads=heads, layer_id=0, v_head_dim=256)
    absorbed = RadixAttention(heads, 576, 0.1, num_kv_heads=1, layer_id=0, v_head_dim=512)
    runner = SimpleNamespace(
        device="cpu",
        page_size=64,
        server_args=server_args,
        model=torch.nn.ModuleList([make_indexer(config), expanded, absorbed]),
        model_config=SimpleNamespace(
            hf_config=config, context_len=CONTEXT, num_attention_heads=heads, qk_nope_head_dim=192, **widths
        ),
        token_to_kv_pool=pool,
        req_to_token_pool=ReqToTokenPool(4, CONTEXT, "cpu", False),
        kv_cache_dtype=dtype,
        hisparse_coordinator=None,
        runner_ids=None,
        is_draft_worker=False,
        max_running_requests=4,
    )
    runner.attn_backend = dsa_backend.DeepseekSparseAttnBackend(runner)
    return runner
