"""Everything that release 0.1.0 promised in its manual, as literal lists, tried through the public interface alone.

These lists only grow. A failure here means that a change breaks existing users.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import reduce
from operator import getitem

import httpx
import pytest
import torch
import yaml
from omegaconf import OmegaConf

from dsa_runtime import DsaError, Engine, SamplingParams, ops
from tests.flash.checkpoint import write_flash

SMALL = ["device=cpu", "scheduler.max_requests=2", "cache.tokens=1024"]
MESSAGES = [{"role": "user", "content": "import"}]


def missing(names, found):
    return [name for name in names.split() if name not in found]


# The library.

OUTPUT_FIELDS = "text token_ids finish_reason logprobs top_logprobs prompt_logprobs cached_tokens rounds"
STATS_KEYS = """path capacity_tokens free_tokens running waiting preemptions prefill_tokens generated_tokens
decode_steps tokens_per_round acceptance_by_position windows launches_per_round streams prefix_cache memory
memory_phases memory_warnings"""
MEMORY_PHASES = ["before load", "after weights", "after capture", "after warm-up", "steady"]
SAMPLING = {  # each field's default, and another value
    "max_tokens": (128, 3),
    "temperature": (0, 0.5),
    "top_k": (0, 5),
    "top_p": (1, 0.9),
    "min_p": (0, 0.1),
    "seed": (None, 7),
    "stop": ((), "never"),
    "stop_token_ids": ((), [9]),
    "ignore_eos": (False, True),
    "logprobs": (False, True),
    "prompt_logprobs": (False, True),
    "top_logprobs": (0, 20),
}


@pytest.fixture(scope="module")
def engine():
    with Engine.from_overrides([*SMALL, "spec=dspark", "spec.rows=4", "sampling.max_tokens=5"]) as engine:
        yield engine


def test_sampling_params_and_outputs(engine):
    assert {name: getattr(SamplingParams(), name) for name in SAMPLING} == {k: v[0] for k, v in SAMPLING.items()}
    params = SamplingParams(**{name: other for name, (_, other) in SAMPLING.items()})
    [output] = engine.generate(prompts=[[50, 60, 70, 80]], params=params)
    assert missing(OUTPUT_FIELDS, dir(output)) == []
    assert isinstance(output.text, str) and output.finish_reason == "length" and output.rounds > 0
    assert len(output.token_ids) == len(output.logprobs) == len(output.prompt_logprobs) == 3
    assert [len(likeliest) for likeliest in output.top_logprobs] == [20] * 3


def test_the_kinds_of_prompt_and_params(engine):
    prompts = ["import os", [50, 60], MESSAGES]
    assert [len(output.token_ids) for output in engine.generate(prompts)] == [5, 5, 5]
    outputs = engine.generate(prompts, [SamplingParams(max_tokens=count) for count in (1, 2, 3)])
    assert [len(output.token_ids) for output in outputs] == [1, 2, 3]
    assert outputs[0].logprobs is outputs[0].top_logprobs is outputs[0].prompt_logprobs is None
    with pytest.raises(DsaError):
        engine.generate([""])


def test_namespaces_and_flush_cache(engine):
    prompt = list(range(40, 60))
    assert engine.generate([prompt], namespace="one")[0].cached_tokens == 0
    assert engine.submit(prompt, namespace="one").result().cached_tokens > 0
    assert engine.submit(prompt, namespace="two").result().cached_tokens == 0
    engine.flush_cache()
    assert engine.generate([prompt], namespace="one")[0].cached_tokens == 0


def test_streaming_and_aborting(engine):
    with engine.submit(prompt="import os\n", params=SamplingParams(max_tokens=6)) as generation:
        deltas = list(generation)
    output = generation.result()
    assert "".join(delta.text for delta in deltas) == output.text
    assert [token for delta in deltas for token in delta.token_ids] == output.token_ids
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == ["length"]

    stopped = engine.submit("import os\n", SamplingParams(stop_token_ids=output.token_ids[:1]))
    with engine.submit("import") as left:
        pass
    aborted = engine.submit("import")
    aborted.abort()
    assert [each.result().finish_reason for each in (stopped, left, aborted)] == ["stop", "abort", "abort"]


def test_stats(engine):
    engine.generate(["import os"])
    stats = json.loads(json.dumps(engine.stats()))
    assert missing(STATS_KEYS, stats) == []
    assert missing("rounds_by_rows predicted_by_position rows_saved", stats["windows"]) == []
    assert missing("hits hit_tokens components", stats["prefix_cache"]) == []
    for component in ("full", "window"):
        assert missing("free cached held evictions", stats["prefix_cache"]["components"][component]) == []
    for phase in MEMORY_PHASES:
        assert missing("owners ledger allocated reserved driver unexplained", stats["memory_phases"][phase]) == []
    assert stats["streams"]["round"] == "not measured"


def test_stats_of_recurrent_layers(tmp_path):
    with Engine.from_overrides([*SMALL, f"model.path={write_flash(tmp_path).folder}", "spec=none"]) as engine:
        assert missing("free cached held evictions", engine.stats()["prefix_cache"]["components"]["state"]) == []


@pytest.mark.parametrize("container", [dict, OmegaConf.create])
def test_an_engine_from_a_partial_config(container):
    config = {"model": {"layers": 1}, "spec": "none", "device": "cpu", "cache": {"tokens": 128}}
    engine = Engine(config=container(config))
    assert engine.stats()["capacity_tokens"] == 128
    engine.close()


# The ops: positional arguments in order, and keyword arguments with their defaults.

OPS = {
    "prologue": (
        """x key_gate_weight norm_weight norm_bias latent latent_scale query_weight query_scale rope_table positions
        slots cache""",
        {"interleaved": True, "hadamard": False, "ue8m0": False, "reserved_slot": 0},
    ),
    "select": ("queries gates cache page_table requests lengths", {"k": 2048, "window": 1, "max_length": None}),
    "attend": ("queries rotated_queries cache slots scale", {}),
    "topk": ("scores lengths k", {}),
}


def call_op(name, *values):
    """By position, and again by name with the defaults spelt out. The two must agree."""
    names, defaults = OPS[name]
    op = getattr(ops, name)
    by_position = op(*values)
    by_name = op(**dict(zip(names.split(), values, strict=True)), **defaults)
    torch.testing.assert_close(by_name, by_position, rtol=0, atol=0)
    return by_position


def test_ops():
    bf16, int32 = torch.bfloat16, torch.int32
    index_cache = torch.zeros(2, 64 * 132, dtype=torch.uint8)
    positions = torch.arange(5)
    x, latent = torch.randn(2, 5, 128, dtype=bf16)
    key_side = x, torch.randn(128 + 8, 128, dtype=bf16), torch.ones(128), torch.zeros(128)
    query_side = latent, None, torch.randn(8 * 128, 128, dtype=bf16), None
    places = torch.randn(5, 64), positions, 64 + positions, index_cache
    queries, gates = call_op("prologue", *key_side, *query_side, *places)
    assert (queries.shape, gates.shape) == ((5, 8, 128), (5, 8))

    page_table = torch.tensor([[1]], dtype=int32)
    slots = call_op("select", queries, gates, index_cache, page_table, 0 * positions, positions + 1)
    assert slots.shape == (5, 2048) and slots[2, :4].tolist() == [64, 65, 66, -1]

    absorbed, rotated = torch.randn(5, 8, 576, dtype=bf16).split([512, 64], dim=2)
    latent_cache = torch.randn(128, 1, 576, dtype=bf16)
    out = call_op("attend", absorbed, rotated, latent_cache, slots, 0.1)
    torch.testing.assert_close(out[0], latent_cache[64, :, :512].expand(8, 512))  # row 0 sees one token

    best = call_op("topk", torch.tensor([[1.0, 3.0, 2.0, 9.0]]), torch.tensor([3], dtype=int32), 2)
    assert best.tolist() == [[1, 2]]


# The settings.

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
JSON_KEYS = {
    "plan": """checkpoint_bytes bytes_per_rank estimates available_bytes bytes_per_token max_tokens context
    concurrent_requests fits shortfall_bytes remedies""",
    "profile": "clock stages total_us step_us kernels graph_launches other_launches streams memory",
    "ab": "verdict reasons difference rollback gates speed prompts trials",
    "doctor": "verdict reasons checks versions",
}
TINY_AB = ["ab=quick", "ab.pairs=2", "ab.prompts=2", "ab.new_tokens=4", "ab.long_context=64", "ab.concurrency=2"]


@pytest.fixture
def run_tool(run_json, tmp_path):
    """Checks what all four tools promise. Gives the exit code, the object, and the other files' text by name."""

    def run(command, *arguments):
        code, result = run_json(command, *arguments, "--out", tmp_path / "out")
        assert missing(f"format command overrides {JSON_KEYS[command]}", result) == []
        files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
        assert json.loads(files.pop(f"{command}.json")) == result and result["command"] == command
        return code, result, files

    return run


