"""Whole quantized models, against transformers on the decoded weights."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from dsa_runtime import SamplingParams
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.models.fusion import UnquantizedFusion
from dsa_runtime.ops.unquantized_attention import unquantized_attention
from tests.adapters import write_adapter
from tests.checkpoints import SHAPES, edit_json, random_prompts, write_checkpoint
from tests.flash.checkpoint import write_flash
from tests.layerwise import assert_replays, recorded
from tests.marks import slow
from tests.models.test_against_transformers import distances
from tests.models.test_attention_fusion import attentions
from tests.quantized import packers
from tests.quantized.recipes import MODELOPT, PROJECTIONS, RECIPES, Recipe, quantize, write_quantized
from tests.speculation.dspark import write_drafter
from tests.speculation.test_dspark import assert_drafts, spy

SCORED = SamplingParams(max_tokens=3, logprobs=True, prompt_logprobs=True)
[PROMPT] = random_prompts(40)


def worst_distance(model, engine):
    return distances(model, PROMPT, engine.generate([PROMPT], SCORED)[0]).max()


@pytest.mark.parametrize("recipe", RECIPES)
def test_logprobs_match_and_the_plan_is_exact(quantized, recipe):
    model = quantized(recipe)
    with model.engine() as engine:
        assert worst_distance(model, engine) < 1e-3
        booked = engine.stats()["memory"]["weights"]
    planned = preflight({"model": {"path": model.folder, "dtype": "float32", "weights": "random"}})
    assert planned.memory.exact["weights"] == booked  # from config.json alone


def test_the_comparison_would_notice_unquantized_weights(checkpoint, quantized, tmp_path):
    with write_quantized(tmp_path, checkpoint("grouped", False, True), Recipe(None, [])).engine() as engine:
        assert worst_distance(quantized("modelopt"), engine) > 0.05


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        ("modelopt-dense", "parallel.tp=2"),
        *(slow(recipe, "parallel.tp=2") for recipe in RECIPES if recipe != "modelopt-dense"),
        slow("modelopt", "parallel.tp=2 parallel.experts=whole"),
        slow("int4-32-asymmetric", "parallel.tp=4 parallel.experts=width"),  # half of a strip
        slow("int4-128-block-fp8", "parallel.tp=4 parallel.experts=width"),  # half of a group
        slow("w4afp8", "parallel.cp=2 parallel.layer_split=true"),
        slow("quark", "parallel.tp=2 parallel.cp=2"),
    ],
)
def test_ranks_match(quantized, recipe, layout):
    model = quantized(recipe)
    with model.engine("device=cpu", *layout.split()) as engine:
        assert worst_distance(model, engine) < 1e-3


@pytest.mark.parametrize(
    ("recipe", "bits"),
    [
        ("modelopt", 4.5 + 32 / 8 / 128),
        ("mxfp4", 4.25),
        ("int4-32-asymmetric", 4.75),
        ("w4afp8", 4.25),
        ("channel-fp8", 8.25),
    ],
)
def test_experts_keep_their_size_in_bfloat16(quantized, recipe, bits):
    model = quantized(recipe)
    with model.engine("model.dtype=bfloat16", "spec=none", "kernels=reference") as engine:
        stack = engine._core.runner.model.layers[1].mlp.stacks.gate_up
        size = sum(field.nbytes for field in stack if isinstance(field, torch.Tensor))
        assert size * 8 == bits * len(stack.values) * 512 * 128
        assert distances(model, PROMPT, engine.generate([PROMPT], SCORED)[0]).median() < 0.1


def test_an_unquantized_shared_expert_runs_in_the_packed_experts_op(quantized):
    with quantized("modelopt").engine("spec=none") as engine:
        mlp = engine._core.runner.model.layers[1].mlp
        assert mlp.shared is None and mlp.stacks.has_shared


def test_the_fused_references_of_unquantized_attention_give_the_same_bits(quantized):
    params = SamplingParams(max_tokens=4, temperature=0, top_logprobs=3)
    fused_rows = []

    def counting_fused(raw, *arguments):
        fused_rows.append(len(raw))
        return unquantized_attention.reference(raw, *arguments)

    with quantized("modelopt").engine("spec=none", "model.dtype=bfloat16", "kernels=reference") as engine:
        [expected] = engine.generate([PROMPT], params)
        engine.flush_cache()
        for layer in attentions(engine._core.runner.model):
            layer.fusion = UnquantizedFusion(counting_fused, rows=8)
        [found] = engine.generate([PROMPT], params)
    assert found == expected
    assert 1 <= max(fused_rows) <= 8


def test_the_mtp_layers_experts_compute_what_their_decoded_weights_do(quantized, tmp_path):
    model = quantized("int4-64")
    (tmp_path / "config.json").write_text((model.folder / "config.json").read_text())
    edit_json(tmp_path / "config.json", quantization_config=None)
    save_file({name: weight.contiguous() for name, weight in model.weights.items()}, tmp_path / "model.safetensors")
    by_model = []
    for each in (model, replace(model, folder=tmp_path)):
        with each.engine("spec=tree", "graphs.enabled=false") as engine:
            outputs = []
            layer = engine._core.runner.model.mtp.layer.mlp
            with layer.register_forward_hook(lambda module, inputs, output, seen=outputs: seen.append(output)):
                engine.generate([PROMPT], SCORED)
            by_model.append(torch.cat(outputs))
    torch.testing.assert_close(*by_model, atol=1e-3, rtol=0)


def test_a_quantized_drafter_drafts_for_a_quantized_model(quantized, tmp_path, monkeypatch):
    model = quantized("int4-32-asymmetric")
    drafter = write_drafter(tmp_path, model.oracle, intermediate_size=64)
    layers = {f".{name}": weight for name, weight in drafter.weights.items()}
    stored, decoded = quantize(layers, [(r"mlp\.", packers.int4(64))])
    save_file({name[1:]: tensor for name, tensor in stored.items()}, tmp_path / "model.safetensors")
    drafter.body.load_state_dict({name[1:]: weight for name, weight in decoded.items()}, strict=False)
    with model.engine(*drafter.overrides, "graphs.enabled=false", "spec.windows=full") as engine:
        rounds = spy(engine, monkeypatch)
        [output] = engine.generate([PROMPT], SamplingParams(max_tokens=12))
    assert_drafts(model, drafter, PROMPT + output.token_ids, rounds)


def test_deepseek_matches(tmp_path, monkeypatch):
    widths = {key: value for key, value in SHAPES["grouped"][1].items() if key != "indexer_types"}
    monkeypatch.setitem(SHAPES, "grouped-deepseek", ("deepseek_v32", widths))
    plain = write_checkpoint(tmp_path / "plain", "grouped-deepseek", fp8=False)
    model = write_quantized(tmp_path / "quantized", plain, RECIPES["modelopt-dense"])
    with model.engine() as engine:
        assert worst_distance(model, engine) < 1e-3


@pytest.mark.parametrize("layout", ["parallel.tp=1", slow("parallel.tp=2")])
def test_flash_matches(tmp_path, layout):
    """No strip divides these widths, and KDA's projections are quantized too."""
    widths = {"hidden_size": 80, "intermediate_size": 96, "moe_intermediate_size": 64, "q_lora_rank": 48}
    plain = write_flash(tmp_path / "plain", kv_lora_rank=48, v_head_dim=32, **widths)
    recipe = Recipe(MODELOPT, [("visual", None), (PROJECTIONS, packers.modelopt_nvfp4)])
    model = write_quantized(tmp_path / "quantized", plain, recipe)
    with model.engine("device=cpu", layout) as engine:
        assert worst_distance(model, engine) < 1e-3


