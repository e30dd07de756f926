"""What a supervisor and a load balancer see when ranks, logs, descriptors or uploads fail."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from dsa_runtime.serve import async_engine, bodies, connections
from dsa_runtime.serve.loading import answering_503
from tests.serve import crowd
from tests.serve.test_load import LONG, wait_until

SMALL = "model.layers=1", "spec=none", "scheduler.max_requests=2"
SHORT = {"prompt": "a", "max_tokens": 2}
STREAM = LONG | {"stream": True}


@contextmanager
def command(*overrides, before="pass"):
    """The real command and its URL. `before` is Python that its process runs first."""
    program = f"import sys; {before}; from dsa_runtime.cli import main; sys.exit(main())"
    arguments = [sys.executable, "-c", program, "serve", "serve.port=0", "device=cpu", *SMALL, *overrides]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("serving"))
            yield server, line.split()[1].removesuffix("/v1")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def rank_1_of(server):
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    [rank] = [child for child in children if b"engine.worker" in Path(f"/proc/{child}/cmdline").read_bytes()]
    return int(rank)


def health(url):
    return httpx.get(f"{url}/health", timeout=60).status_code


def last_event(lines):
    *_, last, done = filter(None, lines)
    assert done == "data: [DONE]"
    return json.loads(last.removeprefix("data: "))


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60)


@pytest.mark.slow
def test_a_dead_rank_is_named_to_open_calls_and_the_server_exits_with_1():
    with command("parallel.tp=2") as (server, url):
        with httpx.stream("POST", f"{url}/v1/completions", json=STREAM, timeout=60) as answer:
            next(lines := answer.iter_lines())
            os.kill(rank_1_of(server), signal.SIGKILL)
            assert "Rank 1 died" in last_event(lines)["error"]["message"]
        assert server.wait(60) == 1
        assert "Traceback" not in server.stderr.read()


@pytest.mark.slow
def test_a_hung_rank_fails_the_health_check_and_sigterm_ends_all_ranks():
    impatient = "from dsa_runtime.serve import async_engine as e; e.STALL_SECONDS = e.STOP_SECONDS = 0.5"
    with command("parallel.tp=2", before=impatient) as (server, url):
        rank = rank_1_of(server)
        os.kill(rank, signal.SIGSTOP)
        with httpx.stream("POST", f"{url}/v1/completions", json=STREAM, timeout=60) as answer:
            wait_until(lambda: health(url) == 503)
            server.terminate()
            assert "shut down" in last_event(answer.iter_lines())["error"]["message"]
        assert server.wait(30) == 1
        assert not Path(f"/proc/{rank}").exists()


def test_few_descriptors_give_429_and_a_broken_log_does_not_cut_the_drain():
    async def overload(url):
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=url, timeout=60, limits=limits) as client:
            calls = [client.build_request("POST", "/v1/completions", json=STREAM) for _ in range(150)]
            answers = await asyncio.gather(*(client.send(call, stream=True) for call in calls))
            assert {answer.status_code for answer in answers} == {200, 429}
            assert (await client.get("/health")).status_code == 200

    with command(before="import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))") as (server, url):
        asyncio.run(overload(url))
        server.stderr.close()
        wait_until(lambda: httpx.post(f"{url}/v1/completions", json=SHORT, timeout=60).status_code == 200)
        body = STREAM | {"max_tokens": 100, "stream_options": {"include_usage": True}}
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60) as answer:
            next(lines := answer.iter_lines())
            server.terminate()
            assert last_event(lines)["usage"]["completion_tokens"] == 100
        assert server.wait(60) == 0


@pytest.mark.slow
def test_a_second_ctrl_c_ends_the_drain_without_a_traceback():
    with command() as (server, url):
        with httpx.stream("POST", f"{url}/v1/completions", json=STREAM, timeout=60) as answer:
            next(lines := answer.iter_lines())
            server.send_signal(signal.SIGINT)
            assert server.stderr.readline().startswith("draining 1 open")
            server.send_signal(signal.SIGINT)
            assert "shut down" in last_event(lines)["error"]["message"]
        assert server.wait(30) == 130
        assert "Traceback" not in server.stderr.read()


def test_the_port_answers_503_while_the_model_loads_and_stays_open():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with answering_503(listener):
            assert health(url) == 503
            answer = httpx.post(f"{url}/v1/completions", json=SHORT, headers={"X-Request-Id": "early"})
            assert "loading" in answer.json()["error"]["message"] and answer.headers["x-request-id"] == "early"
        connect(url).close()


def test_a_slow_step_fails_the_health_check_only_while_it_lasts(serving, monkeypatch):
    monkeypatch.setattr(async_engine, "STALL_SECONDS", 0.1)
    compiled = threading.Event()
    with serving(*SMALL) as (url, served):
        launch = served.core.runner.launch
        monkeypatch.setattr(served.core.runner, "launch", lambda step: compiled.wait(60) and launch(step))
        with httpx.stream("POST", f"{url}/v1/completions", json=SHORT | {"stream": True}, timeout=60) as answer:
            wait_until(lambda: health(url) == 503)
            compiled.set()
            assert last_event(answer.iter_lines())["choices"][0]["finish_reason"]
        wait_until(lambda: health(url) == 200)


def test_requests_that_never_finish_arriving_are_closed(serving, monkeypatch):
    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 0.2)
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.2)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 1000\r\n"
    with serving(*SMALL) as (url, _), ExitStack() as stack:
        silent, half_a_head, half_a_body = (stack.enter_context(connect(url)) for _ in range(3))
        half_a_head.sendall(head)
        half_a_body.sendall(head + b"\r\n{")
        assert half_a_body.makefile("rb").read().startswith(b"HTTP/1.1 408")
        assert silent.recv(1) == half_a_head.recv(1) == b""


def test_an_answer_that_is_never_read_is_dropped(serving, monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.2)
    larger_than_the_kernels_buffers = {"prompt": "\x01" * 1_000_000, "return_token_strs": True}
    with serving(*SMALL) as (url, served), connect(url) as deaf:
        deaf.sendall(crowd.http_request("/tokenize", crowd.encoded(larger_than_the_kernels_buffers)))
        assert deaf.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not served.server.server_state.connections)
