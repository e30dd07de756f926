"""Engines whose two ranks share symmetric memory on one GPU, and so can run the fused all-reduce."""

import pytest
import torch

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.parallel.fused import FusedAllReduce
from tests import ranks
from tests.gpu.conversation import assert_one_launch_on_two_streams, assert_within_rounding, converse, one_rank_engines

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

SMALL = "scheduler.max_requests=1", "spec=none", "cache.tokens=1024"


@pytest.fixture(scope="module")
def followers():
    with ranks.Followers(**ranks.SHARING_ONE_GPU) as waiting:
        yield waiting


@pytest.fixture(scope="module")
def one_rank():
    with one_rank_engines() as engines:
        yield engines


@pytest.fixture
def wrong_sums(monkeypatch):
    """On rank 0 alone, and in one value of the larger messages."""
    right = FusedAllReduce.sum_and_norm

    def wrong(self, share, *arguments):
        outputs = right(self, share, *arguments)
        outputs[1][60:61, 5] += 1
        return outputs

    monkeypatch.setattr(FusedAllReduce, "sum_and_norm", wrong)


@pytest.mark.parametrize(("layout", "spec"), [("tp=2", "mtp"), ("tp=2 cp=2 layer_split=true", "none")])
def test_fused_ranks_agree_with_one_rank(one_rank, followers, monkeypatch, layout, spec):
    overrides = *followers.lead(f"{layout} all_reduce=fused", monkeypatch), f"spec={spec}", "scheduler.max_requests=3"
    with Engine.from_overrides(overrides) as engine:
        texts, logprobs = converse(engine)
        stats = engine.stats()
    assert stats["path"]["reduce"].startswith("fused up to 512 rows")
    assert_one_launch_on_two_streams(stats)
    assert_within_rounding(texts, logprobs, one_rank)


def test_deterministic_ranks_have_the_same_bits_with_either_all_reduce(followers, monkeypatch):
    """The prompt's first chunk is too large for the fused one."""
    params, outputs = SamplingParams(max_tokens=6, logprobs=True, prompt_logprobs=True), []
    for all_reduce in "fused", "nccl":
        overrides = followers.lead(f"tp=2 all_reduce={all_reduce}", monkeypatch)
        with Engine.from_overrides([*overrides, *SMALL, "deterministic=true", "scheduler.chunk_tokens=600"]) as engine:
            outputs += engine.generate([list(range(700))], params)
    assert outputs[0] == outputs[1]


def test_doctor_says_what_auto_measured(followers, monkeypatch, run_json):
    found = run_json("doctor", *followers.lead("tp=2", monkeypatch), *SMALL)[1]
    statuses = {check["name"]: check["status"] for check in found["checks"]}
    assert "µs fused" in found["path"]["reduce"]
    assert statuses["all-reduce"] == statuses["stream bound"] == "pass" and "fail" not in statuses.values()


def test_a_wrong_sum_makes_auto_choose_nccl(followers, monkeypatch, wrong_sums):
    with Engine.from_overrides([*followers.lead("tp=2", monkeypatch), *SMALL]) as engine:
        fault = "failed its check: its result for a batch of 64 differs from NCCL's"
        assert engine.stats()["path"]["reduce"] == f"NCCL (the fused all-reduce {fault})"
        monkeypatch.setattr(FusedAllReduce, "sum_and_norm", None)
        assert len(engine.generate(["import os\n"], SamplingParams(max_tokens=4))[0].token_ids) == 4


def test_so_does_one_that_is_wrong_only_in_a_graph(followers, monkeypatch):
    right = FusedAllReduce.sum_and_norm

    def wrong(self, *arguments):
        outputs = right(self, *arguments)
        if torch.cuda.is_current_stream_capturing():
            outputs[1][60:61, 5] += 1
        return outputs

    monkeypatch.setattr(FusedAllReduce, "sum_and_norm", wrong)
    with Engine.from_overrides([*followers.lead("tp=2", monkeypatch), *SMALL]) as engine:
        assert "its results in a graph differ from NCCL's" in engine.stats()["path"]["reduce"]


def test_a_wrong_sum_is_refused_where_the_fused_one_was_asked_for(followers, monkeypatch, wrong_sums):
    with pytest.raises(DsaError, match="all_reduce=fused cannot run: its result for a batch of 64 differs"):
        Engine.from_overrides([*followers.lead("tp=2 all_reduce=fused", monkeypatch), *SMALL])
