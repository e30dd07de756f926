"""The published checkpoints: their hub ids, and their shapes in config.json's terms for use without a download."""

from typing import Any

_COMMON = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}

HUB_IDS = {
    "glm-5.2": "zai-org/GLM-5.2-FP8",
    "glm-5.2-nvfp4": "nvidia/GLM-5.2-NVFP4",
    "deepseek-v3.2": "deepseek-ai/DeepSeek-V3.2",
    "glm-5.3-flash": "zai-org/GLM-5.3-Flash",
}

CONFIGS: dict[str, dict[str, Any]] = {
    "glm-5.2": _COMMON
    | {
        "model_type": "glm_moe_dsa",
        "vocab_size": 154880,
        "eos_token_id": [154820, 154827, 154829],
        "max_position_embeddings": 1048576,
        "num_hidden_layers": 78,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "rms_norm_eps": 1e-5,
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "rope_theta": 8e6,
        "index_n_heads": 32,
        "index_topk_freq": 4,
        "index_skip_topk_offset": 3,
        "index_share_for_mtp_iteration": True,
        "n_group": 1,
        "topk_group": 1,
    },
    "deepseek-v3.2": _COMMON
    | {
        "model_type": "deepseek_v32",
        "vocab_size": 129280,
        "eos_token_id": 1,
        "max_position_embeddings": 163840,
        "num_hidden_layers": 61,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "rope_theta": 1e4,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "original_max_position_embeddings": 4096,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        "index_n_heads": 64,
        "n_group": 8,
        "topk_group": 4,
    },
    "glm-5.3-flash": {
        "model_type": "glm5_next",
        "quantization_config": _COMMON["quantization_config"],
        "text_config": _COMMON
        | {
            "vocab_size": 154880,
            "eos_token_id": [154820, 154827, 154829],
            "max_position_embeddings": 1048576,
            "num_hidden_layers": 45,
            "layer_types": ["deepseek_sparse_attention" if n % 4 == 3 else "linear_attention" for n in range(45)],
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "swiglu_limit": 10.0,
            "rms_norm_eps": 1e-5,
            "num_attention_heads": 64,
            "q_lora_rank": 1536,
            "qk_nope_head_dim": 256,
            "qk_rope_head_dim": 0,
            "v_head_dim": 256,
            "index_n_heads": 32,
            "index_kpool": 4,
            "indexer_rope_interleave": True,
            "index_share_for_mtp_iteration": True,
            "n_routed_experts": 288,
            "n_group": 1,
            "topk_group": 1,
            "linear_attn_config": {
                "num_heads": 64,
                "head_dim": 128,
                "short_conv_kernel_size": 4,
                "gate_lower_bound": -5,
            },
            "hc_mult": 4,
            "hc_sinkhorn_iters": 20,
            "hc_eps": 1e-6,
        },
    },
}

# NVIDIA quantizes only the routed experts, and not those of the MTP layer.
CONFIGS["glm-5.2-nvfp4"] = CONFIGS["glm-5.2"] | {
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": ["model.layers.[012].*", "model.layers.78.*", "*.self_attn.*", "*.shared_experts.*"],
    }
}
