"""A crowd of rude callers leaves the server whole. tests/benchmarks/test_crowd.py times it."""

import asyncio
import json
import logging
import re
import threading

import httpx
import pytest
from starlette.requests import Request

from dsa_runtime.serve import bodies, logs, writer
from dsa_runtime.serve.answers import TextAnswer
from dsa_runtime.serve.app import make_app
from tests.engine.test_batching import assert_idle
from tests.marks import slow
from tests.serve import crowd
from tests.serve.test_faults import SHORT, SMALL, connect
from tests.serve.test_load import text_of, wait_until

BYSTANDER = {"prompt": "def mean(values):", "max_tokens": 24, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize(("spec", "odd_values"), [("none", 25), slow("mtp", 400)])
def test_random_disconnects_and_bad_bodies(serving, caplog, spec, odd_values):
    def stream(url):
        with httpx.stream("POST", f"{url}/v1/completions", json=BYSTANDER | {"stream": True}, timeout=300) as answer:
            return text_of(answer.iter_lines())

    async def stream_in_a_crowd(url):
        requests = crowd.bad_requests(max_body_bytes=100_000, odd_values=odd_values)
        others = crowd.run_crowd(httpx.URL(url).port, 200, requests, seconds=odd_values / 20)
        text, _ = await asyncio.gather(asyncio.to_thread(stream, url), others)
        return text

    caplog.set_level(logging.INFO, logs.log.name)
    with serving(f"spec={spec}", "cache.tokens=2048", "serve.max_body_mb=0.1") as (url, served):
        for route, body in crowd.BODIES.items():
            assert httpx.post(url + route, json=body, timeout=60).status_code == 200
        alone = stream(url)
        assert asyncio.run(stream_in_a_crowd(url)) == alone

        wait_until(lambda: not served.jobs and not served.core.stats()["running"])
        assert_idle(served.core)
        for component in served.core.stats()["prefix_cache"]["components"].values():
            assert component["held"] == 0
        wait_until(lambda: not served.server.server_state.tasks and not served.server.server_state.connections)
    assert set(re.findall(r" status=(\S+)", caplog.text)) == {"200", "400", "413", "499"}
    assert "finish=error" not in caplog.text
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_the_crowd_has_a_body_for_every_route(serving):
    with serving(*SMALL) as (_, served):
        routes = make_app(served, None, lambda: False).openapi()["paths"]
    assert {path for path, methods in routes.items() if "post" in methods} == {*crowd.BODIES, "/flush_cache"}


def test_unfinished_uploads_hold_bounded_memory_and_shut_out_no_small_call(serving, monkeypatch):
    monkeypatch.setattr(bodies, "LARGE_BYTES", 1000)
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 15_000)
    large = json.dumps(SHORT).ljust(9000).encode()
    with serving(*SMALL, "serve.max_body_mb=0.01") as (url, _):

        def status(body):
            return httpx.post(f"{url}/v1/completions", content=body, timeout=60).status_code

        assert status(large) == status(large) == 200
        with connect(url) as unfinished:
            unfinished.sendall(crowd.http_request("/v1/completions", large)[:-1])
            wait_until(lambda: status(large) == 429)
            assert status(json.dumps(SHORT)) == 200
        wait_until(lambda: status(large) == 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_answer_is_the_same_and_is_written_while_others_are_served(serving, monkeypatch, stream):
    body = {"prompt": "import os", "max_tokens": 1, "echo": True, "logprobs": 3, "temperature": 0, "stream": stream}
    health_while_writing = []
    add = TextAnswer.add

    def add_after_a_health_check(answer, *arguments):
        health_while_writing.append(httpx.get(f"{url}/health", timeout=10).status_code)
        return add(answer, *arguments)

    def choices():
        answer = httpx.post(f"{url}/v1/completions", json=body, timeout=60)
        return json.loads(answer.text.splitlines()[0].removeprefix("data: "))["choices"]

    with serving(*SMALL) as (url, _):
        small = choices()
        monkeypatch.setattr(writer, "MAX_TOKENS_ON_LOOP", 4)  # which the prompt's tokens exceed
        monkeypatch.setattr(TextAnswer, "add", add_after_a_health_check)
        assert choices() == small
    assert health_while_writing == [200]


@pytest.mark.parametrize("large", [b" " * 1_000_001, b"[" * 20_001], ids=["bytes", "brackets"])
def test_large_bodies_are_parsed_one_at_a_time_and_small_ones_do_not_wait(large):
    begun = []
    may_end = threading.Event()

    def parse(body):
        begun.append(body)
        if body == large:
            may_end.wait(60)

    def request(body):
        async def receive():
            return {"type": "http.request", "body": body}

        return Request({"type": "http", "headers": []}, receive)

    async def read_three():
        reader = bodies.BodyReader(max_bytes=2_000_000)
        reads = [asyncio.create_task(reader.read(request(body), parse)) for body in (large, large, b"small")]
        await reads[-1]
        await asyncio.sleep(0.1)  # in which the second would begin, if it could
        large_ones_begun = begun.count(large)
        may_end.set()
        await asyncio.gather(*reads)
        return large_ones_begun

    assert (asyncio.run(read_three()), begun.count(large)) == (1, 2)
