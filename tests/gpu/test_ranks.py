"""Real NCCL ranks that take turns on one GPU. They show results and streams, but nothing about speed."""

import json
import sys
from dataclasses import replace
from statistics import fmean

import pytest

from dsa_runtime import Engine, SamplingParams
from tests import ranks
from tests.demo import held_out_prompts

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

SAMPLED = SamplingParams(max_tokens=12, temperature=0.8, seed=0, logprobs=True, ignore_eos=True)
SCORED = SamplingParams(max_tokens=1, prompt_logprobs=True)
GENERATE = "generate", "--prompt", "import os\n", "sampling.max_tokens=8", "--json"
WITH_OWN_GROUP = """
import sys, torch, torch.distributed as dist
from dsa_runtime.cli import main
dist.init_process_group("nccl")
dist.all_reduce(torch.ones(1, device="cuda"))
main(sys.argv[1:])
dist.all_reduce(total := torch.ones(1, device="cuda"))
assert total.item() == 2
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def followers():
    with ranks.Followers() as waiting:
        yield waiting


@pytest.fixture(scope="module")
def one_rank():
    """Engines of one rank, on the tuned kernels and in float32."""
    small = "spec=none", "scheduler.max_requests=4", "cache.prefix=false"
    with Engine.from_overrides(small) as tuned, Engine.from_overrides([*small, "model.dtype=float32"]) as exact:
        yield tuned, exact


def distance(these, those):
    return fmean(abs(this - that) for this, that in zip(these, those, strict=True))


def converse(engine):
    """Prompts that arrive while another decodes, and then a prefix hit. Returns the texts and their logprobs."""
    first, second, third = held_out_prompts(engine, 3, 301)
    prompts = [first, second, third[:3], first[:200] + third[:20]]
    scored = replace(SAMPLED, prompt_logprobs=True)
    generations = [engine.submit(first, replace(scored, max_tokens=24))]
    deltas = iter(generations[0])
    next(deltas), next(deltas)
    assert engine.stats()["running"] == 1
    generations += [engine.submit(prompt, scored) for prompt in prompts[1:3]]
    outputs = [generation.result() for generation in generations]
    [hit] = engine.generate(prompts[3:], SAMPLED)
    assert hit.cached_tokens >= 199
    texts = [prompt + output.token_ids for prompt, output in zip(prompts, [*outputs, hit], strict=True)]
    return texts, [*(output.prompt_logprobs + output.logprobs for output in outputs), hit.logprobs]


def assert_within_rounding(texts, logprobs, one_rank):
    """The yardstick is how far one rank's own roundings take it from float32, on the same tokens."""
    found = [value for row in logprobs for value in row]
    tuned, exact = (
        [
            value
            for row, output in zip(logprobs, engine.generate(texts, SCORED), strict=True)
            for value in output.prompt_logprobs[-len(row) :]
        ]
        for engine in one_rank
    )
    rounding = distance(tuned, exact)
    print(f"from one rank {distance(found, tuned):.4f}, from float32 {distance(found, exact):.4f} of {rounding:.4f}")
    assert distance(found, tuned) < 1.5 * rounding  # two independent roundings lie 1.41 times as far apart
    assert distance(found, exact) < 1.25 * rounding
    ends = [sum(map(len, logprobs[: count + 1])) for count in range(len(logprobs))]
    decoded = [place for end in ends for place in range(end - SAMPLED.max_tokens, end)]
    assert distance(*([row[place] for place in decoded] for row in (found, exact))) < 2.5 * rounding  # few, so noisy


def assert_one_launch_on_two_streams(stats):
    print(stats["streams"], stats["path"])
    assert stats["path"]["kernels"].startswith("tuned") and stats["path"]["graphs"] == "captured"
    assert stats["launches_per_round"] == 1
    assert stats["streams"]["round"] in (1, 2)


@pytest.mark.parametrize(
    ("layout", "spec"),
    [
        ("tp=2", "mtp"),
        ("tp=2", "dspark"),
        ("tp=2 experts=whole", "tree"),
        ("cp=2", "mtp"),
        ("cp=2 layer_split=true", "none"),
        ("tp=4", "none"),
        ("cp=4 experts=whole", "dspark"),
        ("tp=2 cp=2", "tree"),
        ("tp=2 cp=2 layer_split=true", "mtp"),
    ],
)
def test_ranks_agree_with_one_rank(one_rank, followers, monkeypatch, layout, spec):
    """Fewer requests mean fewer graphs to warm up, each of whose collectives takes milliseconds on a shared card."""
    overrides = *followers.lead(layout, monkeypatch), f"spec={spec}", "scheduler.max_requests=3"
    with Engine.from_overrides(overrides) as engine:
        texts, logprobs = converse(engine)
        stats = engine.stats()
    assert_one_launch_on_two_streams(stats)
    assert spec == "none" or stats["tokens_per_round"] > 1.2
    assert_within_rounding(texts, logprobs, one_rank)


@pytest.mark.parametrize("layout", ["tp=2", "tp=4"])
def test_generate_with_default_settings(layout):
    output, errors = ranks.run([*ranks.COMMAND, *GENERATE, *ranks.overrides_of(layout)], ranks.count_ranks(layout))
    assert len(json.loads(output)["token_ids"]) == 8
    assert "launches a round 1, streams 2" in errors
    assert "warning" not in errors.lower(), errors


@pytest.mark.parametrize(
    ("command", "variables", "reason"),
    [
        (ranks.COMMAND, {"NCCL_GRAPH_MIXING_SUPPORT": "1"}, "NCCL_GRAPH_MIXING_SUPPORT is set"),
        ((sys.executable, "-c", WITH_OWN_GROUP), {}, "this process has NCCL groups of its own"),
    ],
    ids=["setting", "group"],
)
def test_the_users_nccl_is_left_alone_with_a_warning(command, variables, reason):
    output, errors = ranks.run([*command, *GENERATE, "parallel.tp=2", "scheduler.max_requests=1"], 2, **variables)
    assert len(json.loads(output)["token_ids"]) == 8
    assert f"more than graphs.max_streams=2. NCCL's settings were left as they are, since {reason}" in errors
