"""Many callers, rude ones, failures and shutdown."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from dsa_runtime import Engine, SamplingParams
from tests.engine.test_batching import assert_idle

LONG = {"prompt": "import os\n", "max_tokens": 4000, "ignore_eos": True}


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def text_of(lines):
    *events, done = (line.removeprefix("data: ") for line in lines if line)
    assert done == "[DONE]"
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


def call_without_reading(url, body):
    connection, data = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))), json.dumps(body)
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    return connection


def test_two_hundred_streams_of_which_half_leave(serving):
    prompts = [f"def f{number % 10}(" for number in range(200)]
    with Engine.from_overrides(["model.dtype=float32", "spec=none"]) as engine:
        expected = [output.text for output in engine.generate(prompts[:10], SamplingParams(max_tokens=6))]

    async def stream(client, number):
        leaves = number // 10 % 2
        body = {"prompt": prompts[number], "temperature": 0, "stream": True, "max_tokens": 6} | (LONG if leaves else {})
        async with client.stream("POST", "/v1/completions", json=body) as answer:
            if not leaves:
                assert text_of([line async for line in answer.aiter_lines()]) == expected[number % 10]
            elif number % 2:  # the others leave while they may still be waiting
                await anext(answer.aiter_lines())

    async def mistake(client, body, status):
        assert (await client.post("/v1/completions", content=body)).status_code == status

    async def crowd(url):
        async with httpx.AsyncClient(base_url=url, timeout=300, limits=httpx.Limits(max_connections=None)) as client:
            mistakes = (mistake(client, *case) for case in [(b"{", 400), (b" " * 20_000, 413)] * 10)
            await asyncio.gather(*(stream(client, number) for number in range(200)), *mistakes)

    with serving("spec=dspark", "spec.rows=2", "cache.tokens=4096", "serve.max_body_mb=0.01") as (url, served):
        asyncio.run(crowd(url))
        wait_until(lambda: not served.jobs and not served.core.stats()["running"])
        assert_idle(served.core)
        assert [pool["held"] for pool in served.core.stats()["prefix_cache"]["components"].values()] == [0, 0]


def test_a_full_queue_a_caller_who_never_reads_and_one_who_leaves(serving):
    with serving("scheduler.max_requests=2", "serve.max_queue=1", "spec=none") as (url, served):

        def short():
            return httpx.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 3}, timeout=60)

        with call_without_reading(url, LONG | {"stream": True, "logprobs": 20}):
            wait_until(lambda: served.load == 1)
            assert short().status_code == 200
            with call_without_reading(url, LONG), call_without_reading(url, LONG):
                wait_until(lambda: served.load == 3)
                assert (short().status_code, short().headers["retry-after"]) == (429, "1")
            wait_until(lambda: served.load == 1)
        wait_until(lambda: not served.load and not served.core.stats()["running"])
        assert served.core.stats()["generated_tokens"] < 4000


def test_a_failed_engine_fails_its_calls_and_ends_the_server(serving, monkeypatch):
    with serving() as (url, served):
        with httpx.stream("POST", f"{url}/v1/completions", json=LONG | {"stream": True}, timeout=60) as answer:
            next(lines := answer.iter_lines())
            monkeypatch.setattr(served.core.runner, "launch", lambda scheduled: 1 / 0)
            *_, error, done = filter(None, lines)
        assert "ZeroDivisionError" in json.loads(error[6:])["error"]["message"] and done == "data: [DONE]"
        wait_until(lambda: not served.is_running)
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"{url}/health")


def test_calls_that_outlast_the_drain_are_told(serving):
    with serving("serve.drain_s=1") as (url, served), ThreadPoolExecutor() as pool:
        whole = pool.submit(httpx.post, f"{url}/v1/completions", json=LONG, timeout=60)
        with httpx.stream("POST", f"{url}/v1/completions", json=LONG | {"stream": True}, timeout=60) as answer:
            wait_until(lambda: served.load == 2)
            served.server.should_exit = True
            *_, error, done = filter(None, answer.iter_lines())
    assert whole.result().status_code == 503 and done == "data: [DONE]"
    assert json.loads(error[6:]) == whole.result().json() and "shut down" in error


def test_sigterm_drains_and_the_key_is_never_logged():
    command = [sys.executable, "-m", "dsa_runtime", "serve", "serve.port=0", "device=cpu"]
    environment, log = os.environ | {"DSA_RUNTIME_API_KEY": "sesame", "OMP_NUM_THREADS": "1"}, ""
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            while not (found := re.search(r"serving +(\S+)", log)):
                line = server.stdout.readline()
                assert line, log
                log += line
            body = LONG | {"max_tokens": 100, "stream": True, "stream_options": {"include_usage": True}}
            call = {"json": body, "headers": {"Authorization": "Bearer sesame"}, "timeout": 60}
            with httpx.stream("POST", f"{found[1]}/completions", **call) as answer:
                next(lines := answer.iter_lines())
                server.send_signal(signal.SIGTERM)
                *_, last, done = filter(None, lines)
            log += server.communicate(timeout=60)[0]
        finally:
            server.kill()
    assert (json.loads(last[6:])["usage"]["completion_tokens"], done, server.returncode) == (100, "data: [DONE]", 0)
    assert "sesame" not in log and "Traceback" not in log
    assert "chat     the checkpoint's template" in log


@pytest.mark.parametrize("mistake", ["port", "key"])
def test_what_cannot_be_served_is_refused_before_weights_load(run_command, monkeypatch, mistake):
    if mistake == "key":
        monkeypatch.setenv("DSA_RUNTIME_API_KEY", " ")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, errors = run_command("serve", f"serve.port={taken.getsockname()[1]}")
    assert code == 2 and errors.count("\n") == 1 and ("Cannot listen" if mistake == "port" else "is empty") in errors
