"""How long a crowd of rude callers holds up other streams. It runs the embedded model, on a GPU if there is one."""

import asyncio
import time

from tests.benchmarks.serving import served
from tests.serve import crowd

BYSTANDERS = 4
SECONDS = 10  # over which the crowd arrives
TARGET_SECONDS = 1
BYSTANDER = {"prompt": "import os", "max_tokens": 4000, "ignore_eos": True, "stream": True}
MAX_BODY_BYTES = 16_000_000  # the default


def costly_requests():
    """Bodies that serve.max_body_mb lets in, and that cost the most to refuse."""
    message = {"role": "user", "content": "a"}
    fields = [
        {"stop_token_ids": [1] * 1_000_000},
        {"cache_salt": "a" * 15_000_000},
        {"prompt": [1] * 7_000_000, "tokens": [1] * 500_000},
        {"prompt": "a b " * 3_900_000, "messages": None},
        {"messages": [message] * 19_000},  # just small enough to be parsed beside others
        {"messages": [message] * 30_000},
        {"messages": [message] * 60_000},
        {"input": [message] * 60_000},
        {"messages": [message] * 490_000},
        {"messages": [[]] * 490_000, "prompt": None},
        {"messages": [[]] * 5_000_000, "prompt": None},
        {"unknown": [1.5] * 2_900_000, "model": 1},
        {"tokens": [[1] * 1_000_000] * 7},
    ]
    requests = []
    for route, body in crowd.BODIES.items():
        for more in fields:
            data = crowd.http_request(route, crowd.encoded(body | more))
            requests.append((data, {200, 400}))  # a route may ignore the field
    return requests


async def watch_stream(port, pauses):
    """Append the time between every two chunks of a stream, until cancelled."""
    while True:
        async with crowd.connection(port) as (reader, writer):
            await crowd.send(writer, crowd.http_request("/v1/completions", crowd.encoded(BYSTANDER)))
            await reader.readuntil(b"\n\n")
            latest = time.perf_counter()
            while b"[DONE]" not in await reader.readuntil(b"\n\n"):
                now = time.perf_counter()
                pauses.append(now - latest)
                latest = now


async def watch_health(port, latencies):
    """/health needs no step, so its latency is the event loop's."""
    while True:
        began = time.perf_counter()
        assert await crowd.status_of(port, b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n") == 200
        latencies.append(time.perf_counter() - began)
        await asyncio.sleep(0.02)


async def measure(server, clients, requests):
    pauses = []
    latencies = []
    watchers = [asyncio.create_task(watch_stream(server.port, pauses)) for _ in range(BYSTANDERS)]
    while len(pauses) < 10 * BYSTANDERS:  # the first steps may compile kernels
        await asyncio.sleep(0.1)
    pauses.clear()
    watchers.append(asyncio.create_task(watch_health(server.port, latencies)))

    process_before = server.cpu_seconds()
    loop_before = server.event_loop_cpu_seconds()
    began = time.perf_counter()
    await asyncio.gather(crowd.run_crowd(server.port, clients, requests, SECONDS), asyncio.sleep(SECONDS))
    await asyncio.sleep(TARGET_SECONDS)  # so that a pause that is under way is counted
    for watcher in watchers:
        assert watcher.cancel(), watcher.exception()
    return {
        "Longest pause of a stream": max(pauses),
        "Slowest /health": max(latencies),
        "Duration": time.perf_counter() - began,
        "Event loop's CPU": server.event_loop_cpu_seconds() - loop_before,
        "All threads' CPU": server.cpu_seconds() - process_before,
    }


def test_a_crowd_delays_no_stream_by_a_second(tabulate):
    malformed = crowd.bad_requests(MAX_BODY_BYTES, odd_values=40)
    crowds = {
        "none": (0, []),
        "200 that leave": (200, []),
        "and malformed bodies": (200, malformed),
        "and the costliest bodies": (200, malformed + costly_requests()),
    }
    longest_pauses = []
    with served(["spec=none"]) as server:
        for name, (clients, requests) in crowds.items():
            figures = asyncio.run(measure(server, clients, requests))
            longest_pauses.append(figures["Longest pause of a stream"])
            row = {"Crowd": name, "Bad requests": len(requests)}
            row |= {column: f"{seconds:.2f}" for column, seconds in figures.items()}
            print(row, flush=True)  # the benchmark takes minutes
            tabulate(f"Seconds, while {BYSTANDERS} streams of the embedded model run in a crowd", row)
    assert max(longest_pauses) <= TARGET_SECONDS
