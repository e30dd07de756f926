import json
import shutil

import pytest
from safetensors.torch import load_file

from dsa_runtime import Engine
from dsa_runtime.weights.files import DEMO

GLM = "model=glm-5.2", "gpu=h200", "parallel.tp=8", "spec=none"


@pytest.mark.parametrize(("cache", "size"), [("auto", 92_628), ("fp8", 53_940)])
def test_the_published_figures(run_json, cache, size):
    code, found = run_json("plan", *GLM, f"cache.dtype={cache}", "plan.context=100000")
    assert (code, found["checkpoint_bytes"], found["bytes_per_token"]) == (0, 755_617_140_416, size)
    assert 0 <= found["available_bytes"] - sum(found["bytes_per_rank"].values()) < 64 * size
    assert found["concurrent_requests"] == found["max_tokens"] // 100_032 > 0
    assert {"graphs", "available_bytes"} <= set(found["estimates"]) and "weights" not in found["estimates"]


def test_eight_groups_hold_four_times_the_requests(run_json):
    common = "model=glm-5.2", "gpu=h200", "cache.dtype=fp8"
    one_cache, eight = (run_json("plan", *common, f"parallel.{kind}=8")[1] for kind in ("tp", "dp"))
    assert eight["concurrent_requests"] >= 4 * one_cache["concurrent_requests"] > 0
    assert eight["concurrent_requests"] == 8 * (eight["max_tokens"] // 8 // 32768)


def test_the_verdict_counts_the_ranks(run_command):
    """SGLang's spelling for eight GPUs means 64 here."""
    layout = "parallel.dp=8", "parallel.tp=8"
    assert "It fits on 64 ranks" in run_command("plan", "model=glm-5.2", "model.layers=4", "gpu=h200", *layout)[1]


def test_it_names_the_layouts_that_hold_a_load(run_json):
    small = "cache.tokens=1024", "plan.context=512", "scheduler.max_requests=1"
    [layout] = run_json("plan", *small, "plan.requests=7")[1]["layouts"]
    overrides, _, held = layout.partition(": ")
    assert (overrides, held) == ("parallel.dp=4 parallel.tp=1 scheduler.max_requests=2", "8 requests")
    assert run_json("plan", *small[:2], *overrides.split())[1]["concurrent_requests"] == 8


def test_a_layout_leaves_out_a_limit_on_requests_that_need_not_rise(run_json):
    [layout] = run_json("plan", "cache.tokens=1024", "plan.context=512", "plan.requests=7")[1]["layouts"]
    assert layout == "parallel.dp=4 parallel.tp=1: 8 requests"


def test_the_checkpoints_bytes_come_from_its_config_alone(run_json, checkpoint, tmp_path):
    for folder in (DEMO, checkpoint("glm", False, True).folder):
        shutil.copy(folder / "config.json", tmp_path)
        (tmp_path / "model.safetensors").write_bytes(b"still downloading")
        stored = sum(tensor.nbytes for file in folder.glob("*.safetensors") for tensor in load_file(file).values())
        assert run_json("plan", f"model.path={tmp_path}", "model.layers=1")[1]["checkpoint_bytes"] == stored


@pytest.mark.parametrize(
    "overrides", ["spec=tree", "spec=dspark", "spec=none cache.dtype=fp8 model.dtype=bfloat16 model.layers=2"]
)
def test_it_agrees_with_what_an_engine_allocates(run_json, overrides):
    overrides = [*overrides.split(), "cache.tokens=1000", "device=cpu"]
    found = run_json("plan", *overrides)[1]
    with Engine.from_overrides(overrides) as engine:
        stats = engine.stats()
    exact = {owner: size for owner, size in found["bytes_per_rank"].items() if owner not in found["estimates"]}
    assert exact == {owner: size for owner, size in stats["memory"].items() if owner != "graphs"}
    assert found["max_tokens"] == stats["capacity_tokens"] == 1024


def test_a_model_that_does_not_fit_gets_every_key_and_remedies_that_work(run_json):
    small = "model=glm-5.2", "model.layers=12", "gpu=h100"
    code, found = run_json("plan", *small)
    assert (code, found["max_tokens"], found["concurrent_requests"], found["fits"]) == (0, 0, 0, False)
    assert found["shortfall_bytes"] > found["bytes_per_rank"]["weights"] - found["available_bytes"] > 0
    assert len(found["remedies"]) == 2
    for remedy in found["remedies"]:
        override, tokens = remedy.split(": ")
        mended = run_json("plan", *small, override)[1]
        assert (mended.keys(), f"{mended['max_tokens']:,} tokens") == (found.keys(), tokens)


def test_the_table_and_the_folder(run_command, tmp_path):
    code, out, _ = run_command("plan", "gpu=b200", "cache.tokens=2000000000", "--out", tmp_path / "new" / "results")
    assert code == 0 and "does not fit" in out and "estimate" in out and "cache.tokens=" in out
    assert json.loads((tmp_path / "new/results/plan.json").read_text())["max_tokens"] == 0
    code, _, err = run_command("plan", "--out", tmp_path / "new" / "results")
    assert code == 2 and "would overwrite" in err
    assert run_command("plan", "--multirun", "gpu=h100,h200", "--out", tmp_path / "sweep")[0] == 0
    assert sorted(path.parent.name for path in tmp_path.glob("sweep/*/plan.json")) == ["0", "1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("parallel.tp=3", "parallel.tp=3 does not divide the model's 8 attention heads"),
        ("plan.context=9000", "exceeds the model's 8192 positions"),
        ("gpu=a100", "gpu must be h100 or h200"),
        ("gpu=h100 device=cpu", "contradict"),
        ("parallel.cp=3", "parallel.cp=3 does not divide"),
        (f"--out {DEMO / 'config.json'}", "it is a file"),
    ],
)
def test_a_mistake(run_command, arguments, cause):
    code, out, err = run_command("plan", *arguments.split())
    assert (code, out) == (2, "") and cause in err


def test_the_layer_split_saves_seven_tenths_of_a_tokens_bytes(run_json):
    layout = "model=glm-5.2", "gpu=b300", "parallel.cp=4", "spec=none"
    whole, split = (run_json("plan", *layout, f"parallel.layer_split={on}")[1] for on in ("false", "true"))
    # The first rank keeps 20 layers, 7 of them with an indexer, and there are two buffers for fetched layers.
    assert split["bytes_per_token"] == (20 + 2) * 1152 + (7 + 2) * 132 < 0.3 * whole["bytes_per_token"]
    assert split["max_tokens"] > 3 * whole["max_tokens"] > 0
