"""The server's tokens a second against the engine's own, with sampling on."""

import asyncio
import json
import re
import time
from statistics import median

import pytest
import torch
from tokenizers import Tokenizer, models

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.config.presets import CONFIGS
from tests.benchmarks.serving import served
from tests.benchmarks.test_rank import LABEL
from tests.checkpoints import random_prompts
from tests.serve import crowd

RUNS = 3
WARM_UP_TOKENS = 8
TARGET = 0.95
SAMPLING = {"temperature": 1.0, "top_p": 0.95, "ignore_eos": True}
GLM = "model.weights=random", "parallel.tp=8", "parallel.alone=true", "cache.dtype=fp8", "cache.tokens=65536"


def glm_with_a_tokenizer(folder):
    """Its words are made up."""
    config = CONFIGS["glm-5.2"]
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{token}": token for token in range(config["vocab_size"])}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    return [f"model.path={folder}", *GLM]


def generate_all(engine, prompts, tokens):
    """The seconds that the engine takes, and its texts."""
    params = [SamplingParams(max_tokens=tokens, seed=seed, **SAMPLING) for seed in range(len(prompts))]
    started = time.perf_counter()
    outputs = engine.generate(prompts, params)
    seconds = time.perf_counter() - started
    assert all(len(output.token_ids) == tokens for output in outputs)
    return seconds, [output.text for output in outputs]


async def read_stream(port, request):
    """A stream's bytes. They are parsed once the clock has stopped, so that the client's speed does not count."""
    async with crowd.connection(port) as (reader, writer):
        await crowd.send(writer, request)
        assert await crowd.read_status(reader) == 200
        received = bytearray()
        while not received.endswith(b"\r\n0\r\n\r\n"):  # the end of HTTP's chunks
            part = await reader.read(2**16)
            assert part, "the stream was cut"
            received += part
        return received


async def stream_all(port, prompts, tokens):
    """The seconds that the server takes, and its texts."""
    body = {"max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}, **SAMPLING}
    bodies = [body | {"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]
    requests = [crowd.http_request("/v1/completions", crowd.encoded(each)) for each in bodies]
    started = time.perf_counter()
    streams = await asyncio.gather(*(read_stream(port, request) for request in requests))
    seconds = time.perf_counter() - started

    texts = []
    for stream in streams:
        *chunks, last = map(json.loads, re.findall(rb"^data: (\{.*)$", stream, re.MULTILINE))
        assert last["usage"]["completion_tokens"] == tokens
        texts.append("".join(chunk["choices"][0]["text"] for chunk in chunks))
    return seconds, texts


def measure_engine(engine, prompts, tokens):
    generate_all(engine, prompts, WARM_UP_TOKENS)
    seconds, texts = zip(*(generate_all(engine, prompts, tokens) for _ in range(RUNS)), strict=True)
    return {"speed": len(prompts) * tokens / median(seconds), "texts": texts[-1]}


def measure_server(server, prompts, tokens):
    asyncio.run(stream_all(server.port, prompts, WARM_UP_TOKENS))
    loop_before = server.event_loop_cpu_seconds()
    seconds, texts = zip(*(asyncio.run(stream_all(server.port, prompts, tokens)) for _ in range(RUNS)), strict=True)
    loop_seconds = server.event_loop_cpu_seconds() - loop_before
    return {
        "speed": len(prompts) * tokens / median(seconds),
        "texts": texts[-1],
        "loop_us": 1e6 * loop_seconds / (RUNS * len(prompts) * tokens),
    }


def compare(tabulate, label, model, batches, tokens):
    """Tabulate each batch of prompts, and return the engine's and the server's measurements of each."""
    overrides = [*model, "spec=none", "cache.prefix=false"]
    with Engine.from_overrides(overrides) as engine:
        alone = [measure_engine(engine, prompts, tokens) for prompts in batches]
    torch.cuda.empty_cache()
    pairs = []
    with served(overrides) as server:
        for prompts, direct in zip(batches, alone, strict=True):
            streamed = measure_server(server, prompts, tokens)
            pairs.append((direct, streamed))
            row = {
                "Streams": len(prompts),
                "Engine": f"{direct['speed']:,.0f}",
                "Server": f"{streamed['speed']:,.0f}",
                "Kept": f"{streamed['speed'] / direct['speed']:.1%}",
                "Event loop, \N{MICRO SIGN}s a token": f"{streamed['loop_us']:.0f}",
            }
            print(row, flush=True)  # the benchmark takes minutes
            tabulate(f"Sampled tokens a second, {len(prompts[0])} in and {tokens} out: {label}", row)
    return pairs


@pytest.mark.gpu
def test_the_server_keeps_the_engines_throughput(tabulate, tmp_path):
    """For one GLM-5.2 rank of eight, which needs an H200's memory."""
    batches = [random_prompts(*[512] * count, vocab=100_000) for count in (1, 16, 64)]
    pairs = compare(tabulate, LABEL, glm_with_a_tokenizer(tmp_path), batches, tokens=256)
    assert min(streamed["speed"] / direct["speed"] for direct, streamed in pairs) >= TARGET


@pytest.mark.skipif(torch.cuda.is_available(), reason="it checks the benchmark itself, where there is no GPU")
def test_both_arms_sample_the_same_texts(tabulate):
    """On a CPU the server competes with the model for the GIL, so its share has no target."""
    batches = [random_prompts(*[16] * count) for count in (1, 16)]
    model = ["model.dtype=float32"]
    for direct, streamed in compare(tabulate, "the embedded model", model, batches, tokens=32):
        assert streamed["texts"] == direct["texts"]
