"""What grammars and penalties cost: in tokens a round on the embedded model, and in time on a full-depth rank."""

import json
import random
import time
from dataclasses import replace
from statistics import median

import pytest

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.files import DEMO
from tests.benchmarks.test_rank import LABEL, RANK
from tests.checkpoints import random_prompts
from tests.demo import held_out_prompts
from tests.stepping import driven

RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "line": {"type": "integer"}, "is_public": {"type": "boolean"}},
    "required": ["name", "line", "is_public"],
    "additionalProperties": False,
}
RECORDS = {"type": "array", "items": RECORD, "minItems": 1000}  # so that no request ends early
KINDS = {
    "plain": {},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "JSON Schema": {"json_schema": RECORDS},
}
# Under a schema, requests write similar tokens, and so read fewer experts. This grammar leaves them as varied as plain
# ones, and admits every draft, each of which then needs a mask.
ANY_TEXT = {"regex": "(?s:.)*", "min_tokens": 300}
SAMPLED = {"temperature": 1.0, "top_p": 0.95, "ignore_eos": True}
TARGET = 0.05


@pytest.mark.parametrize("spec", ["mtp", "tree", "dspark"])
def test_tokens_a_round(tabulate, spec):
    """Each prompt is held-out Python that ends in two such records, so the model has some idea of what is wanted."""
    examples = [
        {"name": "parse", "line": 12, "is_public": True},
        {"name": "_read", "line": 40, "is_public": False},
    ]
    row = {"Drafter": spec}
    with Engine.from_overrides([f"spec={spec}"]) as engine:
        lead_in = engine._core.inputs.tokenizer.encode(f"\nOLD_FUNCTIONS = {json.dumps(examples)}\nNEW_FUNCTIONS = ")
        prompts = [prompt + lead_in for prompt in held_out_prompts(engine, 16, 64)]
        for kind, fields in KINDS.items():
            params = [SamplingParams(max_tokens=48, seed=seed, **SAMPLED, **fields) for seed in range(len(prompts))]
            outputs = engine.generate(prompts, params)
            rounds = sum(output.rounds for output in outputs)
            row[kind] = f"{sum(len(output.token_ids) - 1 for output in outputs) / rounds:.2f}"
    tabulate("Tokens a round: the embedded model, 16 requests of 48 tokens, temperature 1 and top-p 0.95", row)


def stretched_tokenizer(folder, vocab):
    """The embedded tokenizer, filled up to a model's vocabulary with pairs of its tokens."""
    saved = json.loads((DEMO / "tokenizer.json").read_text())
    tokens, chance = saved["model"]["vocab"], random.Random(0)
    pieces = [piece for piece in tokens if not piece.startswith("<|")]
    while len(tokens) < vocab:
        tokens.setdefault("".join(chance.choices(pieces, k=2)), len(tokens))
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return Tokenizer(folder)


def seconds_of_a_round(driver, requests, context, fields, rounds=30):
    """Each request has its own seed, so that the requests choose different tokens and experts."""
    params = SamplingParams(max_tokens=8 * rounds + 100, **SAMPLED, **fields)
    prompts = random_prompts(*[context] * requests)
    collectors = [driver.add(prompt, replace(params, seed=seed)) for seed, prompt in enumerate(prompts)]
    driver.prefill(collectors)
    seconds = []
    for _ in range(rounds + 5):
        started = time.perf_counter()
        driver.step()
        seconds.append(time.perf_counter() - started)
    assert not any(collector.finish_reason for collector in collectors)
    driver.abort(collectors)
    return median(seconds[5:])


@pytest.mark.gpu
@pytest.mark.parametrize("spec", ["none", "mtp"])
def test_the_time_of_a_round(tabulate, tmp_path, spec, context=2048):
    with driven([*RANK, f"spec={spec}", "scheduler.max_requests=16", f"cache.tokens={32 * context}"]) as driver:
        core = driver.core
        core.inputs = replace(core.inputs, tokenizer=stretched_tokenizer(tmp_path, core.config.shapes.vocab))
        for requests in (1, 16):
            kinds = KINDS | {"any text": ANY_TEXT}
            seconds = {kind: seconds_of_a_round(driver, requests, context, fields) for kind, fields in kinds.items()}
            row = {"Requests": f"{requests}, spec={spec}"} | {kind: f"{t * 1e3:.2f}" for kind, t in seconds.items()}
            cost = max(seconds["JSON Schema"], seconds["any text"]) / seconds["plain"] - 1
            row["A grammar's cost"] = f"{cost:.1%}" if cost <= TARGET else f"{cost:.1%} (target {TARGET:.0%})"
            tabulate(f"A sampled round, ms: {LABEL}, a made-up vocabulary", row)
