"""The mixed round: prompts and verify windows in one pass give what each request gives alone, however it is padded."""

from dataclasses import replace

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.runner.execution import resolve_execution
from tests.cache.families import assert_same, family  # noqa: F401
from tests.checkpoints import random_prompts
from tests.engine.test_batching import assert_idle
from tests.marks import slow
from tests.stepping import step

SAMPLED = SamplingParams(max_tokens=9, temperature=0.7, seed=1, logprobs=True, ignore_eos=True)
ROOM = "scheduler.max_requests=5", "scheduler.chunk_tokens=70", "cache.tokens=1024"


def schedule(text):
    """Prompts join while others decode: alone and together, whole and in chunks, and one after a cached prefix."""
    return [text[:32]], [], [text[1:2], text[2:35], text[3:8]], [text[4:150]], [], [], [text[4:160]]


def one_at_a_time(engine, text):
    return [engine.generate([prompt], SAMPLED)[0] for prompts in schedule(text) for prompt in prompts]


def arrivals(engine, text):
    generations = []
    for prompts in schedule(text):
        generations += [engine.submit(prompt, SAMPLED) for prompt in prompts]
        step(engine)
    return [generation.result() for generation in generations]


def poison(engine):
    kv_cache = engine._core.runner.kv_cache
    caches = [*kv_cache.paged(), *(state.live for state in kv_cache.states())]
    for tensor in caches:
        tensor.fill_(torch.nan)
    return caches


@pytest.fixture
def pad(monkeypatch):
    """Call it to have later engines pad their prompts to buckets, as they do on a GPU."""

    def padding(*arguments):
        return replace(resolve_execution(*arguments), pads_prompts=True)

    return lambda: monkeypatch.setattr("dsa_runtime.runner.config.resolve_execution", padding)


@pytest.fixture
def passes(monkeypatch):
    """For each pass of the model, the rows that are no padding, and all rows."""
    rows, forward = [], Decoder.forward

    def counted(self, batch, kv_cache):
        rows.append((int((batch.slots >= 0).sum()), len(batch.slots)))
        return forward(self, batch, kv_cache)

    monkeypatch.setattr(Decoder, "forward", counted)
    return rows


@pytest.mark.parametrize(
    "model",
    [
        "embedded mtp",
        "glm tree",
        "glm dspark",
        "flash mtp",
        slow("flash none"),
        slow("deepseek none"),
        slow("deepseek mtp indexer.fused=false"),
        slow("embedded tree"),
    ],
)
def test_neither_company_nor_padding_changes_an_output_or_a_poisoned_cache(family, passes, pad, model):  # noqa: F811
    overrides, text = family(model)
    overrides = [*overrides, *ROOM, *(["spec.windows=equal"] if "dspark" in model else [])]
    with Engine.from_overrides(overrides) as engine:
        alone = one_at_a_time(engine, text)
    passes.clear()
    with Engine.from_overrides(overrides) as engine:
        expected_caches = poison(engine)
        arrivals(engine, text)
    exact_passes = passes.copy()
    passes.clear()
    pad()
    with Engine.from_overrides(overrides) as engine:
        caches = poison(engine)
        outputs = arrivals(engine, text)
        assert_idle(engine)

    assert [live for live, _ in passes] == [live for live, _ in exact_passes]
    assert sum(rows for _, rows in passes) > sum(rows for _, rows in exact_passes) + 50
    assert outputs[-1].cached_tokens > 0
    for found, wanted in zip(outputs, alone, strict=True):
        assert_same(found, wanted)
    for found, wanted in zip(caches, expected_caches, strict=True):
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3, equal_nan=True)


@pytest.mark.parametrize("more", [{}, {"regex": "[a-z ]{90}"}, {"presence_penalty": 1}, {"prompt_logprobs": True}])
def test_a_step_is_one_pass_of_the_model(passes, more):
    with Engine.from_overrides([*ROOM, "device=cpu", "spec=none"]) as engine:
        engine.submit([5], replace(SAMPLED, **more))
        step(engine)
        engine.submit(list(range(100)), replace(SAMPLED, **more))
        for _ in range(3):
            step(engine)
    assert [live for live, _ in passes[:4]] == [1, 1 + 70, 1 + 30, 2]


