"""Small checkpoints that transformers wrote, and transformers as the oracle for them."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from dsa_runtime import Engine
from tests.tensors import block_quantize

_COMMON = {
    "vocab_size": 211,
    "hidden_size": 136,
    "intermediate_size": 200,
    "moe_intermediate_size": 56,
    "num_hidden_layers": 5,
    "first_k_dense_replace": 1,
    "num_attention_heads": 3,
    "q_lora_rank": 72,
    "kv_lora_rank": 44,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 28,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,  # with fewer, many keys score exactly zero, and transformers breaks such ties at will
    "index_head_dim": 24,
    "index_topk": 19,
    "max_position_embeddings": 1000,
    "initializer_range": 0.08,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 125}
# The widths that the kernels take.
_TUNED = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 8,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "moe_intermediate_size": 128,
    "n_routed_experts": 2,
    "initializer_range": 0.03,
}
# With so many keys, one that a rounding swaps changes the logprobs far less than a lost expert does.
_STEADY = _TUNED | {"num_hidden_layers": 3, "hidden_size": 256, "n_routed_experts": 4, "index_topk": 128}
SHAPES = {
    "glm": (
        "glm_moe_dsa",
        {
            "index_topk_freq": 2,
            "index_skip_topk_offset": 2,
            "rms_norm_eps": 1e-3,
            "index_share_for_mtp_iteration": True,
        },
    ),
    "glm-wide": (
        "glm_moe_dsa",
        {
            "num_hidden_layers": 3,
            "indexer_types": ["full", "shared", "full"],
            "hidden_size": 300,
            "num_attention_heads": 5,
            "q_lora_rank": 128,
            "kv_lora_rank": 140,
            "index_head_dim": 32,
            "index_topk": 70,
            "moe_intermediate_size": 128,
            "n_shared_experts": 2,
            "norm_topk_prob": False,
            "tie_word_embeddings": True,
        },
    ),
    "deepseek": (
        "deepseek_v32",
        {
            "num_hidden_layers": 3,
            "n_routed_experts": 12,
            "n_group": 4,
            "topk_group": 2,
            "num_experts_per_tok": 3,
            "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "deepseek-scaled": (
        "deepseek_v32",
        {"num_hidden_layers": 2, "num_attention_heads": 6, "index_n_heads": 40, "rope_parameters": _YARN},
    ),
    # Four ranks divide it, and their slices cut the FP8 blocks.
    "sharded": (
        "glm_moe_dsa",
        {
            "indexer_types": ["full", "shared", "full", "full", "shared"],
            "num_attention_heads": 8,
            "intermediate_size": 512,
            "moe_intermediate_size": 200,
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "index_share_for_mtp_iteration": True,
        },
    ),
    # Every format's groups divide it, also on two ranks.
    "grouped": (
        "glm_moe_dsa",
        {
            "num_hidden_layers": 3,
            "indexer_types": ["full", "shared", "full"],
            "hidden_size": 128,
            "intermediate_size": 256,
            "moe_intermediate_size": 256,
            "num_attention_heads": 4,
            "q_lora_rank": 128,
            "kv_lora_rank": 128,
            "qk_rope_head_dim": 16,
            "v_head_dim": 64,
            "n_routed_experts": 4,
        },
    ),
    "tuned": ("glm_moe_dsa", _TUNED | {"indexer_types": ["full", "shared"]}),
    "glm-steady": ("glm_moe_dsa", _STEADY | {"indexer_types": ["full", "shared", "full"]}),
    "deepseek-steady": ("deepseek_v32", _STEADY | {"n_group": 2, "rope_parameters": _YARN}),
}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    oracle: transformers.PreTrainedModel
    weights: dict[str, torch.Tensor]  # dequantized

    def engine(self, *overrides):
        return Engine.from_overrides([f"model.path='{self.folder}'", "model.dtype=float32", *overrides])

    @torch.no_grad()
    def logprobs(self, tokens):
        """Row i is the distribution of token i + 1."""
        return self.oracle(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1)

    def token_logprobs(self, tokens):
        """That of each token after the first."""
        return self.logprobs(tokens[:-1])[range(len(tokens) - 1), tokens[1:]]


def write_checkpoint(folder, shape, fp8, mtp=False):
    config = make_config(shape)
    torch.manual_seed(0)
    _random_model(config).save_pretrained(folder, max_shard_size="500KB")
    if mtp:
        _add_mtp(folder, shape, config)
    weights = quantize_shards(folder) if fp8 else read_tensors(folder)
    mtp_prefix = f"model.layers.{config.num_hidden_layers}."
    oracle = load_oracle(config, {name: tensor for name, tensor in weights.items() if not name.startswith(mtp_prefix)})
    return Checkpoint(folder, oracle, weights)


def make_config(shape, **more):
    model_type, changes = SHAPES[shape]
    settings = _COMMON | changes | more
    return transformers.AutoConfig.for_model(
        model_type, num_key_value_heads=settings["num_attention_heads"], **settings
    )


def mtp_config(shape):
    """A model whose only layer has the MTP layer's form."""
    owners = {"indexer_types": ["full"]} if SHAPES[shape][0] == "glm_moe_dsa" else {}
    return make_config(shape, num_hidden_layers=1, first_k_dense_replace=0, **owners)


