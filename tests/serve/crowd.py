"""Callers that leave at random moments, and bodies that are oversized or malformed, over plain sockets."""

import asyncio
import json
import random
from contextlib import asynccontextmanager, suppress
from copy import deepcopy

MESSAGES = [{"role": "user", "content": "import os"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "import os"}]}]
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "seed": 1, "stop": ["~~"], "max_tokens": 2}
# A valid body for each route that takes one.
BODIES = {
    "/v1/completions": {"prompt": ["import os", [50, 60]], "logprobs": 1, "echo": True, **SAMPLING},
    "/v1/chat/completions": {"messages": PARTS, "stream_options": {"include_usage": True}, **SAMPLING},
    "/v1/responses": {"input": MESSAGES, "instructions": "Be brief.", "top_p": 0.9, "max_output_tokens": 2},
    "/v1/messages": {"messages": PARTS, "system": "Be brief.", "stop_sequences": ["~~"], "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": PARTS, "system": [{"type": "text", "text": "Be brief."}]},
    "/tokenize": {"messages": MESSAGES, "return_token_strs": True},
    "/detokenize": {"tokens": [[50, 60]], "skip_special_tokens": False},
}
# Calls that may go on for far longer than any caller waits.
LONG_CALLS = {
    "/v1/completions": {"prompt": "import os", "max_tokens": 2000, "ignore_eos": True},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2000, "ignore_eos": True, "n": 2},
    "/v1/responses": {"input": "import os", "max_output_tokens": 2000},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2000},
}
ODD_VALUES = None, True, -1, 10**30, 1e308, float("nan"), "", "\ud800", "\0", [], [[]], [None], {}, {"type": {}}
NOT_OBJECTS = b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 10_000, b'{"max_tokens": ' + b"9" * 5000 + b"}"
NOT_HTTP = b"\x16\x03\x01 hello\r\n\r\n", b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: -1\r\n\r\n"
MOMENTS = "in the headers", "in the body", "after the body", "after the status", "in the stream"
PIECE_BYTES = 2**18


def encoded(body):
    return json.dumps(body, separators=(",", ":")).encode()


def http_request(route, body):
    return f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def chunked_http_request(route, body):
    """Its length is not declared."""
    head = f"POST {route} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n"
    return head.encode() + body + b"\r\n0\r\n\r\n"


def places(value):
    """Each container inside a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def with_an_odd_value(body, chance):
    body = deepcopy(body)
    container, key = chance.choice(list(places(body)))
    container[key] = chance.choice(ODD_VALUES)
    if key in ("max_tokens", "max_output_tokens") and container[key] is None:  # it would fill the whole context
        container[key] = -1
    return body


def bad_requests(max_body_bytes, odd_values, seed=0):
    """Raw requests, each with the statuses that it may get. An odd value may happen to be valid."""
    chance = random.Random(seed)
    too_large = b" " * (max_body_bytes + 1)
    requests = [(data, {400}) for data in NOT_HTTP]
    for route, body in BODIES.items():
        requests += [(http_request(route, data), {400}) for data in NOT_OBJECTS]
        requests += [(frame(route, too_large), {413}) for frame in (http_request, chunked_http_request)]
        for _ in range(odd_values):
            requests.append((http_request(route, encoded(with_an_odd_value(body, chance))), {200, 400}))
    return requests


@asynccontextmanager
async def connection(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()
        with suppress(ConnectionError):
            await writer.wait_closed()


async def send(writer, data):
    for start in range(0, len(data), PIECE_BYTES):
        writer.write(data[start : start + PIECE_BYTES])
        await writer.drain()


async def read_status(reader):
    return int((await reader.readline()).split()[1])


async def status_of(port, data):
    async with connection(port) as (reader, writer):
        await send(writer, data)
        return await read_status(reader)


async def leave(port, chance):
    """Make a long call, and hang up at a random moment."""
    route = chance.choice(list(LONG_CALLS))
    moment = chance.choice(MOMENTS)
    is_streamed = moment != "after the body" or chance.random() < 0.5
    data = http_request(route, encoded(LONG_CALLS[route] | {"stream": is_streamed}))
    async with connection(port) as (reader, writer):
        sent_bytes = {"in the headers": 30, "in the body": len(data) - 5}.get(moment, len(data))
        await send(writer, data[:sent_bytes])
        if moment in ("after the status", "in the stream"):
            assert await read_status(reader) == 200
        if moment == "in the stream":
            for _ in range(chance.randint(1, 3)):  # even the shortest answer has three events
                await reader.readuntil(b"\n\n")
        else:
            await asyncio.sleep(chance.random() / 10)


async def run_crowd(port, clients, requests, seconds):
    """Over `seconds`, that many `clients` come and leave, and each of the bad `requests` gets one of its statuses."""

    async def client(chance):
        await asyncio.sleep(seconds * chance.random())
        await leave(port, chance)

    async def mistake(chance, data, statuses):
        await asyncio.sleep(seconds * chance.random())
        status = await status_of(port, data)
        assert status in statuses, (status, data[:400])

    await asyncio.gather(
        *(client(random.Random(number)) for number in range(clients)),
        *(mistake(random.Random(number), *request) for number, request in enumerate(requests)),
    )
