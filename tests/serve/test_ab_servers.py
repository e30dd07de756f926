"""`ab` on URLs: two real servers, and mocks with one fault each."""

import json
import socket
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dsa_runtime.config.settings import AbSettings
from dsa_runtime.tools.ab import design, remote

QUICK = "ab=quick", "ab.pairs=2", "ab.prompts=2"
WORDS = [" one", " two", " three", " four", " five", " six"]
STREAMS = {"cuts its stream": {"text": " one"}, "streams junk": {"text": "???"}, "streams nothing": {"text": ""}}
UNSCORED = "no logprobs", "no alternatives", "other spelling"
FORCED_TOOLS = "required tool", "named tool"


class Mock(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, text, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        if self.server.fault == "locked":
            return self.send(f"{self.headers['Authorization']} is wrong", 401)
        self.send(json.dumps({"data": [{"id": "mock"}]}))

    def chat(self, body, fault):
        if fault == "no chat":
            return self.send("Not Found", 404)
        for field in body:
            if fault == f"refuses {field}":
                return self.send(f"{field} is not supported", 400)
        body = {field: value for field, value in body.items() if fault != f"ignores {field}"}

        text = '{"city": "Quito"}'
        if fault == ("tools" if "tools" in body else "JSON"):
            text = text[:-1]
        question = str(body["messages"])
        is_call = "tool_choice" in body or "Use the tool" in question
        if not (is_call or "response_format" in body or "JSON" in question):
            text = "Welcome!"
        if "stream" in body:
            return self.stream_chat(text, is_call, fault)
        call = {"function": {"name": "weather", "arguments": text}}
        message = {"content": None, "tool_calls": [call]} if is_call else {"content": text}
        choice = {"message": message, "finish_reason": "stop"}
        self.send(json.dumps({"choices": [choice], "usage": {"completion_tokens": 1}}))

    def stream_chat(self, text, is_call, fault):
        if is_call:
            functions = [{"name": "weather"}, {"arguments": text[:5]}, {"arguments": text[5:]}]
            if fault == "repeats a streamed name":
                functions[-1]["name"] = "weather"
            deltas = [{"tool_calls": [{"index": 0, "function": function}]} for function in functions]
        else:
            deltas = [{"content": text[:5]}, {"content": text[5:]}]
        choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
        events = [*(json.dumps({"choices": [choice]}) for choice in choices), "[DONE]"]
        self.send("".join(f"data: {event}\n\n" for event in events))

    def do_POST(self):
        body, fault = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.fault
        if "messages" in body:
            return self.chat(body, fault)
        words = WORDS[: min(body["max_tokens"], 3 if fault == "stops short" else 6)]
        if fault == "other spelling":
            words = [word.replace("four", "4") for word in words]
        text, usage = "".join(words), {"prompt_tokens": 100, "completion_tokens": len(words)}
        choice = {"text": text[:9] if fault == "cuts its text" else text, "finish_reason": "length"}
        if "stream" in body and fault in STREAMS:
            choice |= STREAMS[fault]
        if "ignore_eos" in body and "stream" in body and fault == "stops when timed":
            choice["finish_reason"] = "stop"
        if "logprobs" in body and fault != "no logprobs":
            words = [word.replace(" ", "Ġ") for word in words] if fault == "other spelling" else words
            best = None if fault == "no alternatives" else [{word: -1.0, "never": None} for word in words]
            choice["logprobs"] = {"tokens": words, "token_logprobs": [-1.0] * len(words), "top_logprobs": best}
        answer = json.dumps({"choices": [choice], "usage": usage})
        if fault == "errs" and "stream" in body:
            answer = json.dumps({"error": {"message": f"out of memory for {self.headers['Authorization']}"}})
        stream = f"data: {answer}\n\n" + "data: [DONE]\n\n" * (fault != "breaks off")
        self.send("<html>" if fault == "garbles" and "stream" in body else stream if "stream" in body else answer)


@pytest.fixture
def mock():
    with ExitStack() as stack:

        def start(fault=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Mock))
            server.fault = fault
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}/v1"

        yield start


def statuses(found):
    return {gate["name"]: gate["status"] for gate in found["gates"]}


