"""Real NCCL ranks that take turns on one GPU. They show results and streams, but nothing about speed."""

import json
import re
import signal
import sys

import httpx
import pytest

from dsa_runtime import Engine, SamplingParams
from tests import ranks
from tests.checkpoints import random_prompts
from tests.gpu.conversation import (
    assert_one_launch_on_two_streams,
    assert_within_rounding,
    converse,
    distance,
    one_rank_engines,
)
from tests.gpu.test_streams import narrow_model

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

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
def one_rank():
    with one_rank_engines() as engines:
        yield engines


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
        ("dp=2", "mtp"),
        ("dp=2 experts=whole", "dspark"),
        ("dp=2 tp=2", "tree"),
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


@pytest.mark.parametrize("layout", ["tp=2", "dp=2"])
def test_grammars_reach_every_rank_inside_the_graph(followers, monkeypatch, layout):
    params = [SamplingParams(regex=f"[0-9]{{{count}}}", temperature=1, seed=count) for count in (9, 20, 31)]
    with Engine.from_overrides([*followers.lead(layout, monkeypatch), "scheduler.max_requests=3"]) as engine:
        outputs = engine.generate(["x = "] * 3, params)
        assert_one_launch_on_two_streams(engine.stats())
        assert engine._core.runner.processed.round.streams <= 2
    assert all(re.fullmatch(each.regex, output.text) for each, output in zip(params, outputs, strict=True))


def test_the_layer_splits_streams_do_not_grow_with_depth(followers, monkeypatch, tmp_path):
    with narrow_model(
        tmp_path, 22, *followers.lead("cp=2 layer_split=true", monkeypatch), "cache.tokens=256"
    ) as engine:
        assert engine.stats()["streams"]["round"] == 2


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


@pytest.mark.parametrize("layout", ["cp=2 layer_split=true", "tp=2 cp=2"])
def test_serve_with_default_settings(layout):
    command = *ranks.COMMAND, "serve", "serve.port=0", *ranks.overrides_of(layout)
    with ranks.launch(command, ranks.count_ranks(layout)) as (_, processes):
        url, log = ranks.wait_until_serving(processes[0].stderr)
        call = {"prompt": "import os\n", "max_tokens": 8, "ignore_eos": True}
        answer = httpx.post(f"{url}/completions", json=call, timeout=300).json()
        for process in processes:
            process.send_signal(signal.SIGTERM)
        log += processes[0].communicate(timeout=60)[1]
        assert [process.wait(60) for process in processes] == [0] * len(processes), log
    assert answer["usage"]["completion_tokens"] == 8
    assert "graphs   captured" in log and re.search("streams  [12] in a round", log)


def test_glm_at_its_true_widths(followers, monkeypatch):
    """Random weights, and seven layers. The yardstick is the distance between one rank's kernels and references."""
    model = "model=glm-5.2", "model.weights=random", "model.layers=7", "cache.dtype=fp8", "cache.tokens=4096"
    model += "scheduler.max_requests=2", "spec=mtp"
    prompts, params = random_prompts(2200, 40, vocab=100_000), SamplingParams(max_tokens=6, prompt_logprobs=True)

    def run(*overrides):
        with Engine.from_overrides([*model, *overrides]) as engine:
            outputs = engine.generate(prompts, params)
            return [value for output in outputs for value in output.prompt_logprobs], engine.stats()

    (tuned, _), (reference, _) = run(), run("kernels=reference", "spec=none")
    two_ranks, stats = run(*followers.lead("tp=2", monkeypatch))
    print(f"from one rank {distance(two_ranks, tuned):.4f}, which is {distance(tuned, reference):.4f} from references")
    assert_one_launch_on_two_streams(stats)
    assert distance(two_ranks, tuned) < 1.5 * distance(tuned, reference)