def load_oracle(config, weights):
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    oracle, report = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    for layer in oracle.model.layers:  # transformers ignores the configured epsilon here; SGLang and vLLM do not
        for norm in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm):
            norm.variance_epsilon = config.rms_norm_eps
    return oracle.eval()


def _random_model(config):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:  # gains of one and biases of zero would hide mistakes
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def _add_mtp(folder, shape, config):
    with tempfile.TemporaryDirectory() as other:
        _random_model(mtp_config(shape)).save_pretrained(other)
        drawn = {name.removeprefix("model.layers.0."): t.clone() for name, t in read_tensors(Path(other)).items()}
    hidden = config.hidden_size
    layer = {name: tensor for name, tensor in drawn.items() if not name.startswith(("model.", "lm_head"))}
    layer |= {f"{norm}.weight": 1 + 0.2 * torch.randn(hidden) for norm in ("enorm", "hnorm", "shared_head.norm")}
    layer["eh_proj.weight"] = torch.randn(hidden, 2 * hidden) * (2 * hidden) ** -0.5
    tensors = {f"model.layers.{config.num_hidden_layers}.{name}": tensor for name, tensor in layer.items()}
    add_shard(folder, tensors)


def add_shard(folder, tensors):
    save_file(tensors, folder / "mtp.safetensors")
    index = folder / "model.safetensors.index.json"
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | dict.fromkeys(tensors, "mtp.safetensors"))


def read_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def edit_json(path, **changes):
    """A change to None removes the key."""
    values = json.loads(path.read_text()) | changes
    removed = {key for key, value in changes.items() if value is None}
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in removed}))


def quantize_shards(folder, plain=("weights_proj.weight", "gate.weight")):
    """Rewrite the shards in the published FP8 form, and return what they now mean."""
    dequantized = {}
    files = {}
    for path in folder.glob("*.safetensors"):
        tensors = load_file(path)
        for name, tensor in list(tensors.items()):
            if tensor.ndim == 2 and ".layers." in name and not any(part in name for part in plain):
                values, scale = block_quantize(tensor)
                tensors[name] = values
                tensors[f"{name}_scale_inv"] = scale
                tensor = values.float() * torch.kron(scale, torch.ones(128, 128))[: len(values), : values.shape[1]]
            dequantized[name] = tensor.clone()
        path.unlink()
        save_file(tensors, path)
        files |= dict.fromkeys(tensors, path.name)
    edit_json(folder / "model.safetensors.index.json", weight_map=files)
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=quantization)
    return dequantized


def random_prompts(*lengths, vocab=_COMMON["vocab_size"]):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(vocab, (length,), generator=generator).tolist() for length in lengths]