@pytest.mark.slow
def test_two_real_servers(serving, run_json, monkeypatch, tmp_path):
    monkeypatch.setenv("DSA_RUNTIME_B_KEY", "sesame")
    with serving("spec=none") as (a, _), serving("spec=mtp", key="sesame") as (b, _):
        code, found = run_json("ab", "--a-url", f"{a}/v1", "--b-url", f"{b}/v1/", *QUICK, "--out", tmp_path / "out")
    gates = statuses(found)
    assert (code, found["verdict"], found["rollback"], len(found["speed"])) == (3, "hold", [f"{a}/v1"], 15)
    assert {gates[name] for name in ("tokens", "finish reasons", "logprob drift", "protocol", "refusals")} == {"pass"}
    assert {gates[name] for name in ("memory", "capacity", "streams", "tool calls")} == {"not measured"}
    assert ["sesame" in path.read_text() for path in (tmp_path / "out").iterdir()] == [False] * 3


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        ("stops short", {"protocol", "finish reasons"}),
        ("cuts its text", {"finish reasons"}),
        ("breaks off", {"protocol"}),
        ("stops when timed", {"protocol"}),
        ("garbles", {"protocol", "finish reasons"}),
        *((fault, {"finish reasons"}) for fault in STREAMS),
        ("errs", {"run"}),
        ("no chat", {"JSON", "tool calls", "structured output", *FORCED_TOOLS, "refusals"}),
        ("JSON", {"JSON", "structured output"}),
        ("tools", {"tool calls", *FORCED_TOOLS}),
        ("repeats a streamed name", {"tool calls", *FORCED_TOOLS}),
        ("refuses response_format", {"structured output", "refusals"}),
        ("ignores response_format", {"structured output"}),
        ("refuses tool_choice", {*FORCED_TOOLS, "refusals"}),
        ("ignores tool_choice", {*FORCED_TOOLS}),
        ("refuses no_stop_trim", {"refusals"}),
        *((fault, set()) for fault in UNSCORED),
    ],
)
def test_a_faulty_candidate(mock, run_json, monkeypatch, fault, failed):
    monkeypatch.setenv("DSA_RUNTIME_B_KEY", "sesame")
    code, found = run_json("ab", "--a-url", mock(), "--b-url", mock(fault), *QUICK)
    assert ({name for name, status in statuses(found).items() if status == "fail"}, code) == (
        failed,
        4 if failed else 3,
    )
    assert (statuses(found).get("logprob drift") == "not measured") == (fault in UNSCORED)
    assert ("out of memory for Bearer [key]" in found["reasons"][0]) == (fault == "errs")


def test_a_refusal_is_named_and_counts_only_against_a_candidate_that_is_alone_in_it(mock, run_json):
    def refusals(a_fault, b_fault):
        _, found = run_json("ab", "--a-url", mock(a_fault), "--b-url", mock(b_fault), *QUICK)
        [gate] = (gate for gate in found["gates"] if gate["name"] == "refusals")
        return f"{gate['status']}: {gate['detail']}"

    fault = "refuses tool_choice"
    lost = refusals(None, fault)
    assert lost.startswith("fail: b alone refuses a required tool, a named tool; ")
    assert lost.endswith("answers 400: tool_choice is not supported")
    assert refusals(fault, fault) == "pass: both refuse a required tool, a named tool"
    assert refusals(fault, None) == "pass: b takes all 22 kinds of request"


@pytest.mark.parametrize("long_context", [1, 192, 1024, 32768])
def test_the_short_cell_is_shorter_than_the_long_one(long_context):
    settings = AbSettings(pairs=2, prompts=2, new_tokens=6, long_context=long_context, concurrency=2)
    server = remote.ServerSurvey({}, max_context=0, characters_per_token=3, options={})
    engine = design.Survey({}, 65536, 65536, max_requests=4, index_topk=2048, drafts=False, cases=[], corpus=[1])
    for laid_out in remote.lay_out(server, server, settings, []), design.lay_out(engine, engine, settings):
        prompt_tokens = {cell.name: cell.prompt_tokens for cell in laid_out.cells}
        assert 1 <= prompt_tokens["batch 1, short"] <= prompt_tokens["batch 1, long"] / 2


def test_what_the_control_lacks_too_rejects_nothing(mock, run_json):
    code, found = run_json("ab", "--a-url", mock("no chat"), "--b-url", mock("no chat"), *QUICK)
    assert (code, statuses(found)["JSON"], statuses(found)["sparse prompts"]) == (3, "not measured", "open")
    code, found = run_json(
        "ab", "--a-url", mock("breaks off"), "--b-url", mock("breaks off"), *QUICK, "ab.long_context=4096"
    )
    assert (code, statuses(found)["protocol"], "sparse prompts" in statuses(found)) == (3, "open", False)


def test_mistakes(mock, run_command, monkeypatch):
    monkeypatch.setenv("DSA_RUNTIME_B_KEY", "sesame")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for arguments, words in (
            ([], "Give both"),
            (["--b-url", "localhost:1"], "not a base URL"),
            (["--b-url", "http://127.0.0.1:65536/v1"], "not a base URL"),
            (["--b-url", "http://me:sesame@127.0.0.1/v1"], "no password"),
            (["--b-url", mock(), "spec=mtp"], "spec=mtp cannot change a running server"),
            (["--b-url", mock("locked")], "answers 401: Bearer [key] is wrong"),
            (["--b-url", f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"], "gave no valid answer"),
        ):
            code, _, errors = run_command("ab", "--a-url", mock(), *arguments)
            assert code == 2 and words in errors and "sesame" not in errors
