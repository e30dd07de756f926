"""Real servers, real NIXL and the real router, all on loopback. They need the extra, and `vllm-router` on the PATH."""

import asyncio
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import openai
import pytest

from dsa_runtime.serve.disaggregation.transport import Transport
from tests.cache.families import SOURCE
from tests.disaggregation.servers import (
    CALLS,
    cached_tokens,
    command,
    complete,
    decode_body,
    handoffs,
    metric,
    post,
    prefill,
    prefill_body,
    wait_until,
    wait_until_nothing_is_held,
)
from tests.disaggregation.test_handoff import assert_undisturbed

pytest.importorskip("nixl")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # as openai calls completions
needs_router = pytest.mark.skipif(shutil.which("vllm-router") is None, reason="needs vllm-router")

SMALL = "device=cpu", "spec=none", "model.layers=1", "cache.tokens=8192"
LISTENING = "0A"  # a socket's state in /proc/net/tcp


@pytest.fixture(autouse=True)
def no_ucx_settings(monkeypatch):
    """The servers must keep UCX on loopback by themselves."""
    monkeypatch.delenv("UCX_TLS", raising=False)
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)


def listening_addresses(pid):
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            sockets.add(os.readlink(descriptor))
    tables = (path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table)
    return [row[1].partition(":")[0] for row in rows if row[3] == LISTENING and f"socket:[{row[9]}]" in sockets]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextmanager
def routed(sender, receiver):
    """The command of docs/disaggregation.md, and a client for it."""
    port = free_port()
    arguments = ["vllm-router", "--vllm-pd-disaggregation", "--prefill", sender, "--decode", receiver]
    arguments += ["--policy", "round_robin", "--host", "127.0.0.1", "--port", port]
    arguments += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    url = f"http://127.0.0.1:{port}"

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(url + "/health", trust_env=False).status_code == 200

    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as router:
        try:
            wait_until(is_up)
            yield url, openai.OpenAI(base_url=url + "/v1", api_key="none", max_retries=0)
        finally:
            router.kill()


@contextmanager
def recording(bodies, params):
    """The URL of a server that appends each call's body to a list, and answers with these `kv_transfer_params`."""
    answer = json.dumps({"kv_transfer_params": params}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def decode_role(sender):
    return "serve.role=decode", f"serve.prefill_peers=[{sender}]"


def test_from_the_layer_split_to_tensor_ranks(family, serving):
    overrides, prompt = family("embedded mtp")
    split = "parallel.cp=2", "parallel.layer_split=true", "cache.tokens=1024"
    with (
        command(*overrides, *split, "serve.role=prefill") as (process, sender),
        serving(*overrides, "parallel.tp=2", "cache.tokens=1024", *decode_role(sender)) as (receiver, engine),
    ):
        answer = complete(receiver, prompt, prefill(sender, prompt))
        assert_undisturbed(answer, engine, overrides, prompt)
        assert set(listening_addresses(process.pid) + listening_addresses(os.getpid())) == {"0100007F"}
        process.terminate()
        assert process.wait(30) == 0


@needs_router
def test_the_imitation_of_the_router_sends_what_the_real_one_does():
    bodies = []
    params = {"do_remote_prefill": True, "handles": ["a"]}
    with recording(bodies, params) as sender, recording(bodies, params) as receiver, routed(sender, receiver) as served:
        url, _ = served
        for route, call in CALLS.items():
            body = call | {"model": "demo"}
            bodies.clear()
            assert post(url, body, route).status_code == 200
            assert bodies == [prefill_body(body, route), decode_body(body, params, route)]


@needs_router
def test_the_router_serves_the_openai_client(serving):
    messages = [{"role": "user", "content": SOURCE[:600]}]
    with (
        command(*SMALL, "serve.role=prefill", "serve.handoff_s=3") as (_, sender),
        serving(*SMALL, *decode_role(sender)) as (receiver, engine),
        serving(*SMALL) as (plain, _),
        routed(sender, receiver) as (url, client),
    ):

        def texts(client):
            common = {"model": "demo", "temperature": 0}
            yield client.completions.create(prompt=SOURCE[1:600], max_tokens=8, **common).choices[0].text
            chunks = client.completions.create(prompt=SOURCE[4:600], max_tokens=8, stream=True, **common)
            yield "".join(chunk.choices[0].text for chunk in chunks)
            chat = {"max_completion_tokens": 8, "messages": messages, **common}
            yield client.chat.completions.create(**chat, extra_body={"cache_salt": "1"}).choices[0].message.content
            chunks = client.chat.completions.create(**chat, stream=True, extra_body={"cache_salt": "2"})
            yield "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            yield client.responses.create(input=SOURCE[9:600], max_output_tokens=16, store=False, **common).output_text

        assert list(texts(client)) == list(texts(openai.OpenAI(base_url=plain + "/v1", api_key="none")))
        body = {"model": "demo", "messages": messages, "max_tokens": 8, "temperature": 0}
        found, wanted = (post(server, body, "/v1/messages").json()["content"] for server in (url, plain))
        assert found == wanted
        assert handoffs(receiver, "received") == engine.core.stats()["prefill_tokens"] == 6

        prefill(sender, SOURCE[20:900])  # which nobody fetches
        assert metric(sender, "host_pages", state="held") > 0
        wait_until_nothing_is_held(sender)
        assert handoffs(sender, "expired") == 1


@needs_router
def test_killing_the_prefill_server_in_mid_transfer_loses_no_request(serving, monkeypatch):
    """One transfer is cut after its first bytes, and three more requests have reached the decode server by then."""
    prompts = [f"# {number}\n{SOURCE[:800]}" for number in range(4)]
    arrived = []
    with (
        command(*SMALL, "serve.role=prefill") as (process, sender),
        serving(*SMALL, *decode_role(sender)) as (receiver, engine),
        serving(*SMALL) as (plain, _),
        routed(sender, receiver) as (url, _),
    ):
        read = Transport.read

        def kill_after_the_first_bytes(first):
            while not any(ctypes.string_at(first.local_address, 64)):
                time.sleep(0)
            process.send_signal(signal.SIGKILL)

        async def read_and_kill(self, metadata, reads):
            arrived.append(reads)
            while len(arrived) < len(prompts):
                await asyncio.sleep(0.01)
            if reads is arrived[0]:
                threads.submit(kill_after_the_first_bytes, reads[0])
            await read(self, metadata, reads * 5000)  # gigabytes, so that it cannot end first

        monkeypatch.setattr(Transport, "read", read_and_kill)
        with ThreadPoolExecutor(5) as threads:
            answers = list(threads.map(lambda prompt: complete(url, prompt, model="demo"), prompts))
        assert process.wait(10) == -signal.SIGKILL
        for prompt, answer in zip(prompts, answers, strict=True):
            assert answer["choices"][0]["text"] == complete(plain, prompt)["choices"][0]["text"]
        assert (handoffs(receiver, "broken"), metric(receiver, "received_pages_total")) == (4, 0)
        assert engine.core.stats()["prefix_cache"]["host"]["loads"] == 0
        wait_until_nothing_is_held(receiver)

        monkeypatch.setattr(Transport, "read", read)
        with command(*SMALL, "serve.role=prefill", f"serve.port={sender.rpartition(':')[2]}"):  # it is restarted
            answer = complete(receiver, SOURCE[:800], prefill(sender, SOURCE[:800]))
        assert cached_tokens(answer) == answer["usage"]["prompt_tokens"] - 1
