"""Warm equals cold."""

import random
from dataclasses import replace

import pytest
import torch

from dsa_runtime import DsaError, SamplingParams
from dsa_runtime.speculation.mtp import MtpDrafter
from tests.checkpoints import random_prompts
from tests.engine.test_batching import assert_idle
from tests.marks import slow
from tests.stepping import running, step

PARAMS = SamplingParams(max_tokens=10, temperature=2, seed=0, logprobs=True)
COLD = "cache.prefix=false"
[BASE] = random_prompts(200)


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("deepseek-scaled", False, True)


def assert_same(warm, cold):
    assert (warm.token_ids, warm.rounds) == (cold.token_ids, cold.rounds)
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=1e-4)


def parting_at(length):
    return [*BASE[:length], (BASE[length] + 1) % 211, 7, 8]


@pytest.mark.parametrize("spec", ["none", "mtp", "tree"])
def test_hits_are_exact_to_the_token(model, spec, monkeypatch):
    drafted, start, shorter = [], MtpDrafter._start, spec != "none"

    def record(self, entries):
        result = start(self, entries)
        drafted.append(self.sampler.logits(result[0]))
        return result

    def check(prompt, cached):
        [found], logits = warm.generate([prompt], PARAMS), drafted[:]
        drafted.clear()
        assert_same(found, cold.generate([prompt], PARAMS)[0])
        torch.testing.assert_close(logits[: found.rounds], drafted[: found.rounds], atol=1e-4, rtol=0)
        drafted.clear()
        assert found.cached_tokens == cached
        return found.token_ids

    monkeypatch.setattr(MtpDrafter, "_start", record)
    with model.engine(f"spec={spec}") as warm, model.engine(f"spec={spec}", COLD) as cold:
        pools = warm._core.runner.kv_cache
        for tensor in (*pools.latent.values(), *pools.index.values()):
            tensor.fill_(torch.nan)
        answer = check(BASE, 0)
        for length in (1, 63, 64, 65, 100, 128, 129):
            check(parting_at(length), length - shorter)
        check(BASE, 199)
        check([*BASE, *answer, 1, 2, 3], 209)  # the answer's last token was never run
        assert_idle(warm)


def test_a_burst_computes_its_prefix_once(model):
    with model.engine("scheduler.chunk_tokens=48", "spec=none") as engine:
        outputs = engine.generate([[*BASE, last, 0] for last in range(6)], PARAMS)
        assert all(output.cached_tokens > 200 - 64 for output in outputs[1:])
        assert engine.stats()["prefill_tokens"] == 6 * 202 - sum(output.cached_tokens for output in outputs) < 2 * 202


@pytest.mark.parametrize(("namespace", "admitted"), [(None, [0, 2]), ("other", [0, 1, 2])])
def test_only_a_request_that_can_share_waits_and_it_holds_up_no_other(model, namespace, admitted):
    with model.engine() as engine:
        jobs = (BASE, None), (BASE, namespace), (BASE[::-1], None)
        ids = [engine.submit(prompt, PARAMS, namespace=name)._collector.request.id for prompt, name in jobs]
        step(engine)
        assert [request.id for request in running(engine)] == [ids[i] for i in admitted]


def test_a_preempted_request_resumes_from_what_is_still_cached(model):
    """The short one takes the long one's last page, which holds rows 192 to 203, and no more."""
    prompts, params = [BASE[::-1][:50], BASE[:190]], replace(PARAMS, max_tokens=30, ignore_eos=True)
    with model.engine("cache.tokens=320", "spec=none") as engine:
        outputs, stats = engine.generate(prompts, params), engine.stats()
    assert stats["preemptions"] == 1 and stats["prefill_tokens"] == 50 + 190 + (205 - 192)
    assert [output.cached_tokens for output in outputs] == [0, 0] and stats["prefix_cache"]["hits"] == 0


def test_a_request_that_runs_across_a_flush_does_not_undo_it(model):
    with model.engine() as engine:
        generation = engine.submit(BASE, PARAMS)
        next(iter(generation))
        engine.flush_cache()
        generation.result()
        assert [engine.generate([BASE], PARAMS)[0].cached_tokens for _ in range(2)] == [0, 199]


def test_prompt_logprobs_cover_a_cached_prompt(model):
    with model.engine() as engine:
        cold, warm = (engine.generate([BASE], replace(PARAMS, prompt_logprobs=True))[0] for _ in range(2))
    assert (len(warm.prompt_logprobs), warm) == (199, cold)


def test_namespaces_share_nothing_and_a_flush_forgets(model):
    with model.engine("cache.tokens=32768") as engine:

        def cached(namespace):
            return engine.generate([BASE[:30]], replace(PARAMS, max_tokens=1), namespace=namespace)[0].cached_tokens

        names = [None, "", "None", "a", "a\0", "\N{SNOWMAN}"]
        assert [cached(name) for name in 2 * names] == [0] * 6 + [29] * 6
        full = {"free": 506, "cached": 6, "held": 0, "evictions": 0}
        assert engine.stats()["prefix_cache"] == {"hits": 6, "hit_tokens": 6 * 29, "components": {"full": full}}
        engine.flush_cache()
        assert cached("a") == 0
        with pytest.raises(DsaError, match="namespace must be text"):
            cached(5)
    assert engine.stats()["prefix_cache"]["hits"] == 6


def test_an_abort_keeps_what_was_published_while_the_pages_are_reused(model):
    with model.engine("cache.tokens=320", "scheduler.chunk_tokens=50") as engine:
        generation = engine.submit(BASE, PARAMS)
        step(engine)
        generation.abort()
        engine.generate(random_prompts(230), PARAMS)
        [output] = engine.generate([BASE], PARAMS)
    with model.engine(COLD) as cold:
        assert_same(output, cold.generate([BASE], PARAMS)[0])
    assert output.cached_tokens == 50


@pytest.mark.parametrize(("spec", "count", "longest"), [slow("none", 2000, 8), ("tree", 60, 100)])
def test_random_requests_on_a_small_pool(model, spec, count, longest):
    chance, stems, live, sample = random.Random(0), random_prompts(130, 70, 64, 62, 20), [], []
    common = [f"spec={spec}", "model.layers=1"]
    with model.engine(*common, "cache.tokens=640", "scheduler.chunk_tokens=96") as engine:
        for number in range(count):
            stem = chance.choice(stems)
            prompt = [*stem[: len(stem) - chance.randrange(12)], *chance.choices(range(3), k=chance.randrange(1, 4))]
            params = replace(PARAMS, seed=number, max_tokens=chance.choice([1, 1, 2, 2, longest]))
            live.append(generation := engine.submit(prompt, params))
            if number % 20 == 0:
                sample.append((prompt, params, live.pop()))
            if number % 16 == 0:
                generation.result()
            elif live and chance.random() < 0.1:
                chance.choice(live[-6:]).abort()
            allocator = engine._core.scheduler.cache.allocator
            assert allocator.held == len({page for request in running(engine) for page in request.held.pages})
        for generation in live:
            generation.result()
        outputs, stats = [generation.result() for *_, generation in sample], engine.stats()
        assert_idle(engine)
        engine.flush_cache()
        assert sorted(allocator._free) == list(range(1, 11))
    assert stats["preemptions"] > 0 and stats["prefix_cache"]["hits"] > count / 2
    with model.engine(*common, COLD) as cold:
        expected = cold.generate([prompt for prompt, *_ in sample], [params for _, params, _ in sample])
    for found, wanted in zip(outputs, expected, strict=True):
        assert_same(replace(found, rounds=wanted.rounds), wanted)  # a preempted request's prefill stands for a round
