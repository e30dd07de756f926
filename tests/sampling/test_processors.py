"""Biases, penalties and `min_tokens`, against a formula over transformers' logits, and with every drafter."""

import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

from dsa_runtime import DsaError, Engine, SamplingParams
from tests.checkpoints import random_prompts
from tests.demo import held_out_prompts
from tests.engine.test_batching import assert_idle
from tests.marks import slow
from tests.sampling.schemas import Owner
from tests.speculation.test_lossless import assert_same

PENALTIES = [
    {"logit_bias": {3: 2.5, 100: 2.0, 7: -100}},
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6, "frequency_penalty": 0.2},
    {"frequency_penalty": -0.3, "presence_penalty": 1.5},
    {"logit_bias": {5: 6, 9: 4}, "repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -0.4},
    {},
]
MIXED = [
    {"json_schema": Owner.model_json_schema(), "temperature": 1},
    {"regex": r"(self\.[a-z_]{3,9} = (None|True|é)\n {8}){9}"},
    {"regex": r"[a-z(), =_.\n]{300}", "frequency_penalty": 0.5, "temperature": 0.8, "top_p": 0.9},
    {"repetition_penalty": 1.3, "presence_penalty": 0.4},
    {"frequency_penalty": -0.5, "logit_bias": {300: 3}, "temperature": 0.7},
    {"min_tokens": 20, "stop_token_ids": list(range(10, 300)), "temperature": 0.5},
    {"temperature": 1},
]
SMALL_CACHE = "cache.tokens=640", "scheduler.chunk_tokens=100"


def by_formula(logits, prompt, output, params):
    scores = logits.tolist()
    uses = Counter(output)
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    for token in {*prompt, *output}:
        scores[token] *= 1 / params.repetition_penalty if scores[token] > 0 else params.repetition_penalty
    for token, count in uses.items():
        scores[token] -= count * params.frequency_penalty + params.presence_penalty
    return scores


@pytest.mark.parametrize("spec", ["none", "tree"])
def test_greedy_tokens_follow_the_formula_and_logprobs_stay_the_models(checkpoint, spec):
    model = checkpoint("glm", False, True)
    prompts = random_prompts(30, 70, 90, 12, 61, 20)
    params = [SamplingParams(max_tokens=30, top_logprobs=2, ignore_eos=True, **each) for each in PENALTIES]
    with model.engine(f"spec={spec}", "scheduler.max_requests=4") as engine:  # so entries are used again
        outputs = engine.generate(prompts, params)
        plain = engine.generate(prompts, params[-1])
    assert [a.token_ids == b.token_ids for a, b in zip(outputs, plain, strict=True)] == [False] * 5 + [True]

    for prompt, each, output in zip(prompts, params, outputs, strict=True):
        with torch.no_grad():
            logits = model.oracle(torch.tensor([prompt + output.token_ids]), use_cache=False).logits[0]
        for at, (token, row) in enumerate(zip(output.token_ids, logits[len(prompt) - 1 :], strict=False)):
            scores = by_formula(row, prompt, output.token_ids[:at], each)
            assert scores[token] == pytest.approx(max(scores), abs=1e-5)
            assert output.logprobs[at] == pytest.approx(row.log_softmax(0)[token].item(), abs=1e-4)
            assert list(output.top_logprobs[at]) == row.topk(2).indices.tolist()


def demo(*overrides):
    return Engine.from_overrides(["model.dtype=float32", *overrides])


def mixed_requests(engine):
    params = [SamplingParams(max_tokens=60, seed=seed, top_logprobs=2, **each) for seed, each in enumerate(MIXED)]
    return held_out_prompts(engine, len(params), 100), params


def mixed_batch(engine):
    return engine.generate(*mixed_requests(engine))


@pytest.fixture(scope="module")
def undisturbed():
    with demo("spec=none") as engine:
        return mixed_batch(engine)


