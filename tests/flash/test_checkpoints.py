"""Recurrent state in the prefix cache."""

import random
from dataclasses import replace

import pytest
import torch

from dsa_runtime import SamplingParams
from dsa_runtime.cache.radix import keys_of
from tests.checkpoints import random_prompts
from tests.marks import slow

PARAMS = SamplingParams(max_tokens=10, temperature=2, seed=1, logprobs=True)
either_drafter = pytest.mark.parametrize("spec", ["spec=none", "spec=mtp"])


def assert_cold(flash, prompt, output):
    expected = flash.logprobs(prompt + output.token_ids[:-1])[len(prompt) - 1 :]
    assert output.logprobs == pytest.approx(expected[range(len(expected)), output.token_ids].tolist(), abs=1e-3)


def assert_nothing_held(engine):
    assert [pool["held"] for pool in engine.stats()["prefix_cache"]["components"].values()] == [0, 0]


@either_drafter
@pytest.mark.parametrize("ending", [slow("length"), "stop token"])
def test_a_follow_up_turn_resumes_where_the_first_stopped(flash, spec, ending):
    prompt, more = random_prompts(59, 6)
    with flash.engine(spec) as engine:
        [whole] = engine.generate([prompt], PARAMS, namespace="elsewhere")
        for count in range(1, 6):
            ends = (
                {"max_tokens": count} if ending == "length" else {"stop_token_ids": whole.token_ids[count - 1 : count]}
            )
            engine.flush_cache()
            turn = prompt + engine.generate([prompt], replace(PARAMS, **ends))[0].token_ids
            [output] = engine.generate([turn + more], replace(PARAMS, max_tokens=3))
            assert output.cached_tokens == len(turn) - 1 - (count == 1) and len(turn) == 59 + count
            assert_cold(flash, turn + more, output)
        assert_nothing_held(engine)


@either_drafter
def test_an_end_that_the_device_ran_past_leaves_only_earlier_checkpoints(flash, spec):
    prompt, more = random_prompts(30, 4)
    with flash.engine(spec) as engine:
        [whole] = engine.generate([prompt], PARAMS, namespace="elsewhere")
        with engine.submit(prompt, PARAMS) as aborted:
            for _ in zip(range(4), aborted, strict=False):
                pass
        # The device knows 16 stop tokens, so it misses this one as it would a stop string.
        stops = [*(token for token in range(whole.token_ids[3]) if token not in whole.token_ids)][:20]
        [stopped] = engine.generate([prompt], replace(PARAMS, stop_token_ids=[*stops, whole.token_ids[3]]))
        assert (len(stops), len(stopped.token_ids)) == (20, 4)
        for first in (aborted.result(), stopped):
            [output] = engine.generate([turn := prompt + first.token_ids + more], PARAMS)
            assert output.cached_tokens == 29
            assert_cold(flash, turn, output)
            more = more[::-1]
        assert_nothing_held(engine)


def test_all_components_resume_at_one_position(flash):
    """Pages would serve 90 tokens, but the last checkpoint before them is at 82, inside a pool and a page."""
    first, other = random_prompts(100, 9)
    with flash.engine("spec=mtp", "scheduler.chunk_tokens=41") as engine:
        engine.generate([first], PARAMS)
        [warm], [cold] = (engine.generate([first[:90] + other], PARAMS, namespace=name) for name in (None, "cold"))
    assert (warm.cached_tokens, warm.token_ids, warm.rounds) == (82, cold.token_ids, cold.rounds)
    assert_cold(flash, first[:90] + other, warm)


@either_drafter
def test_repeats_bursts_and_system_prompts_hit_within_one_chunk(flash, spec):
    system, alone, short = *random_prompts(70, 30), replace(PARAMS, max_tokens=2)
    asks, fork = [[*system, number, 7, 8] for number in range(6)], 70 - (spec == "spec=mtp")

    def hits(prompts, namespace):
        outputs = engine.generate(prompts, short, namespace=namespace)
        assert_cold(flash, prompts[-1], outputs[-1])
        return [output.cached_tokens for output in outputs]

    with flash.engine(spec) as engine:
        assert [hits([prompt], "repeats") for prompt in (alone, alone, [*alone, 1, 2])] == [[0], [29], [29]]
        assert [hits([ask], "in turn") for ask in asks[:3]] == [[0], [0], [fork]]
        assert hits(asks, "burst") == [0, *[fork] * 5]
        assert_nothing_held(engine)


def test_a_long_prompt_does_not_push_out_a_conversation(flash):
    first, long = random_prompts(8, 120)
    with flash.engine("spec=none", "cache.checkpoints=8", "scheduler.chunk_tokens=10") as engine:
        turn = first + engine.generate([first], PARAMS)[0].token_ids
        engine.generate([long], replace(PARAMS, max_tokens=1))
        assert engine.generate([turn], PARAMS)[0].cached_tokens == len(turn) - 1


