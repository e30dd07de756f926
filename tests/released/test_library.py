"""The released Python API and ops."""

import json

import pytest
import torch
from omegaconf import OmegaConf

from dsa_runtime import DsaError, Engine, SamplingParams, ops
from tests.flash.checkpoint import write_flash
from tests.released.common import MESSAGES, OUTPUT_FIELDS, SMALL, missing

STATS_KEYS = """path capacity_tokens free_tokens running waiting preemptions prefill_tokens generated_tokens
decode_steps tokens_per_round acceptance_by_position windows launches_per_round streams prefix_cache memory
memory_phases memory_warnings"""
MEMORY_PHASES = ["before load", "after weights", "after capture", "after warm-up", "steady"]
SAMPLING = {  # each field's default, and another value
    "max_tokens": (128, 3),
    "temperature": (0, 0.5),
    "top_k": (0, 5),
    "top_p": (1, 0.9),
    "min_p": (0, 0.1),
    "seed": (None, 7),
    "stop": ((), "never"),
    "stop_token_ids": ((), [9]),
    "ignore_eos": (False, True),
    "logprobs": (False, True),
    "prompt_logprobs": (False, True),
    "top_logprobs": (0, 20),
}


@pytest.fixture(scope="module")
def engine():
    with Engine.from_overrides([*SMALL, "spec=dspark", "spec.rows=4", "sampling.max_tokens=5"]) as engine:
        yield engine


def test_sampling_params_and_outputs(engine):
    assert {name: getattr(SamplingParams(), name) for name in SAMPLING} == {k: v[0] for k, v in SAMPLING.items()}
    params = SamplingParams(**{name: other for name, (_, other) in SAMPLING.items()})
    [output] = engine.generate(prompts=[[50, 60, 70, 80]], params=params)
    assert missing(OUTPUT_FIELDS, dir(output)) == []
    assert isinstance(output.text, str) and output.finish_reason == "length" and output.rounds > 0
    assert len(output.token_ids) == len(output.logprobs) == len(output.prompt_logprobs) == 3
    assert [len(likeliest) for likeliest in output.top_logprobs] == [20] * 3


def test_the_kinds_of_prompt_and_params(engine):
    prompts = ["import os", [50, 60], MESSAGES]
    assert [len(output.token_ids) for output in engine.generate(prompts)] == [5, 5, 5]
    outputs = engine.generate(prompts, [SamplingParams(max_tokens=count) for count in (1, 2, 3)])
    assert [len(output.token_ids) for output in outputs] == [1, 2, 3]
    assert outputs[0].logprobs is outputs[0].top_logprobs is outputs[0].prompt_logprobs is None
    with pytest.raises(DsaError):
        engine.generate([""])


def test_namespaces_and_flush_cache(engine):
    prompt = list(range(40, 60))
    assert engine.generate([prompt], namespace="one")[0].cached_tokens == 0
    assert engine.submit(prompt, namespace="one").result().cached_tokens > 0
    assert engine.submit(prompt, namespace="two").result().cached_tokens == 0
    engine.flush_cache()
    assert engine.generate([prompt], namespace="one")[0].cached_tokens == 0


def test_streaming_and_aborting(engine):
    with engine.submit(prompt="import os\n", params=SamplingParams(max_tokens=6)) as generation:
        deltas = list(generation)
    output = generation.result()
    assert "".join(delta.text for delta in deltas) == output.text
    assert [token for delta in deltas for token in delta.token_ids] == output.token_ids
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == ["length"]

    stopped = engine.submit("import os\n", SamplingParams(stop_token_ids=output.token_ids[:1]))
    with engine.submit("import") as left:
        pass
    aborted = engine.submit("import")
    aborted.abort()
    assert [each.result().finish_reason for each in (stopped, left, aborted)] == ["stop", "abort", "abort"]


def test_stats(engine):
    engine.generate(["import os"])
    stats = json.loads(json.dumps(engine.stats()))
    assert missing(STATS_KEYS, stats) == []
    assert missing("rounds_by_rows predicted_by_position rows_saved", stats["windows"]) == []
    assert missing("hits hit_tokens components", stats["prefix_cache"]) == []
    for component in ("full", "window"):
        assert missing("free cached held evictions", stats["prefix_cache"]["components"][component]) == []
    for phase in MEMORY_PHASES:
        assert missing("owners ledger allocated reserved driver unexplained", stats["memory_phases"][phase]) == []
    assert stats["streams"]["round"] == "not measured"


def test_stats_of_recurrent_layers(tmp_path):
    with Engine.from_overrides([*SMALL, f"model.path={write_flash(tmp_path).folder}", "spec=none"]) as engine:
        assert missing("free cached held evictions", engine.stats()["prefix_cache"]["components"]["state"]) == []


@pytest.mark.parametrize("container", [dict, OmegaConf.create])
def test_an_engine_from_a_partial_config(container):
    config = {"model": {"layers": 1}, "spec": "none", "device": "cpu", "cache": {"tokens": 128}}
    engine = Engine(config=container(config))
    assert engine.stats()["capacity_tokens"] == 128
    engine.close()


# The ops: positional arguments in order, and keyword arguments with their defaults.

OPS = {
    "prologue": (
        """x key_gate_weight norm_weight norm_bias latent latent_scale query_weight query_scale rope_table positions
        slots cache""",
        {"interleaved": True, "hadamard": False, "ue8m0": False, "reserved_slot": 0},
    ),
    "select": ("queries gates cache page_table requests lengths", {"k": 2048, "window": 1, "max_length": None}),
    "attend": ("queries rotated_queries cache slots scale", {}),
    "topk": ("scores lengths k", {}),
}


def call_op(name, *values):
    """By position, and again by name with the defaults spelt out. The two must agree."""
    names, defaults = OPS[name]
    op = getattr(ops, name)
    by_position = op(*values)
    by_name = op(**dict(zip(names.split(), values, strict=True)), **defaults)
    torch.testing.assert_close(by_name, by_position, rtol=0, atol=0)
    return by_position


def test_ops():
    bf16, int32 = torch.bfloat16, torch.int32
    index_cache = torch.zeros(2, 64 * 132, dtype=torch.uint8)
    positions = torch.arange(5)
    x, latent = torch.randn(2, 5, 128, dtype=bf16)
    key_side = x, torch.randn(128 + 8, 128, dtype=bf16), torch.ones(128), torch.zeros(128)
    query_side = latent, None, torch.randn(8 * 128, 128, dtype=bf16), None
    places = torch.randn(5, 64), positions, 64 + positions, index_cache
    queries, gates = call_op("prologue", *key_side, *query_side, *places)
    assert (queries.shape, gates.shape) == ((5, 8, 128), (5, 8))

    page_table = torch.tensor([[1]], dtype=int32)
    slots = call_op("select", queries, gates, index_cache, page_table, 0 * positions, positions + 1)
    assert slots.shape == (5, 2048) and slots[2, :4].tolist() == [64, 65, 66, -1]

    absorbed, rotated = torch.randn(5, 8, 576, dtype=bf16).split([512, 64], dim=2)
    latent_cache = torch.randn(128, 1, 576, dtype=bf16)
    out = call_op("attend", absorbed, rotated, latent_cache, slots, 0.1)
    torch.testing.assert_close(out[0], latent_cache[64, :, :512].expand(8, 512))  # row 0 sees one token

    best = call_op("topk", torch.tensor([[1.0, 3.0, 2.0, 9.0]]), torch.tensor([3], dtype=int32), 2)
    assert best.tolist() == [[1, 2]]