@contextmanager
def process(*arguments, **options):
    command = [sys.executable, "-m", "dsa_runtime", *arguments]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options) as child:
        try:
            yield child
        finally:
            child.kill()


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


# The server.

KEY = "sesame"
COMMON_PARAMETERS = {
    "model": "released",
    "max_tokens": 3,
    "temperature": 0.5,
    "top_p": 0.9,
    "seed": 1,
    "stop": ["never"],
    "top_k": 5,
    "min_p": 0.01,
    "stop_token_ids": [9],
    "ignore_eos": True,
    "cache_salt": "one",
    "user": "someone",
    "safety_identifier": "someone",
    "prompt_cache_key": "something",
    "n": 1,
}
CHAT_PARAMETERS = {
    "messages": MESSAGES,
    "max_completion_tokens": 3,
    "logprobs": True,
    "top_logprobs": 2,
    "tools": [{"type": "function", "function": {"name": "weather"}}],
    "tool_choice": "none",
    "chat_template_kwargs": {"enable_thinking": False},
}


@pytest.fixture(scope="module")
def client():
    """Of the real command, which SIGTERM must end cleanly."""
    limits = "serve.name=released", "serve.max_body_mb=0.1", "serve.max_queue=8", "serve.drain_s=5"
    model = "device=cpu", "model.layers=1", "spec=none", "scheduler.max_requests=2"
    environment = os.environ | {"DSA_RUNTIME_API_KEY": KEY}
    with process("serve", "serve.host=127.0.0.1", "serve.port=0", *limits, *model, env=environment) as server:
        url = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
        headers = {"Authorization": f"Bearer {KEY}"}
        with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as http:
            yield http
        server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 0


