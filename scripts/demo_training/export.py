"""Writing the model as a GLM-5.2-FP8 checkpoint, and reading it back."""

import json
import math
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

from demo_training.model import Model
from demo_training.recipe import MAX_FOLDER_BYTES, Shape
from demo_training.tokenizer import END, SPECIAL_TOKENS, USER

BLOCK = 128
FP8_MAX = 448.0
SCALE_SUFFIX = "_scale_inv"
TRANSFORMERS_INDEX = "transformers.safetensors.index.json"
TRANSFORMERS_SCALES = "transformers_scales/scales.safetensors"  # in a folder, where other engines do not look
BF16_MATRICES = ("embed_tokens.weight", "lm_head.weight", "eh_proj.weight", "weights_proj.weight", "mlp.gate.weight")


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values, and for each 128x128 block the factor that restores them."""
    rows, columns = matrix.shape
    padded = F.pad(matrix, (0, -columns % BLOCK, 0, -rows % BLOCK))
    peaks = padded.abs().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).amax((1, 3))
    scales = peaks.clamp(min=1e-8) / FP8_MAX
    return (matrix / _spread(scales, matrix)).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scales


def save_model(model: Model, folder: Path) -> None:
    tensors = {}
    for name, view in _checkpoint_views(model).items():
        weight = view.cpu().contiguous()
        if name.endswith("e_score_correction_bias"):
            tensors[name] = weight
        elif weight.ndim == 1 or name.endswith(BF16_MATRICES):
            tensors[name] = weight.bfloat16()
        else:
            tensors[name], tensors[name + SCALE_SUFFIX] = quantize(weight)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    unquantized = {
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if tensor.dtype != torch.float8_e4m3fn and not name.endswith(SCALE_SUFFIX)
    }
    config = _config(model.shape, sorted(unquantized))
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    save_for_transformers(folder)


def save_for_transformers(folder: Path) -> None:
    """Add the files with which transformers can dequantize the checkpoint in `folder`.

    transformers takes a matrix's blocks to be equal, which they are not if 128 does not divide it. So such a matrix's
    scales are stored again for smaller blocks, in a file that only transformers reads. It must sort last, to win.
    """
    tensors = load_file(folder / "model.safetensors")
    finer = {}
    for name, matrix in tensors.items():
        if name + SCALE_SUFFIX in tensors and any(size % BLOCK and size > BLOCK for size in matrix.shape):
            rows, columns = (math.gcd(size, BLOCK) for size in matrix.shape)
            finer[name + SCALE_SUFFIX] = _spread(tensors[name + SCALE_SUFFIX], matrix)[::rows, ::columns].contiguous()
    (folder / TRANSFORMERS_SCALES).parent.mkdir(exist_ok=True)
    save_file(finer, folder / TRANSFORMERS_SCALES, metadata={"format": "pt"})
    files = dict.fromkeys(tensors, "model.safetensors") | dict.fromkeys(finer, TRANSFORMERS_SCALES)
    index = {"metadata": {}, "weight_map": files}
    (folder / TRANSFORMERS_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def read_weights(folder: Path) -> dict[str, Tensor]:
    """The checkpoint's weights, dequantized to float32."""
    tensors = load_file(folder / "model.safetensors")
    weights = {name: tensor.float() for name, tensor in tensors.items() if not name.endswith(SCALE_SUFFIX)}
    for name, weight in weights.items():
        if name + SCALE_SUFFIX in tensors:
            weight *= _spread(tensors[name + SCALE_SUFFIX], weight)
    return weights


def load_model(shape: Shape, folder: Path) -> Model:
    model, weights = Model(shape), read_weights(folder)
    for name, view in _checkpoint_views(model).items():
        view.copy_(weights[name])
    return model.eval()


def check_size(folder: Path, most: int = MAX_FOLDER_BYTES) -> int:
    size = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
    if size >= most:
        raise ValueError(f"{folder} holds {size:,} bytes; the wheel has room for {most:,}")
    return size


def _spread(scales: Tensor, matrix: Tensor) -> Tensor:
    return scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: matrix.shape[0], : matrix.shape[1]]


def _checkpoint_views(model: Model) -> dict[str, Tensor]:
    """The model's own storage under the checkpoint's names, with the stacked experts taken apart."""
    shape = model.shape
    experts = [f"experts.{expert}" for expert in range(shape.n_routed_experts)] + ["shared_experts"]
    views: dict[str, Tensor] = {}
    for name, tensor in model.state_dict().items():
        name = name.replace("mtp.", f"layers.{shape.num_hidden_layers}.")
        name = name if name.startswith("lm_head") else f"model.{name}"
        if tensor.ndim == 3:
            mlp, _, projection = name.rpartition(".")
            views |= {f"{mlp}.{expert}.{projection}.weight": tensor[i] for i, expert in enumerate(experts)}
        else:
            views[name] = tensor
    return views


def _config(shape: Shape, unquantized: list[str]) -> dict[str, object]:
    layers = range(shape.num_hidden_layers)
    return {
        **{name: value for name, value in asdict(shape).items() if name != "rope_theta"},
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "dtype": "bfloat16",
        "transformers_weights": TRANSFORMERS_INDEX,
        "use_cache": True,
        "tie_word_embeddings": False,
        "eos_token_id": [SPECIAL_TOKENS.index(END), SPECIAL_TOKENS.index(USER)],
        "pad_token_id": SPECIAL_TOKENS.index(END),
        "attention_bias": False,
        "attention_dropout": 0.0,
        "num_key_value_heads": shape.num_attention_heads,
        "head_dim": shape.qk_nope_head_dim,  # As in GLM-5.2, where it is not the RoPE width either.
        "qk_head_dim": shape.qk_nope_head_dim + shape.qk_rope_head_dim,
        "rope_interleave": True,
        "rope_parameters": {"rope_theta": shape.rope_theta, "rope_type": "default"},
        "indexer_rope_interleave": True,
        "indexer_types": ["full" if shape.owns_indexer(layer) else "shared" for layer in layers],
        "index_topk_pattern": None,
        "index_share_for_mtp_iteration": True,
        "num_nextn_predict_layers": 1,
        "hidden_act": "silu",
        "mlp_layer_types": ["dense" if shape.is_dense(layer) else "sparse" for layer in layers],
        "moe_layer_freq": 1,
        "moe_router_dtype": "float32",
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "dequantize": True,  # for transformers, whose FP8 layers would not take the finer scales
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": unquantized,
        },
    }
