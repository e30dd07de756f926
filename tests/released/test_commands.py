"""The released settings and commands."""

import json
import os
import re
import sys
from functools import reduce
from operator import getitem

import pytest
import yaml

from dsa_runtime import Engine
from tests.released.common import MESSAGES, OUTPUT_FIELDS, SMALL, TINY_AB, missing, process

DEFAULTS = """
model: {name: demo, path: null, weights: checkpoint, layers: null, dtype: auto}
lora: {path: null}
device: auto
kernels: auto
compile: false
deterministic: false
graphs: {enabled: true, max_streams: 2}
spec: {method: auto, steps: null, branching: null, rows: null, path: null, windows: auto, calibration_s: null}
indexer: {fused: null, shortcut: true, quant: auto, hadamard: false, scratch_mb: 256}
cache: {dtype: auto, tokens: null, prefix: true, checkpoints: null, checkpoint_dtype: auto, window_tokens: null}
scheduler: {chunk_tokens: 4096, max_requests: 64}
sampling: {max_tokens: 128, temperature: 0, top_k: 0, top_p: 1, min_p: 0, seed: null, stop: [], stop_token_ids: [],
  ignore_eos: false, logprobs: false, prompt_logprobs: false, top_logprobs: 0}
parallel: {tp: 1, cp: 1, experts: auto, layer_split: false, alone: false, timeout_s: 1800}
gpu: null
plan: {context: null}
profile: {phase: decode, batch: 1, context: null, steps: null}
ab: {pairs: 10, prompts: 16, new_tokens: 128, long_context: 32768, concurrency: 16}
thresholds: {level: 0.05, margin: 0.25, drift: 0.05, worse_outputs: 0.15, throughput: 0.03, latency: 0.1,
  capacity: 0.02, memory: 0.05, streams: 2}
serve: {host: 127.0.0.1, port: 8000, name: null, max_body_mb: 16, max_queue: 1024, drain_s: 60}
"""
# Between them, these hold every named value of a setting.
CHOICES = [
    "model=demo spec=auto ab=standard thresholds=default device=cpu kernels=reference model.dtype=float32",
    "model=glm-5.2 model.weights=random model.layers=7 gpu=h100 device=cuda kernels=tuned model.dtype=bfloat16",
    "model=deepseek-v3.2 model.weights=random gpu=h200 parallel.tp=8 parallel.experts=width cache.dtype=fp8",
    "model=glm-5.3-flash model.weights=random gpu=b200 cache.checkpoints=32 cache.checkpoint_dtype=int8",
    "gpu=b300 spec=none compile=true graphs.enabled=false graphs.max_streams=1 cache.prefix=false plan.context=512",
    "spec=mtp spec.steps=7 deterministic=true indexer.quant=none indexer.fused=false indexer.shortcut=false",
    "spec=tree spec.branching=2 spec.rows=6 indexer.quant=fp8 indexer.scratch_mb=8 scheduler.chunk_tokens=64",
    "spec=dspark spec.windows=confidence spec.calibration_s=1 indexer.quant=ue8m0 indexer.hadamard=true",
    "spec=dspark spec.windows=equal spec.rows=4 cache.window_tokens=1024 ab=quick thresholds=exact",
    "spec=dspark spec.windows=full profile.phase=prefill",
    "parallel.cp=2 parallel.layer_split=true parallel.experts=whole parallel.timeout_s=5",
    "parallel.tp=2 parallel.alone=true model.weights=random",
]


