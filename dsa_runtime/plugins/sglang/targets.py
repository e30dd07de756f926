"""The methods of SGLang that the plugin replaces, in each release that it supports."""

from typing import NamedTuple

from dsa_runtime.plugins.hooks import Target

INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer:Indexer"
BACKEND = "sglang.srt.layers.attention.dsa_backend:DeepseekSparseAttnBackend"
RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"


class Targets(NamedTuple):
    """One release's methods."""

    start_up: Target  # once it returns, the weights and caches exist, and no graph has been captured
    prologue: Target
    select: Target  # in decode and verify
    select_prefill: Target
    attend: Target  # in decode and verify, and in the prefill that `attend_prefill` leaves
    attend_prefill: Target


_START_UP = Target(RUNNER, "init_attention_backends", "self")
_PROLOGUE = Target(
    INDEXER,
    "_fused_q_prepare_and_store",
    "self x q_lora positions forward_batch layer_id act_quant num_tokens enable_dual_stream",
)
_SELECTION = "forward_batch layer_id q_fp8 weights metadata"
_SELECT = Target(INDEXER, "_get_topk_paged", f"self {_SELECTION}")
_ATTENTION = "q_all kv_cache v_head_dim sm_scale layer metadata page_table_1"
_EXTEND = "q k v layer forward_batch save_kv_cache q_rope k_rope topk_indices cos_sin_cache is_neox llama_4_scaling"

RELEASES = {
    "0.5.17": Targets(
        _START_UP,
        _PROLOGUE,
        _SELECT,
        Target(INDEXER, "_get_topk_ragged", f"self enable_dual_stream {_SELECTION} topk_result"),
        Target(BACKEND, "_forward_flashmla_kv", f"self {_ATTENTION}"),
        Target(BACKEND, "forward_extend", f"self {_EXTEND}"),
    ),
    "1.0.1": Targets(
        _START_UP,
        _PROLOGUE,
        _SELECT,
        Target(INDEXER, "_get_topk_ragged", f"self {_SELECTION} topk_result x"),
        Target(BACKEND, "_forward_flashmla_kv", f"self {_ATTENTION} forward_batch dcp_partial"),
        Target(BACKEND, "forward_extend", f"self {_EXTEND} attn_sink asm_q8"),
    ),
}
