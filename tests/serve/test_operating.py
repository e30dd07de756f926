"""The routes, metrics and log lines that operators and routers use."""

import logging
import os
import re
from importlib import metadata
from itertools import product

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dsa_runtime.serve import logs, tokenization
from dsa_runtime.serve.app import make_app
from tests.serve.test_load import LONG, wait_until

NAME = "org/demo"
MESSAGES = [{"role": "user", "content": "Add two numbers."}]


@pytest.fixture(scope="module")
def server(serving):
    with serving(f"serve.name={NAME}", "spec=mtp", "scheduler.max_requests=2", key="sesame") as started:
        yield started


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server[0], headers={"Authorization": "Bearer sesame"}, timeout=60) as http:
        yield http


@pytest.fixture
def backend(server):
    return server[1].core.inputs.tokenizer.backend


def test_the_key_guards_what_costs_or_changes_anything(server):
    guarded = [("GET", f"/v1/models/{NAME}"), ("GET", "/flush_cache")]
    guarded += [("POST", path) for path in ("/flush_cache", "/tokenize", "/detokenize")]
    assert {httpx.request(method, server[0] + path).status_code for method, path in guarded} == {401}
    assert {httpx.get(server[0] + path).status_code for path in ("/health", "/metrics", "/version")} == {200}
    for key, status in ("sesame", 200), ("wrong", 401):
        assert httpx.get(f"{server[0]}/v1/models", headers={"x-api-key": key}).status_code == status


def test_a_model_by_its_id_and_the_version(client, monkeypatch):
    [listed] = client.get("/v1/models").json()["data"]
    assert client.get("/v1/models/org/demo").json() == client.get("/v1/models/org%2Fdemo").json() == listed
    assert client.get("/v1/models/org").json()["error"]["code"] == "model_not_found"
    monkeypatch.setattr(metadata, "version", {"dsa-runtime": "1.2.3"}.get)
    assert client.get("/version").json() == {"version": "1.2.3"}


def test_tokenize_and_back(client, backend):
    texts = ["def mean(values): # 日本語", ""]
    encoded = backend.encode(texts[0])
    one = client.post("/tokenize", json={"model": NAME, "prompt": texts[0], "return_token_strs": True}).json()
    assert (one["tokens"], one["count"], one["token_strs"]) == (encoded.ids, len(encoded.ids), encoded.tokens)
    several = client.post("/tokenize", json={"prompt": texts}).json()
    assert (several["tokens"], several["count"]) == ([encoded.ids, []], [len(encoded.ids), 0])
    assert client.post("/detokenize", json={"tokens": several["tokens"]}).json()["text"] == texts
    with_end = client.post("/detokenize", json={"tokens": [*encoded.ids, 0]}).json()
    assert with_end == {"text": texts[0], "prompt": texts[0] + backend.id_to_token(0)}


