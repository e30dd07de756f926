"""Speculation never changes the text."""

from dataclasses import replace

import pytest
import torch

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.memory.layout import index_parts
from dsa_runtime.speculation.round import Round
from tests.checkpoints import random_prompts
from tests.demo import held_out_prompts
from tests.engine.test_batching import assert_idle
from tests.marks import slow

# The requests pass index_topk (19), and one or two page boundaries.
PROMPTS = random_prompts(5, 50, 118, 12, 61)
# A random drafter agrees with the model only through the noise that they share, hence the heat.
FILTERS = [{}, {"top_p": 0.9}, {"top_k": 120}, {"min_p": 0.1}, {"temperature": 0}]
PARAMS = [
    SamplingParams(**{"temperature": 4} | filters, seed=seed, max_tokens=70, top_logprobs=2, prompt_logprobs=True)
    for seed, filters in enumerate(FILTERS)
]
CHAINS = [f"spec=mtp spec.steps={steps}" for steps in range(1, 8)]
TREES = [
    "spec=tree",
    "spec=tree spec.steps=1 spec.branching=4",
    "spec=tree spec.steps=5 spec.branching=2 spec.rows=7",
    "spec=tree spec.steps=7 spec.branching=8 spec.rows=64",
]


@pytest.fixture(params=["glm", slow("deepseek")])
def model(request, checkpoint):
    return checkpoint(request.param, False, True)


@pytest.fixture(scope="module")
def done():
    return {}


@pytest.fixture
def plain(model, done):
    if model.folder not in done:
        with model.engine("spec=none") as engine:
            done[model.folder] = engine.generate(PROMPTS, PARAMS)
    return done[model.folder]


def assert_same(outputs, expected):
    for found, wanted in zip(outputs, expected, strict=True):
        assert (found.token_ids, found.text, found.finish_reason) == (
            wanted.token_ids,
            wanted.text,
            wanted.finish_reason,
        )
        assert found.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
        assert found.prompt_logprobs == pytest.approx(wanted.prompt_logprobs, abs=1e-4)
        assert found.top_logprobs == [pytest.approx(best, abs=1e-4) for best in wanted.top_logprobs]


@pytest.mark.parametrize(
    ("model", "spec"),
    [
        *(("glm", CHAINS[n]) for n in (0, 2, 6)),
        *(slow("glm", CHAINS[n]) for n in (1, 3, 4, 5)),
        *(("glm", spec) for spec in TREES[:3]),
        slow("glm", TREES[3]),
        ("deepseek", CHAINS[0]),
        slow("deepseek", CHAINS[6]),
        slow("deepseek", TREES[2]),
    ],
    indirect=["model"],
)
def test_a_mixed_batch_over_poisoned_pools(model, plain, spec):
    with model.engine(*spec.split(), "scheduler.chunk_tokens=48") as engine:
        pools = engine._core.runner.kv_cache
        for tensor in (*pools.latent.values(), *pools.index.values(), pools.scratch):
            tensor.fill_(torch.nan)
        assert_same(engine.generate(PROMPTS, PARAMS), plain)
        # Some round went a chain's whole depth. A tree of guesses as poor as these grows wide rather than deep.
        assert all(engine.stats()["acceptance_by_position"][: 2 if "tree" in spec else None])
        assert_idle(engine)


@pytest.mark.slow
def test_the_embedded_model_in_a_mixed_batch():
    """Its drafts are good enough for deep trees and for greedy requests. All pass index_topk (128)."""
    params = [replace(PARAMS[i], max_tokens=48, temperature=heat) for i, heat in enumerate((0, 0.7, 1))]
    outputs = []
    for spec in ("spec=none", CHAINS[6], "spec=tree spec.steps=7 spec.branching=2"):
        with Engine.from_overrides([*spec.split(), "model.dtype=float32"]) as engine:
            outputs.append(engine.generate(held_out_prompts(engine, 3, 110), params))
            assert all(engine.stats()["acceptance_by_position"])
        assert_same(outputs[-1], outputs[0])


@pytest.mark.parametrize(
    ("model", "spec", "tokens"),
    [slow("glm", CHAINS[6], 192), ("glm", TREES[0], 256), slow("deepseek", CHAINS[2], 256)],
    indirect=["model"],
)
def test_under_preemption(model, plain, spec, tokens):
    with model.engine(*spec.split(), f"cache.tokens={tokens}") as engine:
        assert_same(engine.generate(PROMPTS, PARAMS), plain)
        assert engine.stats()["preemptions"] > 0
        assert_idle(engine)


