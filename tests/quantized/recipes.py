"""Small checkpoints that mix formats as the published ones do, with transformers on their decoded weights as oracle."""

import re
import shutil
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tests.checkpoints import edit_json
from tests.quantized import packers

MTP = r"\.layers\.3\."
ROUTED = r"\.experts\."
EXPERTS = r"experts\."
PROJECTIONS = r"(?<!weights|....\.eh)_proj|wq_b|wk"  # the published checkpoints leave those two unquantized


class Recipe(NamedTuple):
    config: dict
    rules: list  # pairs of a pattern and a packer or None; the first whose pattern is in a matrix's name decides


def compressed(groups, ignore=()):
    """`groups` pairs each scheme with its targets."""
    config_groups = {
        f"group_{number}": scheme.model_dump(mode="json") | {"targets": targets}
        for number, (scheme, targets) in enumerate(groups)
    }
    return {"quant_method": "compressed-tensors", "config_groups": config_groups, "ignore": ["lm_head", *ignore]}


def compressed_everywhere(scheme, packer):
    config = compressed([(scheme, ["Linear"])], ignore=[f"re:.*{MTP}"])
    return Recipe(config, [(MTP, None), (PROJECTIONS, packer)])


def compressed_experts(scheme, packer, other_scheme, other_packer):
    config = compressed([(other_scheme, ["Linear"]), (scheme, [f"re:.*{ROUTED}"])])
    return Recipe(config, [(ROUTED, packer), (PROJECTIONS, other_packer)])


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK = {
    "quant_method": "quark",
    "global_quant_config": {
        "weight": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    },
    "exclude": ["*self_attn*", "model.layers.0.*"],
}
QUARK_BLOCKS = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}}
QUARK_CHANNELS = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}
RECIPES = {
    # As NVIDIA's GLM-5.2, whose MTP layer is not always listed.
    "modelopt": Recipe(
        MODELOPT | {"ignore": ["model.layers.0*", "*.self_attn*", "*.shared_experts*"]},
        [(MTP, None), (ROUTED, packers.modelopt_nvfp4)],
    ),
    # As NVIDIA's DeepSeek-V3.2.
    "modelopt-dense": Recipe(
        MODELOPT | {"ignore": ["*indexer*", "*kv_*", "*q_?_proj"]},
        [(MTP, None), (r"mlp\..*_proj|o_proj", packers.modelopt_nvfp4)],
    ),
    "quark": Recipe(
        QUARK | {"layer_quant_config": {"model.layers.3.*": QUARK_BLOCKS}},
        [(f"{MTP}.*{EXPERTS}", packers.block_fp8), (EXPERTS, packers.quark_mxfp4)],
    ),
    "quark-channels": Recipe(
        QUARK | {"exclude": [], "layer_quant_config": {"*self_attn*": QUARK_CHANNELS}},
        [(f"self_attn.*({PROJECTIONS})", packers.quark_channel_fp8), (PROJECTIONS, packers.quark_mxfp4)],
    ),
    "w4afp8": Recipe(
        {"quant_method": "w4afp8", "group_size": 128}, [(ROUTED, packers.w4afp8), (PROJECTIONS, packers.deepseek_fp8)]
    ),
    "nvfp4": compressed_everywhere(packers.preset("NVFP4"), packers.nvfp4),
    "mxfp4": compressed_everywhere(packers.preset("MXFP4"), packers.mxfp4),
    "int4-32-asymmetric": compressed_everywhere(packers.int4_scheme(32, False), packers.int4(32, False)),
    "int4-64": compressed_experts(
        packers.int4_scheme(64, True), packers.int4(64), packers.int4_scheme(128, False), packers.int4(128, False)
    ),
    "int4-128-block-fp8": compressed_experts(
        packers.int4_scheme(128, True), packers.int4(128), packers.preset("FP8_BLOCK"), packers.block_fp8
    ),
    "channel-fp8": compressed_everywhere(packers.preset("FP8_DYNAMIC"), packers.channel_fp8),
    # The experts' two stacks need different ops.
    "nvfp4-block-fp8-down": Recipe(
        compressed([(packers.preset("FP8_BLOCK"), ["re:.*down_proj"]), (packers.preset("NVFP4"), ["re:.*(gate|up)_"])]),
        [("down_proj", packers.block_fp8), ("(gate|up)_proj", packers.nvfp4)],
    ),
}


def quantize(weights, rules):
    """The tensors to store, and the weights that they mean."""
    stored = {}
    decoded = {}
    for name, weight in weights.items():
        is_matrix = weight.ndim == 2 and ".layers." in name
        packer = next((packer for pattern, packer in rules if is_matrix and re.search(pattern, name)), None)
        if packer is None:
            stored[name] = weight.clone()
            decoded[name] = weight.clone()
            continue
        tensors, decoded[name] = packer(weight)
        stored |= {name.removesuffix("weight") + key: tensor.contiguous() for key, tensor in tensors.items()}
    return stored, decoded


def write_quantized(folder, model, recipe):
    """`model`, an unquantized `Checkpoint`, by a recipe."""
    # An up projection's global scale is then far from its gate's.
    weights = {name: weight / 3 if "up_proj" in name else weight for name, weight in model.weights.items()}
    stored, decoded = quantize(weights, recipe.rules)
    folder.mkdir(exist_ok=True)
    save_file(stored, folder / "model.safetensors")
    shutil.copy(model.folder / "config.json", folder)
    edit_json(folder / "config.json", quantization_config=recipe.config)
    return replace(model, folder=folder, oracle=_with_weights(model.oracle, decoded), weights=decoded)


def _with_weights(oracle, weights):
    """A copy of transformers' model, whose matrices are these."""
    oracle = deepcopy(oracle)
    for name, tensor in oracle.state_dict().items():
        if name.endswith("experts.gate_up_proj"):
            for expert, matrix in enumerate(tensor):
                prefix = f"{name.removesuffix('gate_up_proj')}{expert}"
                matrix.copy_(torch.cat([weights[f"{prefix}.gate_proj.weight"], weights[f"{prefix}.up_proj.weight"]]))
        elif name.endswith("experts.down_proj"):
            for expert, matrix in enumerate(tensor):
                matrix.copy_(weights[f"{name.removesuffix('down_proj')}{expert}.down_proj.weight"])
        elif tensor.ndim == 2 and name.endswith(".weight") and ".layers." in name:
            tensor.copy_(weights[name.replace(".forget_gate.", ".")])
    return oracle