def test_messages_count_as_in_chat(client):
    usage = client.post("/v1/chat/completions", json={"messages": MESSAGES, "max_tokens": 1}).json()["usage"]
    body = {"messages": MESSAGES, "add_generation_prompt": True, "add_special_tokens": False}
    assert client.post("/tokenize", json=body).json()["count"] == usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/tokenize", b"{", "JSON"),
        ("/tokenize", b"{}", "exactly one of"),
        ("/tokenize", b'{"prompt": 1}', "prompt: "),
        ("/tokenize", b'{"prompt": "\\ud800"}', "not valid Unicode"),
        ("/tokenize", b'{"messages": [' + b"[]," * 1_500_000 + b"[]]}", "at most 3,000,000 commas"),
        ("/tokenize", b'{"messages": [' + b"{}," * 70_000 + b"{}]}", "at most 65,536 items"),
        ("/detokenize", b'{"tokens": [' + b"1," * 3_000_000 + b"1]}", "at most 3,000,000 commas"),
        ("/tokenize", b'{"prompt": "' + b"x" * 101 + b'"}', "at most 100 characters"),
        ("/tokenize", b'{"messages": 1}', "messages"),
        ("/detokenize", b'{"tokens": [true]}', "tokens: "),
        ("/detokenize", b'{"tokens": [-1]}', "out of the range"),
        ("/detokenize", b'{"tokens": [[1], [100000000000000000000000]]}', "out of the range"),
        ("/detokenize", b'{"tokens": [[1, 2], [3, 4]]}', "at most 3 tokens"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_bodies(client, monkeypatch, route, body, cause):
    monkeypatch.setattr(tokenization, "MAX_CHARACTERS", 100)
    monkeypatch.setattr(tokenization, "MAX_TOKENS", 3)
    answer = client.post(route, content=body)
    assert answer.status_code == 400 and cause in answer.json()["error"]["message"]


def complete(client, **body):
    return client.post("/v1/completions", json={"temperature": 0, "ignore_eos": True} | body).json()["usage"]


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_flush_cache(client):
    complete(client, prompt=[7] * 9, max_tokens=1)
    assert cached(complete(client, prompt=[7] * 9, max_tokens=1)) == 8
    assert client.post("/flush_cache").status_code == 200
    assert cached(complete(client, prompt=[7] * 9, max_tokens=1)) == 0


def test_metrics_agree_with_what_callers_got(client):
    def scrape():
        totals = {}
        for family in text_string_to_metric_families(client.get("/metrics").text):
            for sample in family.samples:
                assert not sample.name.startswith("vllm:") or sample.labels["model_name"] == NAME
                name = sample.name.removeprefix("vllm:")
                totals[name] = totals.get(name, 0) + sample.value
        return totals

    before = scrape()
    usages = [complete(client, prompt="import os\nimport sys\nimport", max_tokens=12) for _ in range(2)]
    added = {name: value - before.get(name, 0) for name, value in scrape().items()}

    prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    for name in ("request_prompt_tokens_sum", "prompt_tokens_total", "prefix_cache_queries_total"):
        assert added[name] == prompt_tokens
    for name in ("request_generation_tokens_sum", "generation_tokens_total", "dsa_runtime_generated_tokens_total"):
        assert added[name] == 24
    for name in ("request_queue_time", "time_to_first_token", "e2e_request_latency", "dsa_runtime_call"):
        assert added[f"{name}_seconds_count"] == added["request_success_total"] == 2
    assert added["prefix_cache_hits_total"] == sum(map(cached, usages)) > 0
    rounds = added["spec_decode_num_drafts_total"]
    accepted = added["spec_decode_num_accepted_tokens_total"]
    assert added["inter_token_latency_seconds_count"] == rounds
    assert added["spec_decode_num_draft_tokens_total"] == 3 * rounds
    assert added["spec_decode_num_accepted_tokens_per_pos_total"] == accepted == 24 - 2 - rounds > 0
    parts = added["time_to_first_token_seconds_sum"] + added["inter_token_latency_seconds_sum"]
    assert parts == pytest.approx(added["e2e_request_latency_seconds_sum"])


def test_draft_tokens_follow_windows_that_are_sized_by_confidence(serving):
    with serving("spec=dspark", "spec.rows=3") as (url, _), httpx.Client(base_url=url, timeout=60) as client:
        complete(client, prompt="import os\nimport", max_tokens=12)
        families = text_string_to_metric_families(client.get("/metrics").text)
        totals = {family.name: family.samples[0].value for family in families if family.samples}
    assert totals["vllm:spec_decode_num_draft_tokens"] == 2 * totals["vllm:spec_decode_num_drafts"] > 0


def test_every_route_echoes_the_request_id_whatever_its_status(server):
    url, served = server
    routes = make_app(served, None, lambda: False).openapi()["paths"]
    assert {"/health", "/v1/chat/completions"} < set(routes)
    for path, methods in routes.items():
        for method, key in product(methods, ("sesame", "wrong")):
            answer = httpx.request(method, url + path, headers={"X-Request-Id": "trace-0", "x-api-key": key})
            assert answer.headers["x-request-id"] == "trace-0"
            is_open = path in ("/health", "/metrics", "/version")
            assert (answer.status_code == 401) == (key == "wrong" and not is_open)


@pytest.mark.parametrize("unsafe", [b"a b", b"a\tstatus=200", b"\xe9", b"x" * 129, b""])
def test_an_unsafe_request_id_is_replaced(client, unsafe):
    answer = client.get("/absent", headers={b"X-Request-Id": unsafe})
    assert re.fullmatch("[0-9a-f]{32}", answer.headers["x-request-id"])


def test_a_log_line_has_counts_and_no_text(client, caplog):
    caplog.set_level(logging.INFO, logs.log.name)
    body = {"prompt": "private words", "max_tokens": 2, "ignore_eos": True}
    answer = client.post("/v1/completions?private", json=body, headers={"X-Request-Id": "trace-1"})
    client.get("/forged%0Aline", headers={"X-Request-Id": "trace-2"})
    wait_until(lambda: "trace-1" in caplog.text and "trace-2" in caplog.text)
    assert answer.headers["x-request-id"] == "trace-1"
    assert "id=trace-1 method=POST path=/v1/completions status=200" in caplog.text
    assert "output_tokens=2 finish=length" in caplog.text
    assert "path=/forged%0Aline status=404" in caplog.text
    assert "private" not in caplog.text and "sesame" not in caplog.text


def test_a_caller_who_leaves_is_logged_as_no_error_of_the_server(client, caplog):
    caplog.set_level(logging.INFO, logs.log.name)
    with pytest.raises(httpx.ReadTimeout):
        client.post("/v1/completions", json=LONG, headers={"X-Request-Id": "trace-3"}, timeout=0.2)
    wait_until(lambda: "trace-3" in caplog.text)
    assert "id=trace-3 method=POST path=/v1/completions status=499" in caplog.text


def test_a_log_that_no_one_reads_holds_no_one_up(monkeypatch):
    reader, writer = os.pipe()
    monkeypatch.setattr(logs, "STANDARD_ERROR", writer)
    monkeypatch.setattr(logs, "MAX_WAITING_LINES", 10)
    handler = logs.BackgroundHandler()
    for _ in range(100):
        handler.handle(logging.makeLogRecord({"msg": "x" * 100_000}))
    assert os.read(reader, 1) == b"x"
    os.close(reader)
    handler.finish()