def leaves(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {leaf: value for key, branch in tree.items() for leaf, value in leaves(branch, (*path, key)).items()}


def test_every_setting_has_its_default(run_command):
    printed = yaml.safe_load(run_command("generate", "--cfg", "job")[1])
    released = leaves(yaml.safe_load(DEFAULTS))
    assert {path: reduce(getitem, path, printed) for path in released} == released


@pytest.mark.parametrize("overrides", CHOICES)
def test_every_choice_is_accepted(run_command, overrides):
    code, _, err = run_command("plan", *overrides.split())
    assert code == 0, err


@pytest.mark.parametrize("setting", ["model.path", "spec.path", "lora.path"])
def test_the_paths_are_read(run_command, setting):
    code, _, err = run_command("generate", "--prompt", "x", "spec=dspark", f"{setting}=./absent")
    assert code == 2 and f"{setting} './absent' is not a folder" in err


def test_sglangs_switch_turns_fusion_off(monkeypatch):
    def report(*overrides):
        with Engine.from_overrides([*SMALL, "model.layers=1", "spec=none", *overrides]) as engine:
            return engine.stats()["path"]

    fused, split = report(), report("indexer.fused=false")
    monkeypatch.setenv("SGLANG_DISABLE_DSA_INDEXER_FUSION", "1")
    assert report() == split != fused


# The commands.

FLAGS = {
    "generate": "--prompt --input --stop --json",
    "plan": "--json --out",
    "profile": "--json --out --nsys",
    "ab": "--json --out --a --b --a-url --b-url --input",
    "doctor": "--json --out",
    "serve": "",
}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(run_command, command):
    code, out, _ = run_command(command, "--help")
    assert (code, missing(f"--multirun --cfg --config-dir {FLAGS[command]}", re.findall(r"--[\w-]+", out))) == (0, [])


def test_generate(run_command):
    tiny = *SMALL, "model.layers=1", "spec=none", "sampling.max_tokens=4"
    code, text, _ = run_command("generate", *tiny, stdin=b"import")
    assert code == 0 and text.strip()
    lines = [{"prompt": "import", "namespace": "one"}, {"token_ids": [50]}, {"messages": MESSAGES, "note": 1}]
    stdin = "\n".join(map(json.dumps, lines)).encode()
    options = "--prompt", "import", "--input", "-", "--stop", text.strip()[0], "--json"
    records = list(map(json.loads, run_command("generate", *tiny, *options, stdin=stdin)[1].splitlines()))
    assert [missing(OUTPUT_FIELDS, record) for record in records] == [[]] * 4
    assert records[0]["finish_reason"] == "stop"


def test_plan(run_tool):
    code, result, _ = run_tool("plan", "gpu=h200")
    assert (code, result["fits"], result["overrides"]) == (0, True, ["gpu=h200"])


def test_a_sweep_with_a_config_dir(run_command, tmp_path):
    (tmp_path / "site").mkdir()
    for card in ("h100", "h200"):
        (tmp_path / f"site/{card}.yaml").write_text(f"# @package _global_\ngpu: {card}\n")
    code, _, _ = run_command("plan", "--multirun", "--config-dir", tmp_path, "+site=h100,h200", "--out", tmp_path)
    assert (code, sorted(path.parent.name for path in tmp_path.glob("*/plan.json"))) == (0, ["0", "1"])


def test_profile(run_tool):
    code, result, files = run_tool("profile", *SMALL, "profile.batch=2", "profile.context=64", "profile.steps=1")
    assert (code, sorted(files)) == (0, ["profile.svg", "profile.trace.json"])
    assert missing("us kernels", result["stages"]["attend"]) == []
    assert json.loads(files["profile.trace.json"])["format"] == 1


def test_doctor_holds_with_3(run_tool, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # which users do not set
    code, result, _ = run_tool("doctor", *SMALL, "spec=none")
    assert (code, result["verdict"]) == (3, "hold")
    assert [missing("name status detail", check) for check in result["checks"]] == [[]] * len(result["checks"])


def test_ab_rejects_with_4(run_tool):
    arms = "--a", "model.layers=2", "--b", "model.layers=1"
    code, result, files = run_tool("ab", *TINY_AB, *arms, "device=cpu", "spec=none", "cache.tokens=256")
    assert (code, result["verdict"], sorted(files)) == (4, "reject", ["ab.html", "ab.trials.jsonl"])
    assert [json.loads(line)["format"] for line in files["ab.trials.jsonl"].splitlines()] == [1] * 4


def test_a_mistake_gives_2(run_command):
    code, _, err = run_command("plan", "cache.tokens=0")
    assert (code, err.count("\n")) == (2, 1)


def test_a_full_disk_gives_1_and_a_closed_pipe_141():
    reader, writer = os.pipe()
    os.close(reader)
    with (
        open("/dev/full", "w") as full_disk,
        open(writer, "w") as closed_pipe,
        process("plan", "device=cpu", stdout=full_disk) as first,
        process("plan", "device=cpu", stdout=closed_pipe) as second,
    ):
        assert (first.wait(), second.wait()) == (1, 141)


def test_an_interruption_gives_130(run_command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", interrupt)
        assert run_command("plan", "device=cpu")[0] == 130
