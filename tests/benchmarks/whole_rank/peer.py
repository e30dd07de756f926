"""SGLang 0.5.17, with one rank's shapes as a whole model. So it samples over an eighth of the vocabulary.

Its scheduler and its detokenizer are spawned processes. Each starts in a function of this module, and so imports it
first. That is why the preparations stand at the top level.
"""

import asyncio
import json
import os
import time
import zlib
from functools import partial
from statistics import fmean

import torch
import transformers

from dsa_runtime.config.presets import CONFIGS
from tests.benchmarks.whole_rank.load import CACHE_TOKENS, MAX_REQUESTS, SAMPLED, VOCAB

os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "FLASHINFER_USE_CUDA_NORM": "1",
    "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",  # its dense prefill would need FlashAttention-3
}
_register = transformers.AutoConfig.register


def _register_again(name, config, exist_ok=False):
    """Newer releases of transformers already have some of the configs that SGLang brings."""
    _register(name, config, exist_ok=True)


transformers.AutoConfig.register = staticmethod(_register_again)

RANKS = 8
EXPERT_SETS = 2  # where the layers share them
DIVIDED = "num_attention_heads", "moe_intermediate_size", "intermediate_size", "vocab_size"
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "kv_cache_dtype": "fp8_e4m3",
    "context_length": 131072,
    "max_total_tokens": CACHE_TOKENS,
    "max_running_requests": MAX_REQUESTS,
    "cuda_graph_bs_decode": [1, 2, 4, 8, 16, 24, 32, 64],
    "mem_fraction_static": 0.88,
    "watchdog_timeout": 900,
}
THREE_MTP_DRAFTS = {
    "speculative_algorithm": "EAGLE",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
    "speculative_draft_load_format": "dummy",
}


def rank_config(layers=None):
    """GLM-5.2's config.json, with what tensor parallelism divides cut to one rank's part."""
    preset = CONFIGS["glm-5.2"]
    spelled_out = transformers.AutoConfig.for_model(**preset).to_dict()
    config = {key: value for key, value in spelled_out.items() if key != "layer_types"}
    config |= {key: preset[key] // RANKS for key in DIVIDED}
    assert config["vocab_size"] == VOCAB
    if layers is not None:
        config["num_hidden_layers"] = layers
        config |= {key: config[key][:layers] for key in ("indexer_types", "mlp_layer_types")}
    return config | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "dtype": "bfloat16",
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": preset["qk_nope_head_dim"],
        "eos_token_id": [1],
        "pad_token_id": 0,
        "num_nextn_predict_layers": 1,
        "moe_layer_freq": 1,
        "moe_router_dtype": "float32",
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "rope_interleave": True,
        "indexer_rope_interleave": True,
        "quantization_config": preset["quantization_config"] | {"activation_scheme": "dynamic", "fmt": "e4m3"},
    }


def random_tensor(name, like):
    """Values that keep activations near unit size. With SGLang's own, all rows would go to the same few experts."""
    generator = torch.Generator(like.device).manual_seed(zlib.crc32(name.encode()))
    normal = torch.randn(like.shape, generator=generator, device=like.device)
    fp8_spread = 64
    if "scale_inv" in name:
        inputs = 128 * like.shape[-1]
        return (1 + normal / 8) / (fp8_spread * inputs**0.5)
    if like.element_size() == 1:
        return normal.mul_(fp8_spread).clamp_(-448, 448)
    if like.dim() == 1:
        return normal / 100 if name.endswith("bias") else 1 + normal / 10
    return normal if "embed_tokens" in name else normal / like.shape[-1] ** 0.5


def fill_weights(model):
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim():
            tensor.copy_(random_tensor(name, tensor))


def share_experts():
    """Make room on the card: the layers share a few sets of experts.

    The work stays the same, since a set is many times as large as the L2 cache and each layer has a router of its own.
    """
    from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod

    create_weights = Fp8MoEMethod.create_weights
    layers = []

    def create_and_share(method, layer, **options):
        create_weights(method, layer, **options)
        layers.append(layer)
        owner = layers[(len(layers) - 1) % EXPERT_SETS]
        layer.w13_weight.data, layer.w2_weight.data = owner.w13_weight.data, owner.w2_weight.data

    Fp8MoEMethod.create_weights = create_and_share


def use_the_h200s_settings():
    """SGLang has tuned these experts' kernels only for the H200. An H100 has the same processor."""
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config

    fused_moe_triton_config.get_device_name = lambda: "NVIDIA H200"


def run_scheduler(*arguments, shares_the_card=False, **keywords):
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = fill_weights
    is_h100 = "H100" in torch.cuda.get_device_name()
    if is_h100:
        use_the_h200s_settings()
    if is_h100 or shares_the_card:  # the whole rank needs an H200 to itself
        share_experts()
    run_scheduler_process(*arguments, **keywords)


def run_detokenizer(*arguments, **keywords):
    from sglang.srt.managers.detokenizer_manager import run_detokenizer_process

    run_detokenizer_process(*arguments, **keywords)


def end_with_parent():
    """SGLang's scheduler ends with this process. So a killed benchmark then leaves nothing on the card."""
    from sglang.srt.utils import kill_itself_when_parent_died

    kill_itself_when_parent_died()


class Rank:
    def __init__(self, spec, folder, layers=None, scheduler=run_scheduler, **options):
        from sglang.srt.entrypoints.engine import Engine

        class WithRandomWeights(Engine):
            run_scheduler_process_func = staticmethod(scheduler)
            run_detokenizer_process_func = staticmethod(run_detokenizer)

        (folder / "config.json").write_text(json.dumps(rank_config(layers)))
        drafts = THREE_MTP_DRAFTS if spec == "mtp" else {}
        self.engine = WithRandomWeights(model_path=str(folder), **OPTIONS | drafts | options)

    def generate(self, prompts, tokens, sampling):
        outputs = self.engine.generate(input_ids=prompts, sampling_params=_params(tokens, sampling))
        reports = [output["meta_info"] for output in outputs]
        assert all(report["completion_tokens"] == tokens for report in reports)
        return reports

    def full_rounds(self, prompts, tokens, sampling):
        """With random weights SGLang accepts hardly any draft, so its requests end together."""
        rounds = [report.get("spec_verify_ct") or tokens - 1 for report in self.generate(prompts, tokens, sampling)]
        assert max(rounds) - fmean(rounds) < 1, f"the last rounds lacked some requests: {rounds}"
        return max(rounds)

    def stream(self, arrivals):
        async def all_of_them():
            return await asyncio.gather(*map(partial(self._stream_one, time.perf_counter()), arrivals))

        return self.engine.loop.run_until_complete(all_of_them())

    def close(self):
        self.engine.shutdown()

    async def _stream_one(self, started, arrival):
        await asyncio.sleep(arrival.seconds)
        params = _params(arrival.tokens, SAMPLED)
        chunks = await self.engine.async_generate(input_ids=arrival.prompt, sampling_params=params, stream=True)
        return [time.perf_counter() - started async for _ in chunks]


def _params(tokens, sampling):
    return {"max_new_tokens": tokens, "ignore_eos": True, "temperature": 0} | sampling
