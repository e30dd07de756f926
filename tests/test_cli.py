import io
import json
import math
import subprocess
import sys
import tomllib
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.engine.engine import Generation
from dsa_runtime.scheduler.messages import Delta
from dsa_runtime.scheduler.output import Sample
from dsa_runtime.scheduler.request import Request

AWKWARD = '-x, "y" = (1.10, ${oc.env:HOME}) # 日本語'
LINES = [{"prompt": AWKWARD}, {"token_ids": [50, 60]}, {"messages": [{"role": "user", "content": "Add two numbers."}]}]


@pytest.fixture
def command(run_command):
    return partial(run_command, "generate", "sampling.max_tokens=4", "scheduler.max_requests=4")


@pytest.fixture(scope="module")
def expected():
    with Engine.from_overrides(["scheduler.max_requests=4"]) as engine:
        return engine.generate([next(iter(line.values())) for line in LINES], SamplingParams(max_tokens=4))


def test_text_reaches_the_model_unchanged(command, expected):
    assert command("--prompt", AWKWARD)[:2] == command(stdin=AWKWARD.encode())[:2] == (0, expected[0].text + "\n")


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_input_files_as_people_save_them(command, expected, tmp_path, encoding, line_end):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes("".join(json.dumps(line, ensure_ascii=False) + line_end for line in LINES).encode(encoding))
    code, out, err = command("--json", "--input", path)
    records = [json.loads(line) for line in out.splitlines()]
    assert (code, [record["token_ids"] for record in records]) == (0, [output.token_ids for output in expected])
    assert {"text", "finish_reason", "logprobs", "prompt_logprobs", "cached_tokens", "rounds"} <= records[0].keys()
    assert "capacity " in err and "kernels " in err
    assert "tokens a round, accepted by position" in err.splitlines()[-1]


