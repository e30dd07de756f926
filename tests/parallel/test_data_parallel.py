"""Data-parallel attention over gloo: groups with their own requests and caches give one process's outputs."""

import threading

import pytest
import torch

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.models.mlp import Moe
from tests.cache.families import assert_same, family  # noqa: F401
from tests.checkpoints import random_prompts
from tests.engine.test_batching import assert_idle
from tests.marks import slow
from tests.parallel.uneven_work import assert_a_dead_end_fails_alone, uneven_work
from tests.ranks import alive
from tests.sampling.test_processors import mixed_batch
from tests.stepping import driven


@pytest.fixture
def engine_on(followers, monkeypatch):
    return lambda layout, *overrides: Engine.from_overrides([*overrides, *followers.lead(layout, monkeypatch)])


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("dp=2", "embedded mtp"),
        ("dp=2 experts=whole", "flash mtp"),
        slow("dp=2 tp=2", "sharded tree"),
        slow("dp=2", "deepseek mtp"),
        slow("dp=2", "embedded dspark"),
        slow("dp=2 tp=2", "flash none"),
        slow("dp=4 experts=whole", "sharded mtp"),
        slow("dp=4", "embedded none"),
    ],
)
def test_groups_give_one_processs_outputs(family, engine_on, layout, model):  # noqa: F811
    overrides, text = family(model)
    overrides = [*overrides, "spec.windows=equal"] if "dspark" in model else overrides  # or rounds depend on the batch
    with Engine.from_overrides(overrides) as engine:
        _, expected = uneven_work(engine, text)
    with engine_on(layout, *overrides) as engine:
        _, outputs = uneven_work(engine, text)
        groups = engine.stats()["groups"]
        assert_idle(engine)
    for found, wanted in zip(outputs, expected, strict=True):
        assert_same(found, wanted)
    assert outputs[0].prompt_logprobs == pytest.approx(expected[0].prompt_logprobs, abs=1e-3)
    assert outputs[1].cached_tokens >= 129
    assert all(group["prefix_cache"]["components"]["full"]["cached"] for group in groups)


@pytest.mark.parametrize(("layout", "spec"), [("dp=2", "mtp"), slow("dp=2 tp=2", "tree"), slow("dp=4", "dspark")])
def test_grammars_penalties_and_preemption_in_any_group(engine_on, layout, spec):
    with Engine.from_overrides(["model.dtype=float32", "spec=none"]) as engine:
        expected = mixed_batch(engine)
    with engine_on(layout, "device=cpu", "model.dtype=float32", f"spec={spec}", "cache.tokens=256") as engine:
        outputs = mixed_batch(engine)
        assert engine.stats()["preemptions"]
        assert_a_dead_end_fails_alone(engine)
    for found, wanted in zip(outputs, expected, strict=True):
        assert found.text == wanted.text and found.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)


@pytest.mark.parametrize("layout", ["dp=2", slow("dp=4"), slow("dp=2 tp=2")])
def test_with_deterministic_neither_the_group_nor_the_others_load_changes_a_bit(checkpoint, engine_on, layout):
    model = checkpoint("sharded", False, True)
    prompt, *others = random_prompts(6, 2, 11, 3)
    params = SamplingParams(max_tokens=3, logprobs=True, prompt_logprobs=True)
    settings = "device=cpu", "model.dtype=float32", f"model.path='{model.folder}'", "deterministic=true", "spec=none"
    with engine_on(layout, *settings, "cache.prefix=false") as engine:
        [in_group_0] = engine.generate([prompt], params)
        _, in_group_1, *_ = engine.generate([others[0], prompt, *others[1:]], params)
    assert in_group_1 == in_group_0
    expected = model.logprobs(prompt + in_group_0.token_ids)[-2, in_group_0.token_ids[-1]]
    assert in_group_0.logprobs[-1] == pytest.approx(expected.item(), abs=1e-3)


def test_the_experts_compute_no_padding(checkpoint, engine_on, monkeypatch):
    routed, compute = [], Moe.compute

    def count(self, rows):
        routed.append((len(rows.experts), int((rows.experts[:, 0] >= 0).sum())))
        return compute(self, rows)

    monkeypatch.setattr(Moe, "compute", count)
    with engine_on("dp=2 experts=width", "device=cpu", f"model.path='{checkpoint('sharded').folder}'") as engine:
        engine.generate(random_prompts(40), SamplingParams(max_tokens=2))
    assert set(routed) == {(88, 40), (2, 1)}


def test_a_rank_alone_gets_all_groups_rows_and_spreads_them_over_its_experts(checkpoint, monkeypatch):
    chosen, compute = [], Moe.compute
    monkeypatch.setattr(Moe, "compute", lambda self, rows: chosen.append(rows.experts) or compute(self, rows))
    alone = "model.weights=random", "parallel.dp=4", "parallel.alone=true", "parallel.experts=width", "device=cpu"
    with driven([f"model.path='{checkpoint('sharded').folder}'", *alone]) as driver:
        driver.generate([[5]], SamplingParams(max_tokens=1))
        assert len(driver.core.stats()["groups"]) == 1
    firsts = torch.cat(chosen)[:, 0]
    assert len(torch.unique(firsts[firsts >= 0][:4])) == 4  # the one token's, in the first layer with experts


def test_a_killed_group_is_named(checkpoint):
    with checkpoint("sharded").engine("device=cpu", "parallel.dp=2") as engine:
        [worker] = engine._core.executor.workers.processes.values()
        endless = SamplingParams(max_tokens=900, ignore_eos=True)
        first, second = (engine.submit(prompt, endless) for prompt in random_prompts(5, 9))
        next(iter(second))
        threading.Timer(0.1, worker.kill).start()
        with pytest.raises(DsaError, match="Rank 1 died of signal 9"):
            first.result()
        assert not alive(worker.pid)


@pytest.mark.parametrize("other", ["parallel.cp=2", "compile=true"])
def test_what_does_not_go_with_groups_is_refused(other):
    with pytest.raises(DsaError, match=f"(?=.*parallel.dp)(?=.*{other.partition('=')[0]})"):
        Engine.from_overrides(["parallel.dp=2", other])
