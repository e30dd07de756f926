"""The released routes and parameters of the server."""

import json
import os
import re
import signal
import time

import httpx
import pytest

from tests.released.common import MESSAGES, TINY_AB, missing, process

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