@pytest.mark.parametrize("overrides", ["spec=tree cache.tokens=192", slow("spec=none scheduler.chunk_tokens=7")])
def test_against_transformers(checkpoint, pad, overrides):
    pad()
    model, prompts = checkpoint("glm", False, True), random_prompts(5, 50, 118, 1, 61)
    with model.engine("scheduler.chunk_tokens=48", *overrides.split()) as engine:
        outputs = engine.generate(prompts, replace(SAMPLED, max_tokens=70))
        assert bool(engine.stats()["preemptions"]) == ("192" in overrides)
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = model.logprobs(prompt + output.token_ids)[range(len(prompt) - 1, len(prompt) + 69), output.token_ids]
        assert output.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_grammars_and_prompt_logprobs_hold_beside_plain_prompts(pad):
    odd = replace(SAMPLED, regex="(q7z){20}")
    scored = replace(SAMPLED, prompt_logprobs=True)
    requests = [(f"{number} + x", params) for number, params in enumerate([SAMPLED, scored, odd, SAMPLED, odd])]
    with Engine.from_overrides(["model.dtype=float32", *ROOM, "spec=none"]) as engine:
        alone = [engine.generate([prompt], params)[0] for prompt, params in requests]
    pad()
    with Engine.from_overrides(["model.dtype=float32", *ROOM, "spec=tree"]) as engine:
        generations = []
        for prompt, params in requests:  # each joins others that decode
            generations.append(engine.submit(prompt, params))
            step(engine)
        outputs = [generation.result() for generation in generations]
    for found, wanted in zip(outputs, alone, strict=True):
        assert found.text == wanted.text and found.prompt_logprobs == pytest.approx(wanted.prompt_logprobs, abs=1e-4)
    assert outputs[1].prompt_logprobs and outputs[2].text.startswith("q7zq7z")


@pytest.mark.slow
def test_compiled(family):  # noqa: F811
    overrides, text = family("flash mtp")
    outputs = []
    for more in ([], ["compile=true"]):
        with Engine.from_overrides([*overrides, *ROOM, *more]) as engine:
            outputs.append(engine.generate([text[:5], text[:90]], SAMPLED))
    for found, wanted in zip(*outputs, strict=True):
        assert_same(found, wanted)


def test_with_deterministic_the_bits_are_the_same(checkpoint, pad):
    model, prompts = checkpoint("deepseek-scaled", False, True), random_prompts(21, 3)
    params = replace(SAMPLED, max_tokens=4)
    with model.engine("deterministic=true", "spec=none") as engine:
        expected = [engine.generate([prompt], params)[0].logprobs for prompt in prompts]
    pad()
    with model.engine("deterministic=true", "spec=mtp", "scheduler.chunk_tokens=8") as engine:
        assert [output.logprobs for output in engine.generate(prompts, params)] == expected


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("dp=2", "embedded mtp"),
        slow("tp=2", "flash mtp"),
        slow("cp=2", "sharded tree"),
        slow("cp=2 layer_split=true", "sharded mtp"),
        slow("dp=2 tp=2", "sharded mtp"),
        slow("dp=2 experts=whole", "flash none"),
    ],
)
def test_on_several_ranks(family, followers, monkeypatch, layout, model):  # noqa: F811
    overrides, text = family(model)
    with Engine.from_overrides([*overrides, *ROOM]) as engine:
        expected = arrivals(engine, text)
    with Engine.from_overrides([*overrides, *ROOM, *followers.lead(layout, monkeypatch)]) as engine:
        outputs = arrivals(engine, text)
    for found, wanted in zip(outputs, expected, strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize("spec", ["spec=none", "spec=mtp spec.steps=2", "spec=dspark spec.rows=3"])
def test_every_bucket_has_a_number_of_rows_that_cublas_takes(pad, spec):
    pad()
    with Engine.from_overrides([*ROOM, "device=cpu", *spec.split()]) as engine:
        runner, rows = engine._core.runner, []
        runner.model.register_forward_pre_hook(lambda model, arguments: rows.append(len(arguments[0].tokens)))
        runner.plain.mixed.region.run_every_bucket()
    assert {count % 4 for count in rows} == {0} and len(set(rows)) > 2


def test_a_mixed_rounds_time_does_not_teach_the_budget_of_rows(monkeypatch):
    with Engine.from_overrides([*ROOM, "spec=dspark", "spec.windows=confidence", "spec.calibration_s=0"]) as one:
        timed = []
        monkeypatch.setattr(one._core.window_policy.budget, "observe", lambda *arguments: timed.append(arguments))
        first = one.submit("import ", replace(SAMPLED, max_tokens=100))
        step(one)
        for _ in range(4):
            one.submit("x", replace(SAMPLED, max_tokens=1))
            step(one)
        assert not timed and sum(one.stats()["windows"]["rounds_by_rows"]) == 3
        first.result()
        assert timed


def test_plan_counts_the_graphs(run_json):
    def estimated(*overrides):
        plan = run_json("plan", "model=glm-5.2", "gpu=h200", "parallel.tp=8", "model.layers=4", *overrides)[1]
        return plan["bytes_per_rank"]

    few, many = estimated("scheduler.chunk_tokens=128"), estimated()
    assert few["graphs"] < many["graphs"] and few["runtime"] < many["runtime"]
