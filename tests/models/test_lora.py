import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from dsa_runtime import DsaError, SamplingParams
from dsa_runtime.weights.lora import CONFIG, TENSORS
from tests.adapters import write_adapter
from tests.checkpoints import edit_json, random_prompts
from tests.flash.checkpoint import write_flash
from tests.models.test_against_transformers import distances
from tests.tensors import on_gpu

SCORED = SamplingParams(max_tokens=4, logprobs=True, prompt_logprobs=True)
TARGETS = "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "wq_b", "wk", "weights_proj"
TARGETS += "gate_proj up_proj", "down_proj"  # peft takes the first two only together
O_PROJ = "base_model.model.model.layers.0.self_attn.o_proj"


def assert_matches(model, merged, folder, *overrides):
    [prompt] = random_prompts(70)
    with model.engine(f"lora.path='{folder}'", *overrides) as engine:
        [output] = engine.generate([prompt], SCORED)
        assert not engine.stats()["memory_warnings"]
    assert distances(merged, prompt, output).max() < 1e-3 < 0.05 < distances(model, prompt, output).max()


@pytest.mark.parametrize("targets", [*(own.split() for own in TARGETS), "all-linear"], ids=str)
def test_each_target_alone_and_all_together(checkpoint, tmp_path, targets):
    model = checkpoint("glm", True, True)
    merged = write_adapter(model, tmp_path, target_modules=targets)
    for fused in ("true", "false"):
        assert_matches(model, merged, tmp_path, f"indexer.fused={fused}", "spec=mtp")


@pytest.mark.parametrize("rslora", [False, True])
def test_ranks_and_scales_by_module(checkpoint, tmp_path, rslora):
    ranks = {"wk": 1, r"layers\.1\..*o_proj": 9, "experts.down_proj": 2, "gate.weight": 3}
    alphas = {"kv_b_proj": 0.5, "shared_experts.up_proj": 5, "gate.weight": 1}
    model = checkpoint("deepseek")
    merged = write_adapter(model, tmp_path, 0.5, rank_pattern=ranks, alpha_pattern=alphas, use_rslora=rslora)
    assert_matches(model, merged, tmp_path)


def test_a_matrix_that_is_converted_in_parts_gets_each_parts_rows_of_the_update(checkpoint, tmp_path, monkeypatch):
    """The dense MLP's matrices have 200 and 136 rows, and so become two parts each."""
    monkeypatch.setattr("dsa_runtime.weights.loader.CONVERTED_VALUES", 1)
    model = checkpoint("glm", True, True)
    assert_matches(model, write_adapter(model, tmp_path), tmp_path)


def test_experts_that_were_saved_one_by_one(checkpoint, tmp_path):
    """As trainers do whose experts are modules. Here only some have an update, each matrix with factors of its own."""
    model, tensors = checkpoint(), {}
    merged = write_adapter(model, tmp_path, target_modules=["o_proj"])
    stacks = merged.oracle.model.layers[2].mlp.experts
    for expert, part in ((0, "gate"), (0, "up"), (3, "up"), (4, "down")):
        halves = dict(zip(("gate", "up"), stacks.gate_up_proj.data[expert].chunk(2), strict=True))
        matrix, name = (
            halves.get(part, stacks.down_proj.data[expert]),
            f"model.layers.2.mlp.experts.{expert}.{part}_proj",
        )
        a, b = torch.randn(4, matrix.shape[1]) / 4, torch.randn(len(matrix), 4) / 4
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        matrix += b @ a / 2
    rewrite(tmp_path, tensors)
    assert_matches(model, merged, tmp_path)


def test_recurrent_layers(tmp_path):
    model = write_flash(tmp_path / "model")
    merged = write_adapter(model, tmp_path, exclude_modules=".*visual.*")
    assert_matches(model, merged, tmp_path)


