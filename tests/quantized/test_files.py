"""What is refused, and what `plan` makes of a quantized checkpoint."""

import json
import shutil

import pytest
import torch

from dsa_runtime import DsaError
from dsa_runtime.config import presets
from dsa_runtime.config.architectures import parse_shapes
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.tools.plan import plan
from tests.checkpoints import edit_json, read_tensors
from tests.marks import slow
from tests.models.test_loading import rewrite, run
from tests.quantized import packers
from tests.quantized.recipes import MODELOPT, QUARK, compressed

EXPERT = "model.layers.1.mlp.experts.2.down_proj.weight"  # [128, 256]


@pytest.fixture
def copy(quantized, tmp_path):
    return lambda recipe: shutil.copytree(quantized(recipe).folder, tmp_path / recipe)


def half_the_columns(tensor):
    return tensor[:, : tensor.shape[1] // 2].contiguous()


def transposed(tensor):
    return tensor.T.contiguous()


@pytest.mark.parametrize(
    ("recipe", "suffix", "damage", "cause"),
    [
        ("modelopt", "_scale", half_the_columns, r"has shape \[128, 8\], but config.json implies \[128, 16\]"),
        ("modelopt", "_scale", lambda tensor: tensor.float(), "is F32, but NVFP4 needs F8_E4M3 there"),
        ("modelopt", "_scale_2", lambda tensor: torch.ones(2), r"has shape \[2\]"),
        ("modelopt", "_scale_2", None, "is missing, and the NVFP4 weight means nothing"),
        ("nvfp4", "_global_scale", None, "is missing"),
        ("nvfp4", "_packed", None, "is missing"),
        ("nvfp4", "_scale", transposed, r"has shape \[16, 128\]"),
        ("quark", "_scale", lambda tensor: tensor[:-1], r"has shape \[127, 8\]"),
        ("mxfp4", "_scale", None, "is missing, and the MXFP4 weight"),
        ("int4-32-asymmetric", "_scale", half_the_columns, r"has shape \[128, 4\]"),  # as in groups of 64
        ("int4-32-asymmetric", "_zero_point", None, "is missing"),  # as if symmetric
        ("int4-32-asymmetric", "_zero_point", transposed, r"has shape \[8, 16\]"),
        ("int4-128-block-fp8", "_packed", half_the_columns, r"has shape \[128, 16\]"),
        ("w4afp8", "_scale_inv", half_the_columns, r"has shape \[128, 1\]"),
        ("channel-fp8", "_scale", lambda tensor: tensor[:1, 0], r"has shape \[1\]"),
    ],
)
def test_a_damaged_tensor_is_named(copy, recipe, suffix, damage, cause):
    folder = copy(recipe)
    name = EXPERT + suffix
    rewrite(folder, {name: None if damage is None else damage(read_tensors(folder)[name])})
    with pytest.raises(DsaError, match=f"{name} {cause}"):
        run(folder)


def test_int4_must_be_declared(copy):
    """Or lost zero points would make an asymmetric weight pass for a symmetric one."""
    folder = copy("int4-32-asymmetric")
    rewrite(folder, {EXPERT + "_zero_point": None})
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(DsaError, match=r"is stored as INT4, but config\.json declares no INT4"):
        run(folder)


@pytest.mark.parametrize("tensor", ["weight_g_idx", "pre_quant_scale"])
def test_a_tensor_that_would_change_the_weight_is_not_skipped(copy, tensor):
    folder = copy("int4-64")
    rewrite(folder, {EXPERT.replace("weight", tensor): torch.zeros(256)})
    with pytest.raises(DsaError, match=tensor):
        run(folder)


def compressed_with(**weights):
    config = compressed([(packers.int4_scheme(128, True), ["Linear"])])
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


ROTATED = {"config_groups": {"R4": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method is 'gptq'"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "quant_algo is 'MIXED_PRECISION'"),
        (MODELOPT | {"group_size": 32}, "group_size is 32"),
        ({"quant_method": "w4afp8", "group_size": 64}, "group_size is 64"),
        (QUARK | {"global_quant_config": {"weight": {"dtype": "int4"}}}, "weight.dtype is 'int4'"),
        (QUARK | {"global_quant_config": {"weight": [{}, {}]}}, "weight has several stages"),
        (compressed_with(num_bits=8), r"group_0\.weights\.num_bits is 8"),
        (compressed_with(group_size=16), "group_size is 16"),
        (compressed_with(strategy="channel"), "strategy is 'channel'"),
        (compressed_with(actorder="group"), "actorder is 'group'"),
        (compressed_with(type="float", num_bits=8, strategy="tensor"), "strategy is 'tensor'"),
        (compressed_with() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "format is 'sparse-24-bitmask'"),
        (compressed_with() | {"transform_config": ROTATED}, "location is 'input'"),
    ],
)
def test_another_form_is_refused_by_name_with_what_would_load(config, cause):
    with pytest.raises(DsaError, match=f"Unsupported quantization: .*{cause}.*These load: BF16.*NVFP4"):
        parse_shapes(presets.CONFIGS["glm-5.2"] | {"quantization_config": config})


def test_a_bad_pattern_is_named():
    with pytest.raises(DsaError, match=r"'re:\(' in quantization_config is no regular expression"):
        parse_shapes(presets.CONFIGS["glm-5.2"] | {"quantization_config": compressed_with() | {"ignore": ["re:("]}})


def test_the_start_up_report_names_the_formats(quantized, capsys):
    run(quantized("quark-channels").folder)
    assert "FP8 by channel and MXFP4, with unquantized activations" in capsys.readouterr().err


def test_modelopt_may_have_quantized_only_the_kv_cache():
    config = {"quant_method": "modelopt", "quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    assert parse_shapes(presets.CONFIGS["glm-5.2"] | {"quantization_config": config}).storage.quantization is None


def planned_weights(folder, weights="checkpoint"):
    return preflight({"model": {"path": folder, "weights": weights}}).memory.exact["weights"]


def test_modelopts_own_file_stands_in_for_the_quantization_config(copy):
    folder = copy("modelopt")
    expected = planned_weights(folder, "random")
    excluded = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    edit_json(folder / "config.json", quantization_config=None)
    assert planned_weights(folder, "random") > expected
    own = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": excluded}}
    (folder / "hf_quant_config.json").write_text(json.dumps(own))
    assert planned_weights(folder, "random") == expected


@pytest.mark.parametrize("config", [MODELOPT, MODELOPT | {"ignore": ["*"]}, None], ids=["none", "all", "no config"])
def test_the_tensors_overrule_the_list_of_exclusions(copy, config):
    folder = copy("modelopt")
    expected = run(folder), planned_weights(folder)
    edit_json(folder / "config.json", quantization_config=config)
    assert (run(folder), planned_weights(folder)) == expected


@pytest.mark.parametrize("recipe", ["modelopt-dense", "quark"])
def test_plan_gives_the_checkpoints_bytes_from_its_config_alone(quantized, tmp_path, recipe):
    folder = quantized(recipe).folder
    shutil.copy(folder / "config.json", tmp_path)
    tensors = read_tensors(folder)
    # The model is in float32, so `plan` takes its FP8 blocks' scales to be that too.
    expected = sum(
        4 * tensor.numel() if tensor.dtype == torch.bfloat16 else tensor.nbytes for tensor in tensors.values()
    )
    assert plan({"model": {"path": tmp_path}}).data["checkpoint_bytes"] == expected


@pytest.mark.parametrize(("gpu", "ranks"), [("h200", 4), slow("h100", 8)])
def test_nvidias_glm_fits(gpu, ranks):
    found = plan({"model": {"name": "glm-5.2-nvfp4"}, "gpu": gpu, "parallel": {"tp": ranks}}).data
    assert found["checkpoint_bytes"] == 464_795_267_072  # as published
    assert found["fits"] and found["max_tokens"] > 32768
