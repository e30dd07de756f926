import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors.torch import save_file

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.config import presets
from dsa_runtime.config.architectures import parse_shapes
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.models.rope import frequencies
from dsa_runtime.runner.model_runner import ModelRunner
from dsa_runtime.weights import source
from dsa_runtime.weights.shards import Shards
from tests.checkpoints import edit_json, random_prompts, read_tensors
from tests.tensors import BF16, FP8

PUBLISHED = Path(__file__).parents[3] / "shared" / "configs"
COMMIT = "0123abcd" * 5
QUERY = "model.layers.1.self_attn.q_b_proj.weight"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("deepseek", True).folder, tmp_path / "my model (copy)")


def run(path, **model):
    with Engine({"model": {"path": path, "dtype": "float32", **model}}) as engine:
        return engine.generate(random_prompts(40), SamplingParams(max_tokens=3, prompt_logprobs=True))


def rewrite(folder, changes):
    """As one file. A change to None removes the tensor."""
    tensors = {name: tensor.clone() for name, tensor in (read_tensors(folder) | changes).items() if tensor is not None}
    for path in folder.glob("model*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({QUERY: None}, f"{QUERY} is missing"),
        ({f"{QUERY}_scale_inv": None}, f"{QUERY}_scale_inv is missing"),
        ({QUERY: torch.zeros(72, 96).to(FP8)}, rf"{QUERY} has shape \[72, 96\], but config.json implies \[96, 72\]"),
        ({f"{QUERY}_scale_inv": torch.ones(96, 1)}, "_scale_inv has shape"),
        ({QUERY: torch.zeros(96, 72, dtype=torch.int8)}, f"Unsupported quantization: {QUERY} is I8"),
        ({f"{QUERY}_scale_inv": torch.full((1, 1), torch.nan)}, "logits are not finite at position 40"),
        ({"model.layers.1.self_attn.o_proj.bias": torch.zeros(136)}, "o_proj.bias, for which config.json has no place"),
    ],
)
def test_a_bad_tensor_is_named(folder, changes, cause):
    rewrite(folder, changes)
    with pytest.raises(DsaError, match=cause):
        run(folder)