@pytest.mark.parametrize("kernels", ["reference", on_gpu("tuned")])
@pytest.mark.parametrize("targets", [["o_proj", "kv_b_proj"], ["experts.gate_up_proj", "experts.down_proj"]], ids=str)
def test_an_update_below_one_fp8_step_moves_the_logprobs(checkpoint, tmp_path, targets, kernels):
    """The rounding of FP8 activations is noise around the move, so the slope over many tokens is compared."""
    model, prompts, logprobs = checkpoint("tuned", True), random_prompts(*[19] * 300), []
    options = (
        {"target_modules": [], "target_parameters": targets} if "experts" in targets[0] else {"target_modules": targets}
    )
    for size in (1e-12, 0.025):  # the control holds the same matrices outside FP8
        merged = write_adapter(model, tmp_path / str(size), size, **options)
        with model.engine(
            f"lora.path='{tmp_path / str(size)}'", "model.dtype=bfloat16", f"kernels={kernels}"
        ) as engine:
            outputs = engine.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=True))
        with torch.no_grad():
            tokens = torch.tensor(prompts)
            expected = merged.oracle(tokens).logits[:, :-1].log_softmax(2).gather(2, tokens[:, 1:, None])
        logprobs.append(torch.stack([torch.tensor([o.prompt_logprobs for o in outputs]).flatten(), expected.flatten()]))
    for (name, old), new in zip(model.oracle.named_parameters(), merged.oracle.parameters(), strict=True):
        assert (new - old).norm() < old.norm() / 32, name  # a step is at least a sixteenth of its value
    found, expected = logprobs[1] - logprobs[0]
    assert found @ expected / (expected @ expected) == pytest.approx(1, abs=0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 5])
def test_captured_rounds_with_drafts(checkpoint, tmp_path, count):
    model, prompts = checkpoint("tuned", True, True), random_prompts(*[30] * count)
    merged, params = write_adapter(model, tmp_path), SamplingParams(max_tokens=40, temperature=4, seed=0, logprobs=True)
    with model.engine(f"lora.path='{tmp_path}'", "model.dtype=bfloat16", "spec=mtp", "scheduler.max_requests=8") as e:
        output = e.generate(prompts, replace(params, prompt_logprobs=True))[-1]
        assert e.stats()["launches_per_round"] == 1 and e.stats()["tokens_per_round"] > 1
    near, far = (distances(own, prompts[-1], output)[30:].mean() for own in (merged, model))
    assert near < 0.04 and far > 4 * near


def test_an_update_far_below_one_bf16_step_is_kept_on_average(checkpoint, tmp_path):
    model = checkpoint("tuned")
    folder = shutil.copytree(model.folder, tmp_path / "model")
    for path in folder.glob("*.safetensors"):
        save_file({name: tensor.bfloat16() for name, tensor in load_file(path).items()}, path)
    merged = write_adapter(model, tmp_path, 1e-4, target_modules=["kv_b_proj"])
    with model.engine(f"model.path='{folder}'", f"lora.path='{tmp_path}'", "model.dtype=bfloat16", "device=cpu") as e:
        found = e._core.runner.model.layers[0].attention.up.flatten().float()
    old, new = (own.oracle.model.layers[0].self_attn.kv_b_proj.weight.data.flatten() for own in (model, merged))
    change, stored = new - old, old.bfloat16().float()
    assert ((stored + change).bfloat16() == stored).float().mean() > 0.9
    assert (found - stored) @ change / (change @ change) == pytest.approx(1, abs=0.1)


