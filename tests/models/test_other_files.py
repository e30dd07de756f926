"""Checkpoints that are not spelled as the published ones are."""

import shutil

import pytest
import torch
import transformers

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.weights.files import DEMO
from tests.checkpoints import Checkpoint, random_prompts, read_tensors
from tests.flash.checkpoint import write_flash
from tests.marks import slow
from tests.models.test_against_transformers import SCORED, distances
from tests.models.test_loading import rewrite, run

STACK = "model.layers.1.mlp.experts.gate_up_proj"


def saved_as_in_memory(model, folder):
    model.oracle.save_pretrained(folder, save_original_format=False, max_shard_size="500KB")
    assert any(name.endswith("experts.gate_up_proj") for name in read_tensors(folder))
    return Checkpoint(folder, model.oracle, {})


@pytest.mark.parametrize(
    ("shape", "overrides"),
    [
        ("deepseek", []),
        ("flash", []),
        slow("sharded", ["parallel.tp=2", "parallel.experts=width", "device=cpu"]),
        slow("flash", ["parallel.tp=2", "parallel.experts=whole", "device=cpu"]),
    ],
)
def test_stacked_experts_match_transformers(checkpoint, tmp_path, shape, overrides):
    original = write_flash(tmp_path / "original") if shape == "flash" else checkpoint(shape)
    model = saved_as_in_memory(original, tmp_path / "stacked")
    [prompt] = random_prompts(30)
    with model.engine(*overrides) as engine:
        assert distances(model, prompt, engine.generate([prompt], SCORED)[0]).max() < 1e-3


def stacked_fp8(folder, experts):
    """The changes that stack layer 1's experts and their scales."""
    tensors = read_tensors(folder)
    prefix = "model.layers.1.mlp.experts"
    changes = {name: None for name in tensors if name.startswith(prefix)}
    for suffix in ("", "_scale_inv"):
        gate, up, down = (
            torch.stack([tensors[f"{prefix}.{expert}.{part}_proj.weight{suffix}"] for expert in range(experts)])
            for part in ("gate", "up", "down")
        )
        changes[f"{prefix}.gate_up_proj{suffix}"] = torch.cat([gate, up], dim=1)
        changes[f"{prefix}.down_proj{suffix}"] = down
    return changes


def test_stacked_experts_may_be_in_fp8(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("glm-wide", True).folder, tmp_path / "model")
    expected = run(folder)
    rewrite(folder, stacked_fp8(folder, experts=6))
    assert run(folder) == expected


def test_a_stack_whose_gate_and_up_share_an_fp8_block_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("deepseek", True).folder, tmp_path / "model")
    rewrite(folder, stacked_fp8(folder, experts=12))
    with pytest.raises(DsaError, match=f"{STACK} meet within an FP8 block"):
        run(folder)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((112, 136), rf"{STACK} has shape \[112, 136\], and is no stack"),
        ((12, 111, 136), f"{STACK} do not divide"),
        ((11, 112, 136), "experts.11.gate_proj.weight is missing"),
        ((13, 112, 136), "experts.12.gate_proj.weight and 1 more, for which config.json has no place"),
    ],
)
def test_a_misshapen_stack_is_named(checkpoint, tmp_path, shape, cause):
    folder = saved_as_in_memory(checkpoint("deepseek"), tmp_path).folder
    rewrite(folder, {STACK: torch.zeros(shape)})
    with pytest.raises(DsaError, match=cause):
        run(folder)


def test_the_indexer_of_a_layer_that_reuses_a_selection_is_skipped_and_reported(checkpoint, tmp_path, capsys):
    folder = shutil.copytree(checkpoint("glm-wide").folder, tmp_path / "model")
    expected = run(folder)
    assert "Skipped" not in capsys.readouterr().err
    owned = {name: tensor for name, tensor in read_tensors(folder).items() if "layers.0.self_attn.indexer" in name}
    rewrite(folder, {name.replace("layers.0", "layers.1"): tensor for name, tensor in owned.items()})
    assert run(folder) == expected
    assert "Skipped the tensor model.layers.1.self_attn.indexer.k_norm.bias and 4 more" in capsys.readouterr().err


def test_transformers_loads_the_embedded_model():
    oracle = transformers.AutoModelForCausalLM.from_pretrained(DEMO, dtype=torch.float32)
    for layer in oracle.model.layers:  # transformers ignores the configured epsilon here
        for norm in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm):
            norm.variance_epsilon = oracle.config.rms_norm_eps
    prompt = transformers.AutoTokenizer.from_pretrained(DEMO).encode("def mean(values):\n    total = 0\n")
    with Engine({"model": {"dtype": "float32"}, "spec": "none"}) as engine:
        [output] = engine.generate([prompt], SamplingParams(max_tokens=4, logprobs=True, prompt_logprobs=True))
    assert distances(Checkpoint(DEMO, oracle, {}), prompt, output).max() < 1e-3
