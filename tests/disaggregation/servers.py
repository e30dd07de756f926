"""Prefill and decode servers on loopback, and the router's part between them."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

# What vllm-router 0.1.17 adds to the calls that it passes on. test_nixl.py compares this with the real one.
REMOTE_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
SHARED_DEFAULTS = {
    "stream": False,
    "no_stop_trim": False,
    "ignore_eos": False,
    "skip_special_tokens": True,
    "return_hidden_states": False,
}
ROUTER_DEFAULTS = {
    "/v1/completions": SHARED_DEFAULTS | {"echo": False},
    "/v1/chat/completions": SHARED_DEFAULTS
    | {
        "logprobs": False,
        "continue_final_message": False,
        "separate_reasoning": True,
        "stream_reasoning": True,
        "include_reasoning": True,
    },
    "/v1/responses": {},
    "/v1/messages": {},
}
# A caller's body for each route, with a prompt that is long enough to be handed over.
TEXT = "def add(first, second): return first + second\n" * 8
MESSAGES = [{"role": "user", "content": TEXT}]
CALLS = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 4, "stream": True, "stream_options": {"include_usage": True}},
    "/v1/chat/completions": {"messages": MESSAGES, "max_completion_tokens": 4, "min_tokens": 2},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 16},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 4},
}
SAMPLING = {"max_tokens": 12, "temperature": 0.7, "seed": 1, "logprobs": 0, "ignore_eos": True}


class InProcessTransport:
    """In NIXL's place, between servers of one process. It lets a test break a transfer where it likes."""

    metadata = b"in this process"

    def __init__(self, name, memory, settings):
        pass

    async def read(self, metadata, reads):
        for read in reads:
            ctypes.memmove(read.local_address, read.remote_address, read.size)

    def close(self):
        pass


def post(url, body, route="/v1/completions", **options):
    return httpx.post(url + route, json=body, timeout=60, trust_env=False, **options)


def prefill_body(body, route="/v1/completions"):
    """What the router makes of a caller's body for a prefill server."""
    sent = ROUTER_DEFAULTS[route] | body | {"stream": False, "kv_transfer_params": REMOTE_DECODE}
    sent.pop("stream_options", None)
    if route == "/v1/responses":
        return sent | {"max_output_tokens": 1}
    if "max_completion_tokens" in sent:
        sent["max_completion_tokens"] = 1
    return sent | {"max_tokens": 1, "min_tokens": 1}


def decode_body(body, params, route="/v1/completions"):
    """What the router makes of a caller's body for a decode server."""
    return ROUTER_DEFAULTS[route] | body | {"kv_transfer_params": params}


def prefill(url, prompt, **fields):
    """The router's first call. Returns the `kv_transfer_params` for its second."""
    response = post(url, prefill_body({"prompt": prompt} | SAMPLING | fields))
    assert response.status_code == 200, response.text
    return response.json()["kv_transfer_params"]


def complete(url, prompt, params=None, **fields):
    response = post(url, decode_body({"prompt": prompt} | SAMPLING | fields, params))
    assert response.status_code == 200, response.text
    return response.json()


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def metric(url, name, **labels):
    families = text_string_to_metric_families(httpx.get(url + "/metrics", trust_env=False).text)
    samples = (sample for family in families for sample in family.samples)
    [value] = (sample.value for sample in samples if (sample.name, sample.labels) == (f"dsa_runtime_{name}", labels))
    return value


def handoffs(url, outcome):
    return metric(url, "handoffs_total", outcome=outcome)


def wait_until(is_so):
    deadline = time.monotonic() + 30
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_until_nothing_is_held(url):
    wait_until(lambda: metric(url, "host_pages", state="held") == 0)


@contextmanager
def command(*overrides):
    """The real command and its URL. Its log is left unread, which it bears."""
    arguments = [sys.executable, "-m", "dsa_runtime", "serve", "serve.port=0", "serve.name=demo", *overrides]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            lines = []
            while not (line := server.stderr.readline()).startswith("serving"):
                assert line, lines
                lines.append(line)
            yield server, line.split()[1].removesuffix("/v1")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