@pytest.mark.parametrize(
    "settings",
    [
        slow("spec=mtp"),
        "spec=mtp parallel.tp=2",
        "spec=tree",
        "spec=dspark spec.windows=confidence spec.rows=3",
        slow("spec=dspark"),
        slow("spec=none"),
        slow("spec=tree parallel.tp=2"),
        slow("spec=mtp parallel.cp=2"),
        slow("spec=dspark parallel.tp=2 parallel.cp=2"),
    ],
)
def test_drafters_preemption_hits_and_ranks_change_no_text(undisturbed, settings):
    with demo(*settings.split(), *SMALL_CACHE) as engine:
        assert_same(mixed_batch(engine), undisturbed)
        stats = engine.stats()
        assert stats["preemptions"] and stats["prefix_cache"]["components"]["full"]["evictions"]
        assert stats["tokens_per_round"] > 1.1 or settings == "spec=none"
        assert_idle(engine)


def test_a_prefix_hit_is_still_counted_by_the_repetition_penalty():
    params = SamplingParams(max_tokens=20, repetition_penalty=2)
    with demo() as engine:
        prompts = held_out_prompts(engine, 1, 200)
        [cold], [warm] = engine.generate(prompts, params), engine.generate(prompts, params)
    assert warm.cached_tokens > 190 and warm.token_ids == cold.token_ids


@pytest.mark.parametrize("spec", ["mtp", "tree spec.steps=3 spec.branching=2 spec.rows=4", "dspark"])
def test_drafters_count_their_own_drafts(spec):
    """Four tokens are far ahead of all others, and each drops out with its first use. Only the stage can know that."""
    biases = {token: 100 - 20 * rank for rank, token in enumerate(range(500, 504))}
    with demo(*f"spec={spec}".split()) as engine:
        [output] = engine.generate(["x"], SamplingParams(max_tokens=4, logit_bias=biases, repetition_penalty=100))
    assert (output.token_ids, output.rounds) == (list(biases), 1)


def test_with_deterministic_a_plain_request_has_the_same_bits_beside_processed_ones():
    plain = SamplingParams(max_tokens=6, temperature=1, seed=3, top_logprobs=2)
    with demo("deterministic=true", "cache.prefix=false") as engine:
        [alone] = engine.generate(["import "], plain)
        beside, _ = engine.generate(["import "] * 2, [plain, replace(plain, regex="[a-z]+", presence_penalty=1)])
    assert beside == alone


def test_nothing_stops_a_request_before_min_tokens():
    with demo() as engine:
        [prompt] = held_out_prompts(engine, 1, 100)

        def run(**params):
            return engine.generate([prompt], SamplingParams(max_tokens=40, **params))[0]

        for least in range(6):  # the end falls on each place of a window
            output = run(logit_bias={0: 100}, min_tokens=least)
            assert (output.token_ids.index(0), output.finish_reason) == (least, "stop")

        stops = list(range(1, 2000))  # more than the device's table holds
        assert [token in stops for token in run(stop_token_ids=stops, min_tokens=5).token_ids[:5]] == [False] * 5

        [letter] = engine._core.inputs.tokenizer.encode("a")
        assert run(logit_bias={letter: 100}, stop="aaa").text == ""
        late = run(logit_bias={letter: 100}, stop="aaa", min_tokens=7)
        assert (late.text, len(late.token_ids)) == ("a" * 5, 8)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"logit_bias": {211: 1}}, "logit_bias holds the token id 211, out of the range 0 to 210"),
        ({"logit_bias": {"the": 1}}, "Each key of logit_bias must be an integer, not 'the'"),
        ({"logit_bias": {1: 101}}, "logit_bias[1] must be between -100 and 100"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias[1] must be a finite number"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "may have at most 1,024"),
        ({"repetition_penalty": 0}, "repetition_penalty must be between 0.01 and 100"),
        ({"presence_penalty": 2.5}, "presence_penalty must be between -2 and 2"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens=9 exceeds max_tokens=8"),
    ],
)
def test_bad_settings_are_named(checkpoint, params, cause):
    with checkpoint().engine() as engine, pytest.raises(DsaError, match=re.escape(cause)):
        engine.submit([1], SamplingParams(**params))
