"""The server's tokens a second against the engine's own, for one GLM-5.2 rank of eight. It needs an H200's memory."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from statistics import median

import pytest
import torch
from tokenizers import Tokenizer, models

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.config.presets import CONFIGS
from dsa_runtime.tools.ab.client import Server
from tests.benchmarks.test_rank import LABEL
from tests.checkpoints import random_prompts

pytestmark = pytest.mark.gpu

RUNS, TARGET = 3, 0.9
GLM = "model.weights=random", "parallel.tp=8", "parallel.alone=true", "cache.dtype=fp8", "cache.tokens=65536"


def glm_with_a_tokenizer(folder):
    """Its words are made up."""
    config = CONFIGS["glm-5.2"]
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{token}": token for token in range(config["vocab_size"])}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    return [f"model.path={folder}", *GLM]


@contextmanager
def served(overrides):
    command = sys.executable, "-m", "dsa_runtime", "serve", "serve.port=0", *overrides
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if line.startswith("serving"):
                    break
                print(line, end="")
            else:
                pytest.fail("the server did not start")
            yield Server(line.split()[1], None)
        finally:
            process.terminate()
            process.communicate()


async def stream_all(server, prompts, tokens):
    async with server.session() as session:
        body, started = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}, time.perf_counter()
        streams = await asyncio.gather(*(session.stream(body | {"prompt": prompt}) for prompt in prompts))
        seconds = time.perf_counter() - started
        assert not session.faults
        assert all(stream.tokens == tokens for stream in streams)
        return len(prompts) * tokens / seconds


def generate_all(engine, prompts, tokens):
    started = time.perf_counter()
    outputs = engine.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True))
    seconds = time.perf_counter() - started
    assert all(len(output.token_ids) == tokens for output in outputs)
    return len(prompts) * tokens / seconds


def test_the_server_keeps_the_engines_throughput(tabulate, tmp_path, length=512, tokens=256):
    overrides = [*glm_with_a_tokenizer(tmp_path), "spec=none", "cache.prefix=false"]
    batches = [random_prompts(*[length] * count, vocab=100_000) for count in (1, 16, 64)]
    runs = 8, *[tokens] * RUNS  # the short one warms up
    with Engine.from_overrides(overrides) as engine:
        engine_speeds = [median([generate_all(engine, batch, count) for count in runs][1:]) for batch in batches]
    torch.cuda.empty_cache()
    kept = []
    with served(overrides) as server:
        for batch, alone in zip(batches, engine_speeds, strict=True):
            through = median([asyncio.run(stream_all(server, batch, count)) for count in runs][1:])
            row = {"Streams": len(batch), "Engine": f"{alone:,.0f}", "Server": f"{through:,.0f}"}
            kept.append(through / alone)
            row["Kept"] = f"{kept[-1]:.0%}"
            print(row, flush=True)  # the benchmark takes minutes
            tabulate(f"Tokens a second, {length} in and {tokens} out: {LABEL}", row)
    assert min(kept) >= TARGET
