"""Why an op cannot be replaced in a given SGLang server. An obstacle is a reason, or None.

An attribute that is read with a default exists only in SGLang 1.0.1.
"""

from typing import Any

from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.runtime_context import get_exec

from dsa_runtime.memory.layout import FP8
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.plugins import limits

ARCHITECTURES = ("GlmMoeDsaForCausalLM", "DeepseekV32ForCausalLM")


def server_obstacle(runner: Any, indexers: list[Any]) -> str | None:
    """What rules out every op."""
    architecture = runner.model_config.hf_config.architectures[0]
    backend = runner.attn_backend
    if architecture not in ARCHITECTURES:
        return f"the model is a {architecture}, and the plugin supports {' and '.join(ARCHITECTURES)}"
    if type(backend) is not DeepseekSparseAttnBackend:
        return f"the attention backend is a {type(backend).__name__}, not SGLang's plain one for DSA"
    if not indexers:
        return "this rank has no layer with an indexer"
    if not has_plain_pool(backend):
        return f"the KV cache is a {type(backend.token_to_kv_pool).__name__}, not the plain one with pages of {PAGE}"
    if backend.token_to_kv_pool.post_capture_active:
        return "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING is set, so the KV cache has no memory yet for the comparison"
    decode_context_ranks = getattr(backend, "attn_dcp_size", runner.server_args.dcp_size)
    if indexers[0].dsa_enable_prefill_cp or decode_context_ranks > 1:
        return "the server uses context parallelism"
    if get_exec().deterministic.enable_deterministic_inference:  # other flags than its own turn it on too
        return "the server uses deterministic inference, and our kernels' bits depend on the batch"
    if getattr(getattr(backend, "runner_ids", None), "reads_are_translated", False):
        return "the server uses the unified memory pool"
    if getattr(backend, "dsa_fp4_index_k", False):
        return "the server uses the FP4 indexer"
    return limits.device_obstacle(backend.req_to_token.device)


def has_plain_pool(backend: Any) -> bool:
    """Whether each layer's caches lie whole on this rank. HiSparse and the sharded caches are subclasses."""
    pool = backend.token_to_kv_pool
    return type(pool) is DSATokenToKVPool and pool.page_size == PAGE


def prologue_obstacle(indexer: Any) -> str | None:
    if not indexer.use_dsa_indexer_fusion or indexer.rotary_emb.is_neox_style:
        return "SGLang does not run its fused, interleaved prologue for this model"
    if not hasattr(indexer.wq_b, "weight_scale_inv") or indexer.wq_b.weight.dtype != FP8:
        return "the indexer's wq_b is not a plain FP8 layer with 128 x 128 block scales"
    if getattr(indexer.wq_b, "set_lora", False) or getattr(indexer.wk_weights_proj, "set_lora", False):
        return "the indexer has a LoRA adapter"
    if getattr(indexer.k_norm, "bias", None) is None or getattr(indexer, "ssmax_scaling_s", None) is not None:
        return "the indexer's norm or gates are not GLM-5.2's"
    return None


def select_obstacle(indexer: Any, backend: Any) -> str | None:
    if not backend.use_fused_topk:
        return "SGLang's top-k is not fused with its page table, as with SGLANG_DSA_FUSE_TOPK=0"
    if indexer.n_heads not in limits.INDEX_HEADS:
        return f"the indexer has {indexer.n_heads} heads, not 32 or 64"
    if indexer.num_init_tokens or indexer.num_local_tokens:
        return "the model always selects its first or last tokens"
    return None


def attend_obstacle(backend: Any) -> str | None:
    if not backend.dsa_kv_cache_store_fp8 or backend.dsa_decode_impl != "flashmla_kv":
        return "it needs --kv-cache-dtype fp8_e4m3 and --dsa-decode-backend flashmla_kv"
    return limits.heads_obstacle(backend.num_q_heads)


def prefill_takes_slots(backend: Any) -> bool:
    """Whether sparse prefill gives its selections to FlashMLA's FP8 kernel as they are, which is as slots."""
    is_flashmla_on_fp8 = backend.dsa_kv_cache_store_fp8 and backend.dsa_prefill_impl == "flashmla_kv"
    return is_flashmla_on_fp8 and backend.use_fused_topk and has_plain_pool(backend)