@pytest.mark.parametrize("kept", [0, 5, 200, -1, None])
def test_a_truncated_or_missing_shard_is_named(folder, kept):
    shard = sorted(folder.glob("*.safetensors"))[1]
    if kept is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(DsaError, match=f"{shard.name} is {'missing' if kept is None else 'truncated'}"):
        run(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "Unsupported quantization.*awq"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "weight_block_size"),
        ({"model_type": "llama"}, "model_type llama"),
        ({"hidden_size": "big"}, "hidden_size must be an integer"),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4}}, "rope_type must be default or yarn"),
        ({"rope_parameters": None}, "lacks rope_theta"),
        ({"rope_scaling": {"factor": 40}}, "rope_scaling has a factor, but its rope_type is not yarn"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"n_group": 5}, "n_group must divide"),
        *(({key: None}, f"lacks {key}") for key in ("index_topk", "rms_norm_eps", "routed_scaling_factor", "n_group")),
    ],
)
def test_a_bad_config_is_named(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(DsaError, match=cause):
        run(folder)


def test_other_spellings_of_the_same_model_read_alike(folder):
    expected, path = run(folder), folder / "config.json"
    rope = json.loads(path.read_text())["rope_parameters"]
    older = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": rope.pop("rope_type")}}
    edit_json(path, rope_parameters=None, mlp_layer_types=None, layer_types=["indexed_attention"] * 3, **older)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    rewrite(folder, {})
    assert run(folder) == expected


def test_the_mtp_layer_is_loaded_whole_or_skipped(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("deepseek", False, True).folder, tmp_path / "model")
    expected = run(folder, layers=1)  # which keeps the MTP layer
    copies = {f"model.layers.3.{name}.weight": torch.zeros(2) for name in ("embed_tokens", "shared_head.head")}
    rewrite(folder, copies)  # V3.2 has these
    assert run(folder, layers=1) == expected
    rewrite(folder, {"model.layers.3.hnorm.weight": None})
    with pytest.raises(DsaError, match=r"spec=none .*model.layers.3.hnorm.weight is missing"):
        run(folder)
    Engine({"model": {"path": folder}, "spec": "none"}).close()


def test_a_missing_mtp_shard_names_the_way_out(checkpoint, tmp_path):
    ignore = shutil.ignore_patterns("mtp.*")
    folder = shutil.copytree(checkpoint("deepseek", False, True).folder, tmp_path / "model", ignore=ignore)
    with pytest.raises(DsaError, match=r"spec=none .*mtp.safetensors is missing"):
        run(folder)


def test_the_pairing_flag_overrules_the_model_type(folder):
    expected = run(folder)
    edit_json(folder / "config.json", model_type="glm_moe_dsa")
    assert run(folder) != expected
    edit_json(folder / "config.json", indexer_rope_interleave=False)
    assert run(folder) == expected


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as org/model, whose branches all lead to COMMIT. Gives the revisions that were asked for."""
    asked = []

    def snapshot_download(hub_id, revision, allow_patterns):
        assert hub_id == "org/model"
        asked.append(revision)
        (snapshot := tmp_path / COMMIT).mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return asked


def test_a_hub_model_fetches_only_the_shards_that_it_needs(folder, tmp_path, hub):
    assert run("org/model", layers=1) == run(folder, layers=1)
    assert len(list((tmp_path / COMMIT).glob("*.safetensors"))) < len(list(folder.glob("*.safetensors")))


@pytest.mark.parametrize("revision", [None, "v2"])
def test_a_branch_is_resolved_once_for_all_ranks(hub, revision):
    leader = preflight({"model": {"path": "org/model", "revision": revision}}).config
    with Engine(leader.settings_for_workers()) as worker:
        assert worker.stats()["path"]["model"].startswith(f"org/model at {COMMIT[:12]} (")
    assert hub[0] == revision and set(hub[1:]) == {COMMIT}


def test_so_is_a_drafters(hub, folder):
    shutil.copy(source.DEMO / "dspark" / "config.json", folder)
    leader = preflight({"spec": {"method": "dspark", "path": "org/model", "revision": "v2"}}).config
    assert leader.settings_for_workers()["spec"]["revision"] == COMMIT


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.revision=v2"], r"model\.revision is for a repository on the hub, and demo is not"),
        (["spec=dspark", "spec.revision=v2"], r"spec\.revision is for a drafter on the hub"),
        (["spec=mtp", "spec.revision=v2"], r"spec\.revision is for DSpark"),
    ],
)
def test_a_revision_that_would_do_nothing_is_refused(overrides, cause):
    with pytest.raises(DsaError, match=cause):
        Engine.from_overrides(overrides)


def test_a_matrix_is_the_same_when_it_is_converted_in_parts(checkpoint, monkeypatch):
    """Its 300 rows then make three parts, each with scales of its own."""
    folder = checkpoint("glm-wide", True).folder
    expected = run(folder)
    monkeypatch.setattr("dsa_runtime.weights.loader.CONVERTED_VALUES", 1)
    assert run(folder) == expected


def test_graphs_are_captured_before_any_weight_loads(folder, monkeypatch):
    """So a round that breaks the stream bound is refused at once."""
    monkeypatch.setattr(ModelRunner, "capture", Mock(side_effect=DsaError("Too many streams.")))
    monkeypatch.setattr(Shards, "read", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(DsaError, match="Too many streams"):
        run(folder)


def test_fp8_weights_stay_fp8():
    with Engine.from_overrides(["model.dtype=bfloat16", "scheduler.max_requests=1"]) as engine:
        layer, booked = engine._core.runner.model.layers[2], engine.stats()["memory"]["weights"]
        attention = layer.attention
        kept = [attention.down.weight, attention.indexer.prologue.query.weight, layer.mlp.gate_up, layer.mlp.down]
        assert {tensor.dtype for tensor in kept} == {FP8}
        assert attention.up.dtype == attention.indexer.prologue.key_gates.dtype == BF16
        assert booked < 1.2 * (source.DEMO / "model.safetensors").stat().st_size


def test_the_presets_have_the_published_figures():
    glm, deepseek = (parse_shapes(presets.CONFIGS[name]) for name in ("glm-5.2", "deepseek-v3.2"))
    assert [layer for layer, owns in enumerate(tuple(glm.cached_layers.values())) if owns] == [
        0,
        1,
        2,
        *range(6, 78, 4),
    ]
    assert (glm.mla.softmax_scale, glm.indexer.interleaved, deepseek.indexer.interleaved) == (1 / 16, True, False)
    assert deepseek.mla.softmax_scale == pytest.approx(0.135234, abs=1e-6)
    pair = torch.arange(32)
    ramp = ((pair - 10) / 13).clamp(0, 1)
    found = frequencies(deepseek.mla.rope, deepseek.mla.rotary.theta, deepseek.mla.rotary.yarn)
    torch.testing.assert_close(found, 1e4 ** (-pair / 32) * (1 - ramp + ramp / 40))


@pytest.mark.parametrize("name", presets.HUB_IDS)
def test_the_presets_equal_the_published_configs(name):
    path = PUBLISHED / f"{presets.HUB_IDS[name].replace('/', '--')}_config.json"
    if not path.exists():
        pytest.skip("the published config.json is not at hand")
    published = json.loads(path.read_text())
    resaved = transformers.AutoConfig.for_model(**json.loads(path.read_text())).to_json_string()
    assert parse_shapes(published) == parse_shapes(json.loads(resaved)) == parse_shapes(presets.CONFIGS[name])