@pytest.mark.parametrize("recipe", ["modelopt-dense", slow("int4-32-asymmetric"), slow("nvfp4-block-fp8-down")])
def test_an_adapter_matches_and_leaves_the_experts_packed(quantized, tmp_path, recipe):
    model = quantized(recipe)
    merged = write_adapter(model, tmp_path)
    with model.engine(f"lora.path='{tmp_path}'") as engine:
        assert worst_distance(merged, engine) < 1e-3 < 0.05 < worst_distance(model, engine)
        assert engine._core.runner.model.layers[1].mlp.stacks.gate_up_values.dtype == torch.int32


def test_a_deterministic_request_has_the_same_bits_in_any_batch(quantized):
    model = quantized("modelopt-dense")
    prompts = random_prompts(6, 3)
    with model.engine("deterministic=true", "cache.prefix=false", "spec=none") as engine:
        together = engine.generate(prompts, SCORED)
        assert together == [engine.generate([prompt], SCORED)[0] for prompt in prompts]
    assert distances(model, prompts[0], together[0]).max() < 1e-3


@pytest.mark.parametrize("recipe", ["modelopt-dense", "quark-channels", "int4-64", "w4afp8", slow("nvfp4")])
def test_random_weights_keep_activations_near_unit_size(quantized, recipe):
    with quantized(recipe).engine("model.weights=random", "spec=none") as engine:
        mlp = engine._core.runner.model.layers[1].mlp
        rows = mlp.route(torch.randn(20, 128, device=mlp.gate.device), None)
        assert 0.2 < mlp.compute(rows).std() < 3


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["modelopt-dense", "w4afp8"])
def test_the_tuned_kernels_run_a_whole_model(checkpoint, tmp_path, recipe):
    rules = [("o_proj|shared_experts|layers.0.mlp", None), *RECIPES[recipe].rules]  # these widths have partial groups
    model = write_quantized(tmp_path, checkpoint("tuned"), RECIPES[recipe]._replace(rules=rules))
    prompts = random_prompts(26, 3)
    common = "model.dtype=bfloat16", "scheduler.max_requests=2", "graphs.enabled=false"
    with model.engine(*common, "kernels=tuned") as engine, recorded(engine) as calls:
        for prompt, output in zip(prompts, engine.generate(prompts, SCORED), strict=True):
            assert distances(model, prompt, output).mean() < 0.04
    with model.engine(*common, "kernels=reference") as engine:
        assert_replays(engine, calls)


@pytest.mark.slow
def test_compiled(quantized, monkeypatch):
    model = quantized("modelopt-dense")
    with model.engine("compile=true", "spec=none") as engine:
        assert worst_distance(model, engine) < 1e-3