def test_lines_share_a_prefix_only_within_their_namespace(command):
    lines = "".join(json.dumps({"token_ids": [5] * 9, "namespace": name}) + "\n" for name in ("a", "b", None, "a"))
    _, out, _ = command("--json", "--input", "-", "scheduler.max_requests=1", stdin=lines.encode())
    assert [json.loads(line)["cached_tokens"] for line in out.splitlines()] == [0, 0, 0, 8]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{broken", "not valid JSON"),
        (b'"text"', "exactly one of"),
        (b'{"prompt": "a", "token_ids": [1]}', "exactly one of"),
        (b'{"prompt": ""}', "The prompt is empty"),
        (b'{"prompt": "\xff"}', "not valid utf-8"),
        (b'{"prompt": "\\ud800"}', "not valid Unicode"),
        (b'{"token_ids": [99999]}', "token id 99999"),
        (b'{"messages": [{"role": "user"}]}', "content must be text"),
        (b'{"prompt": "a", "namespace": 1}', "namespace must be text"),
        (b'{"prompt": "a", "temperature": 1}', "sampling.temperature"),
        (b'{"prompt": "a", "sampling_params": {}}', "sampling_params cannot stand beside"),
    ],
)
def test_a_bad_line_is_named_before_any_work(command, tmp_path, line, cause):
    (tmp_path / "in.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + line)
    code, out, err = command("--input", tmp_path / "in.jsonl")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "in.jsonl, line 3: " in err and cause in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "The prompt is empty"),
        (["--input", "absent.jsonl"], "Cannot read absent.jsonl"),
        (["--prompt", "x", "cache.token=1"], "Did you mean cache.tokens"),
        (["--prompt", "x", "sampling.seed=1,2"], "sampling.seed"),
        (["--prompt", "x", "def f():"], "Cannot read the override"),
        (["--prompt", "x", "--config-dir", "absent"], "is not a folder"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(command, arguments, cause):
    code, out, err = command(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_hydras_options(command, tmp_path):
    code, out, _ = command(
        "--multirun", "--json", "--prompt", "import", "spec=none", "spec.steps=2", "sampling.max_tokens=1,3"
    )
    assert (code, [len(json.loads(line)["token_ids"]) for line in out.splitlines()]) == (0, [1, 3])
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "small.yaml").write_text("# @package _global_\ncache:\n  tokens: 777\n")
    code, out, _ = command("--cfg", "job", "--config-dir", tmp_path, "+site=small")
    assert code == 0 and "tokens: 777" in out
    (tmp_path / "site" / "small.yaml").write_text("cache: [")
    code, _, err = command("--cfg", "job", "--config-dir", tmp_path, "+site=small")
    assert code == 2 and "not valid YAML" in err and "small.yaml" in err


def test_the_version_is_the_projects(run_command):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    if not list(metadata.distributions(name=project["name"])):
        pytest.skip("the package is not installed")
    assert run_command("--version")[:2] == (0, f"dsa-runtime {project['version']}\n")


def test_a_sweep_that_changes_folder_keeps_its_results(run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, _ = run_command("plan", "-m", "gpu=h100,h200", "hydra.job.chdir=true", "--out", "results")
    saved = [json.loads((tmp_path / "results" / job / "plan.json").read_text()) for job in "01"]
    assert (code, [result["overrides"] for result in saved]) == (0, [["gpu=h100"], ["gpu=h200"]])


@pytest.mark.parametrize("mode", ["--multirun", "hydra.run.dir=elsewhere"])
@pytest.mark.parametrize(
    ("arguments", "sign_of_reading"),
    [
        ("plan --out saved", "would overwrite saved"),
        ("generate --input broken/config.json", "line 1: not valid JSON"),
        ("ab --input broken/config.json", "line 1: not valid JSON"),
        ("ab --config-dir . --b +site=bad", "--b: cache.tokens must be an integer"),
        ("plan model.path=./broken", "config.json is not valid JSON"),
        ("plan spec=dspark spec.path=./broken", "config.json is not valid JSON"),
        ("generate --prompt x lora.path=./broken", "adapter_config.json is not valid JSON"),
    ],
)
def test_relative_paths_start_where_the_command_was_run(
    run_command, tmp_path, monkeypatch, mode, arguments, sign_of_reading
):
    """Each path leads to a file with a mistake, which the command can name only if it finds the file."""
    files = dict.fromkeys(["saved/plan.json", "saved/0/plan.json"], "{}")
    files |= dict.fromkeys(["broken/config.json", "broken/adapter_config.json"], "{")
    files["site/bad.yaml"] = "# @package _global_\ncache:\n  tokens: many\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    code, _, err = run_command(*arguments.split(), mode, "hydra.job.chdir=true")
    assert code == 2 and sign_of_reading in err


def test_a_line_that_fails_is_named_and_the_others_are_kept(command, expected, monkeypatch):
    append = Request.append

    def poisoned(request, sample):
        is_second_line = list(request.tokens) == LINES[1]["token_ids"]
        append(request, Sample(sample.token, math.nan, {}) if is_second_line else sample)

    monkeypatch.setattr(Request, "append", poisoned)
    code, out, err = command("--json", "--input", "-", stdin="\n".join(map(json.dumps, LINES)).encode())
    first, failed, last = map(json.loads, out.splitlines())
    assert (code, first["token_ids"], last["token_ids"]) == (2, expected[0].token_ids, expected[2].token_ids)
    assert "line 2: " in failed["error"] and f"dsa-runtime: error: {failed['error']}\n" in err


def test_standard_output_that_is_closed_or_ascii_only(run_command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert "Standard output is closed" in run_command("plan")[0]
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert "encoding, ascii, cannot hold" in run_command("plan", "--cfg", "job", "serve.name='日本語'")[0]
    monkeypatch.setattr(Generation, "__iter__", lambda _: iter([Delta("日本語", [1], "stop")]))
    assert "encoding, ascii, cannot hold" in run_command("generate", "--prompt", "x", "spec=none")[0]


def test_a_second_ctrl_c_while_python_exits_gets_one_line():
    program = """
import atexit, signal, sys
from dsa_runtime import cli
signal.signal(signal.SIGINT, signal.default_int_handler)
cli.parse_arguments = lambda _: signal.raise_signal(signal.SIGINT)
atexit.register(signal.raise_signal, signal.SIGINT)
sys.exit(cli.main())
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("\n")) == (130, 1)
    assert ended.stderr.startswith("dsa-runtime: error: Interrupted again")