def rewrite(folder, changes):
    """A change to None removes the tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / TENSORS).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / TENSORS)


def pair(module, outputs=136, inputs=136):
    name = f"base_model.model.{module}"
    return {f"{name}.lora_A.weight": torch.ones(4, inputs), f"{name}.lora_B.weight": torch.ones(outputs, 4)}


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    write_adapter(checkpoint(), folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora is True"),
        ({"bias": "all"}, {}, "bias is 'all'"),
        ({"peft_type": "IA3"}, {}, "peft_type is 'IA3'"),
        ({"modules_to_save": ["norm"]}, {}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights is 'pissa'"),
        ({"lora_alpha": 0}, {}, "lora_alpha is 0"),
        ({"r": 8}, {}, "gives it rank 8"),
        ({"rank_pattern": {"(": 2}}, {}, "not a regular expression"),
        ({"peft_version": "0.18.1"}, {}, "stacked experts, which need"),
        ({}, {f"{O_PROJ}.lora_B.weight": None}, "o_proj.lora_B.weight is missing"),
        ({}, {f"{O_PROJ}.lora_B.bias": torch.ones(136)}, "lora_B.bias is not a factor"),
        ({}, {f"{O_PROJ}.lora_B.weight": torch.full((136, 4), torch.nan)}, "o_proj holds NaN"),
        ({}, pair("model.layers.0.self_attn.o_proj", inputs=80), "made for this model"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(211, 136)}, "save_embedding_layers=False"),
        ({}, pair("lm_head", 211), "lm_head is not a projection in a layer"),
        ({}, pair("model.layers.2.self_attn.indexer.wk", 24), "indexer.wk would have no effect"),
        ({}, pair("model.layers.9.mlp.up_proj"), "layers.9.mlp.up_proj would have no effect"),
        ({}, pair("model.layers.1.mlp.experts.0.up_proj", 56), "both change"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_have_no_effect_or_a_wrong_one_is_refused(
    checkpoint, adapter, tmp_path, monkeypatch, options, tensors, message
):
    monkeypatch.setattr("dsa_runtime.weights.loader.Weights.load", lambda *_: pytest.fail("the weights were loaded"))
    edit_json((folder := shutil.copytree(adapter, tmp_path / "copy")) / CONFIG, **options)
    rewrite(folder, tensors)
    with pytest.raises(DsaError, match=message):
        checkpoint().engine(f"lora.path='{folder}'")


def test_an_untrained_adapter_is_refused(checkpoint, tmp_path):
    write_adapter(checkpoint(), tmp_path, size=0)
    with pytest.raises(DsaError, match="Every lora_B is zero"):
        checkpoint().engine(f"lora.path='{tmp_path}'")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{O_PROJ}.lora_B.weight": torch.full((136, 4), torch.nan)}, "NaN or infinity"),
        (pair("model.layers.0.self_attn.o_proj", inputs=80), "made for this model"),
    ],
)
def test_doctor_rejects_a_bad_adapter(checkpoint, adapter, run_json, monkeypatch, tmp_path, tensors, message):
    for slow in ("kernels.exact_topk", "writers.every_writer"):
        monkeypatch.setattr(f"dsa_runtime.tools.doctor.{slow}", lambda *_: "")
    rewrite(folder := shutil.copytree(adapter, tmp_path / "copy"), tensors)
    code, found = run_json("doctor", f"model.path='{checkpoint().folder}'", f"lora.path='{folder}'", "device=cpu")
    [reason] = found["reasons"]
    assert code == 4 and reason.startswith("adapter: ") and message in reason


def test_files_that_are_missing_or_cut_short(checkpoint, adapter, tmp_path):
    with pytest.raises(DsaError, match="is not a folder"):
        checkpoint().engine(f"lora.path='{adapter / CONFIG}'")
    (tmp_path / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text())), "utf-8-sig")
    with pytest.raises(DsaError, match=f"{TENSORS} is missing"):
        checkpoint().engine(f"lora.path='{tmp_path}'")
    (tmp_path / TENSORS).write_bytes((adapter / TENSORS).read_bytes()[:-9])
    with pytest.raises(DsaError, match="truncated"):
        checkpoint().engine(f"lora.path='{tmp_path}'")


def test_plan_counts_what_the_engine_allocates(checkpoint, run_json, tmp_path):
    model, overrides = checkpoint("tuned", True), [f"lora.path='{tmp_path / 'adapter'}'", "model.dtype=bfloat16"]
    write_adapter(model, tmp_path / "adapter")
    planned = run_json("plan", f"model.path='{model.folder}'", *overrides)[1]["bytes_per_rank"]
    with model.engine(*overrides) as engine:
        assert engine._core.runner.model.layers[1].mlp.down.dtype == torch.float8_e4m3fn
        assert [engine.stats()["memory"][owner] for owner in ("weights", "adapter")] == [
            planned["weights"],
            planned["adapter"],
        ]