@pytest.mark.parametrize("spec", [CHAINS[6], TREES[3]])
def test_a_request_may_fill_the_cache_and_the_context(model, spec):
    for overrides, length in ((["cache.tokens=64"], 64), ([], 1000)):
        prompts, params = random_prompts(length - 20), replace(PARAMS[0], max_tokens=20, prompt_logprobs=False)
        with model.engine("spec=none") as control, model.engine(*spec.split(), *overrides) as engine:
            assert engine.generate(prompts, params)[0].token_ids == control.generate(prompts, params)[0].token_ids


def test_tree_rounds_leave_the_caches_as_a_prefill_would():
    """On a GPU this runs the captured round on the tuned kernels."""

    def cached(engine, length):
        pools, pages = engine._core.runner.kv_cache, engine._core.runner.table.pages[1, : -(-length // 64)]
        for layer in (0, 2, 4):  # these own an indexer, and the last is the MTP layer
            keys, scales = index_parts(pools.index[layer][pages])
            yield (keys.float() * (1 if scales is None else scales[..., None])).flatten(0, 1)[:length]
            yield pools.latent[layer][pages].float().flatten(0, 1)[:length]

    with Engine.from_overrides(["spec=tree", "scheduler.max_requests=4", "cache.prefix=false"]) as engine:
        [prompt] = held_out_prompts(engine, 1, 50)
        [output] = engine.generate([prompt], SamplingParams(max_tokens=50, temperature=0.8, seed=0, ignore_eos=True))
        found = list(cached(engine, 99))
        for tensor in engine._core.runner.kv_cache.paged():
            tensor.view(torch.uint8).fill_(255)  # NaN, so that only what the prefill writes can agree
        engine.generate([prompt + output.token_ids], SamplingParams(max_tokens=1))
        for ours, theirs in zip(found, cached(engine, 99), strict=True):
            assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 0.3  # another token's row gives about 1


def test_stats_agree_with_the_rounds_that_ran(model, monkeypatch):
    yields, run = [], Round.__call__

    def counted(*arguments):
        results = run(*arguments)
        yields.extend(count for count in (results[..., 0] >= 0).sum(1).tolist() if count)
        return results

    monkeypatch.setattr(Round, "__call__", counted)
    with model.engine() as engine:
        outputs, stats = engine.generate(PROMPTS, PARAMS), engine.stats()
    assert sum(output.rounds for output in outputs) == len(yields)
    assert stats["tokens_per_round"] == sum(yields) / len(yields) == 5 * 69 / len(yields)
    assert stats["acceptance_by_position"] == [sum(count > at for count in yields) / len(yields) for at in (1, 2, 3)]
    assert (stats["generated_tokens"], stats["streams"]["round"]) == (5 * 70, "not measured")


@pytest.mark.parametrize("overrides", ["spec=mtp", "spec=tree", "spec.steps=2"])
def test_a_checkpoint_without_mtp_weights_is_refused_by_name(checkpoint, overrides):
    with pytest.raises(DsaError, match=f"{overrides.removesuffix('=2')} needs the checkpoint's MTP layer"):
        checkpoint().engine(overrides)
    with checkpoint().engine() as engine:
        assert engine.stats()["path"]["spec"] == "none (the checkpoint has no MTP layer)"


@pytest.mark.parametrize("spec", [slow("spec=mtp"), "spec=tree"])
def test_every_kind_of_stop_at_every_position_of_a_window(spec):
    """In a line that it has seen, the embedded model accepts whole windows of tokens that all differ."""
    prompt = "self.data[key] = not (value or 1)\n" * 4 + "self"
    common = ["model.dtype=float32", "scheduler.max_requests=32"]
    params = SamplingParams(max_tokens=12, top_logprobs=1, prompt_logprobs=True)
    with Engine.from_overrides([*common, "spec=none"]) as engine:
        deltas = list(engine.submit(prompt, params))
        cases = [
            replace(params, **stop)
            for count, delta in enumerate(deltas[:9], start=1)
            for stop in ({"max_tokens": count}, {"stop_token_ids": delta.token_ids}, {"stop": delta.text})
        ]
        expected = engine.generate([prompt] * len(cases), cases)
    with Engine.from_overrides([*common, *spec.split()]) as engine:
        outputs = engine.generate([prompt] * len(cases), cases)
        assert_same(outputs, expected)
        assert_idle(engine)
    rounds = [output.rounds for output in outputs[::3]]  # by the number of tokens, less one
    for kind in range(3):  # each kind ended at each of a window's four places
        ends = {len(output.token_ids) for output in outputs[kind::3]}
        assert {rounds[:end].count(rounds[end - 1]) for end in ends if end > 1} == {1, 2, 3, 4}