def test_the_routes_that_report(client):
    [model] = client.get("/v1/models").json()["data"]
    assert model["id"] == "released" and model["max_model_len"] > 0
    assert client.get("/health").status_code == 200
    assert "# TYPE" in client.get("/metrics").text


@pytest.mark.parametrize("prompt", ["import", [50, 60], ["import", "def"], [[50], [60]]])
def test_completions(client, prompt):
    answer = client.post("/v1/completions", json={**COMMON_PARAMETERS, "prompt": prompt, "logprobs": 2}).json()
    assert missing("id object created model choices usage", answer) == []
    assert missing("prompt_tokens completion_tokens total_tokens prompt_tokens_details", answer["usage"]) == []
    choice = answer["choices"][-1]
    assert missing("index text logprobs finish_reason", choice) == []
    assert missing("tokens token_logprobs top_logprobs text_offset", choice["logprobs"]) == []
    assert len(choice["logprobs"]["tokens"]) == 3


def test_chat_completions(client):
    answer = client.post("/v1/chat/completions", json=COMMON_PARAMETERS | CHAT_PARAMETERS).json()
    [choice] = answer["choices"]
    assert missing("role content", choice["message"]) == []
    assert [missing("token logprob bytes top_logprobs", token) for token in choice["logprobs"]["content"]] == [[]] * 3


@pytest.mark.parametrize(
    ("route", "prompt", "part"),
    [("completions", {"prompt": "import"}, "text"), ("chat/completions", {"messages": MESSAGES}, "delta")],
)
def test_streams(client, route, prompt, part):
    body = {**prompt, "max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, end = re.findall(r"^data: (.*)$", client.post(f"/v1/{route}", json=body).text, re.MULTILINE)
    assert part in json.loads(chunks[0])["choices"][0] and end == "[DONE]"
    assert "cached_tokens" in json.loads(usage)["usage"]["prompt_tokens_details"]


def test_refusals(client):
    def refusal(**body):
        answer = client.post("/v1/completions", json={"prompt": "import"} | body)
        assert missing("message type param code", answer.json()["error"]) == []
        return answer.status_code, answer.json()["error"]["code"]

    assert refusal(best_of=2)[0] == 400
    assert refusal(max_tokens=10**6) == (400, "context_length_exceeded")
    assert refusal(prompt="x" * 200_000)[0] == 413
    assert client.get("/v1/models", headers={"Authorization": "Bearer wrong"}).status_code == 401
    filling = {"prompt": ["x"] * 10, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with client.stream("POST", "/v1/completions", json=filling):
        assert refusal()[0] == 429
    while client.post("/v1/completions", json={"prompt": "x", "max_tokens": 1}).status_code == 429:
        time.sleep(0.05)  # until the disconnect has aborted them


def test_ab_on_servers(client, run_tool, monkeypatch):
    """One server under two names."""
    monkeypatch.setenv("DSA_RUNTIME_A_KEY", KEY)
    monkeypatch.setenv("DSA_RUNTIME_B_KEY", KEY)
    a_url, b_url = (f"http://{host}:{client.base_url.port}/v1" for host in ("127.0.0.1", "localhost"))
    code, result, _ = run_tool("ab", *TINY_AB, "--a-url", a_url, "--b-url", b_url)
    assert (code, result["rollback"]) == (3, [a_url])
