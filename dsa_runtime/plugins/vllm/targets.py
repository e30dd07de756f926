"""The functions of vLLM that the plugin replaces."""

from dsa_runtime.plugins.hooks import Target

RELEASES = ("0.36.0",)

# When it is called, the weights and caches exist, and the graphs that will serve have not been captured.
START_UP = Target("vllm.v1.worker.gpu_worker:Worker", "compile_or_warm_up_model", "self")
# The model imports this function by name, so it is replaced in the model's module.
SELECT = Target(
    "vllm.models.deepseek_v32.attention",
    "sparse_attn_indexer",
    """hidden_states k_cache_prefix kv_cache q_quant q_scale k weights quant_block_size scale_fmt topk_tokens head_dim
    max_model_len total_seq_lens topk_indices_buffer skip_k_cache_insert use_pcp pcp_shard_decode_requests
    dense_mha_metadata_layer_name use_fp4_cache dcp_rank dcp_world_size cp_kv_cache_interleave_size
    skip_topk_buffer_clear candidate_blocks candidate_block_size candidate_write topk_backend logits_dtype
    dcp_direct_topk_max_rows""",
)
# This one is replaced in our subclass of its owner, which inherits it until then.
ATTEND = Target(
    "dsa_runtime.plugins.vllm.backend:SparseImpl",
    "_fp8_flash_mla_kernel",
    "self q kv_c_and_k_pe_cache topk_indices kernel_metadata topk_length",
)