def test_no_request_disturbs_a_cached_prefix(flash):
    prefix, *endings = random_prompts(69, *range(1, 51))
    with flash.engine("spec=mtp", "scheduler.max_requests=8", "cache.checkpoints=200") as engine:
        pools = engine._core.runner.kv_cache
        shared = prefix + engine.generate([prefix], replace(PARAMS, max_tokens=2))[0].token_ids

        def cached():
            pages, saved = engine._core.scheduler.cache.tree.match(None, keys_of(shared, True)).units.values()
            rows = [pool[list(pages.values())].flatten(0, 1)[:70] for pool in pools.latent.values()]
            rows += [pool[list(pages.values())].view(32, -1)[: 70 // 4] for pool in pools.index.values()]
            return torch.cat([part.flatten() for part in (*rows, *(s.snapshots[saved[70]] for s in pools.states()))])

        engine.generate([[1]], replace(PARAMS, max_tokens=1))  # a request's last state is saved by the next step
        before = cached()
        prompts = [shared + ending[: 1 + number % 8] for number, ending in enumerate(endings)]
        outputs = engine.generate(prompts, replace(PARAMS, max_tokens=3))
        assert {output.cached_tokens for output in outputs} == {70} and torch.equal(cached(), before)
    for prompt, output in list(zip(prompts, outputs, strict=True))[-4:]:
        assert_cold(flash, prompt, output)


@pytest.mark.slow
def test_random_turns_on_small_pools(flash):
    chance, texts = random.Random(0), random_prompts(50, 52, 55)
    with flash.engine("cache.tokens=256", "cache.checkpoints=4", "scheduler.chunk_tokens=23") as engine:
        for _ in range(4):
            prompts = [[*chance.choice(texts[-5:])[:100], chance.randrange(211)] for _ in range(4)]
            for prompt, output in zip(prompts, engine.generate(prompts, replace(PARAMS, max_tokens=20)), strict=True):
                assert_cold(flash, prompt, output)
                texts.append(prompt + output.token_ids)
            assert_nothing_held(engine)
        stats = engine.stats()
    assert stats["preemptions"] > 0 and stats["prefix_cache"]["hits"] > 0
    assert stats["prefix_cache"]["components"]["state"]["evictions"] > 0


def test_the_drift_from_int8_checkpoints(flash):
    prompts, drifts = random_prompts(*range(60, 68)), []
    with flash.engine("spec=none", "cache.checkpoint_dtype=int8") as engine:
        engine.generate(prompts, replace(PARAMS, max_tokens=1))
        for prompt, output in zip(prompts, engine.generate(prompts, PARAMS), strict=True):
            assert output.cached_tokens == len(prompt) - 1
            expected = flash.logprobs(prompt + output.token_ids[:-1])[len(prompt) - 1 :][range(10), output.token_ids]
            drifts.append((torch.tensor(output.logprobs) - expected).abs())
    drift = torch.stack(drifts)
    print(f"mean {drift.mean():.1e}, largest {drift.max():.1e}, first token {drift[:, 0].mean():.1e}")
    assert drift[:, 0].mean() > 1e-5 and drift.median() < 1e-2


def test_a_hit_inside_a_pool_restores_the_drafters_open_pool(flash):
    first, other = random_prompts(100, 9)
    with flash.engine("spec=mtp", "scheduler.chunk_tokens=41", "scheduler.max_requests=1") as engine:
        engine.generate([first], PARAMS)
        runner = engine._core.runner
        index_cache = runner.kv_cache.index[runner.config.shapes.mtp_spec.number]
        states = []
        pooled_keys = []
        for namespace in (None, "cold"):
            engine.generate([first[:90] + other], replace(PARAMS, max_tokens=1), namespace=namespace)
            states.append(runner.drafter.states[1].clone())
            pooled_keys.append(index_cache[runner.table.pages[1, :2]].view(32, -1)[: 99 // 4])
        assert engine.stats()["prefix_cache"]["hit_tokens"] == 82
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)
    torch.testing.assert_close(*pooled_keys, atol=1e-4, rtol=0)  # a wrong key seldom changes a selection


@pytest.mark.parametrize("spec", ["spec=none", slow("spec=mtp")])
def test_a_conversation_needs_one_checkpoint(flash, spec):
    texts, params = random_prompts(*range(20, 28)), replace(PARAMS, max_tokens=3, ignore_eos=True)
    with flash.engine(spec, "cache.checkpoints=10") as engine:
        for turn in range(3):
            for text in texts:
                [output] = engine.generate([text], params)
                assert output.cached_tokens == (len(text) - 3 if turn else 0)
                text += [*output.token_ids, 5, 6]
