"""DSpark on random checkpoints."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.config.architectures import parse_shapes
from dsa_runtime.config.architectures.dspark import parse_drafter
from tests.checkpoints import edit_json, random_prompts
from tests.engine.test_batching import assert_idle
from tests.marks import slow
from tests.speculation.dspark import write_drafter
from tests.speculation.test_lossless import PARAMS, PROMPTS, assert_same

SHORT = [replace(params, max_tokens=40, prompt_logprobs=False) for params in PARAMS]
YARN = {"rope_type": "yarn", "rope_theta": 500, "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("glm", False, True)


@pytest.fixture(scope="module")
def drafter(model, tmp_path_factory):
    return write_drafter(tmp_path_factory.mktemp("drafter"), model.oracle)


@pytest.fixture(scope="module")
def plain(model):
    with model.engine("spec=none") as engine:
        return engine.generate(PROMPTS, SHORT)


def poison(engine):
    runner = engine._core.runner
    for tensor in runner.kv_cache.paged():
        tensor.fill_(torch.nan)


def spy(engine, monkeypatch):
    """For each live request of each round: its entry, its length, its drafts, their logits and their survival."""
    drafter, rounds, logits = engine._core.runner.drafter, [], []
    draft, guess = drafter.draft, drafter.sampler.guess

    def watched(entries, context):
        logits.clear()
        batch = draft(entries, context)
        for n, first in enumerate(batch.row_starts[:-1].tolist()):
            if batch.slots[first + batch.max_query_len - 1] >= 0:
                own = batch.tokens[first + 1 : first + batch.max_query_len].tolist(), torch.stack(logits)[:, n]
                rounds.append((int(entries[n]), int(batch.positions[first]), *own, drafter.survival[n].clone()))
        return batch

    monkeypatch.setattr(drafter, "draft", watched)
    monkeypatch.setattr(drafter.sampler, "guess", lambda own, *rest: (logits.append(own), guess(own, *rest))[1])
    return rounds


def assert_drafts(model, drafter, tokens, rounds):
    assert rounds
    for _, length, drafts, logits, survival in rounds:
        expected, confidences = drafter.expect(model.oracle, tokens[: length + 1], drafts)
        torch.testing.assert_close(logits.cpu(), expected, atol=1e-3, rtol=0)
        if weight := drafter.config.get("confidence_logprob_weight"):
            chances = expected.softmax(1)[range(len(drafts)), drafts]
            confidences = confidences ** (1 - weight) * chances**weight
        torch.testing.assert_close(survival.cpu(), confidences.cumprod(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "overrides"),
    [
        ({}, "scheduler.chunk_tokens=50"),
        ({"is_causal": False, "confidence_temperatures": [0.5, 1, 2, 3, 1, 0.7, 1.1]}, "spec.rows=3"),
        ({"layer_types": ["full_attention"] * 2, "rope_parameters": YARN}, "spec.steps=4"),
        ({"confidence_logprob_weight": 0.25}, "spec.steps=2"),
    ],
)
def test_drafts_and_confidences_follow_the_formulas(model, tmp_path, monkeypatch, changes, overrides):
    drafter, prompts = write_drafter(tmp_path, model.oracle, **changes), random_prompts(185, 2)
    with model.engine(*drafter.overrides, "graphs.enabled=false", overrides) as engine:
        poison(engine)
        rounds = spy(engine, monkeypatch)
        outputs = engine.generate(prompts, replace(SHORT[0], max_tokens=20))
    entries = {length: entry for entry, length, *_ in rounds}  # a request's first round starts at its prompt's end
    for prompt, output in zip(prompts, outputs, strict=True):
        entry = entries[len(prompt)]
        assert_drafts(model, drafter, prompt + output.token_ids, [own for own in rounds if own[0] == entry])


@pytest.mark.parametrize(
    "overrides",
    [
        "spec.windows=full",
        "spec.windows=equal spec.rows=3",
        slow("spec.rows=2"),
        slow("spec.rows=4 scheduler.chunk_tokens=48"),
        "spec.rows=6",
        "spec.windows=confidence spec.calibration_s=0.5 scheduler.max_requests=4 cache.tokens=1024",
        slow("spec.rows=4 parallel.cp=2 parallel.layer_split=true"),
    ],
)
def test_the_text_is_that_of_plain_decoding(model, drafter, plain, overrides):
    if "parallel" in overrides and torch.cuda.is_available():
        overrides += " device=cpu"
    with model.engine(*drafter.overrides, *overrides.split()) as engine:
        poison(engine)
        assert_same(engine.generate(PROMPTS, SHORT), plain)
        stats = engine.stats()
        again = engine.generate(PROMPTS, SHORT)
        assert_same(again, plain)
        assert_idle(engine)
    assert all(stats["acceptance_by_position"][:2])
    assert again[2].cached_tokens == 117
    if "rows=4" in overrides:
        assert all(stats["windows"]["rounds_by_rows"])


def test_under_preemption(model, drafter):
    with (
        model.engine("spec=none") as control,
        model.engine(*drafter.overrides, "spec.rows=4", "cache.tokens=192") as engine,
    ):
        poison(engine)
        assert_same(engine.generate(PROMPTS, PARAMS), control.generate(PROMPTS, PARAMS))
        assert engine.stats()["preemptions"] > 0
        assert engine.stats()["prefix_cache"]["components"]["window"]["held"] == 0


def test_one_bucket_serves_windows_of_any_shape(model, drafter, monkeypatch):
    prompts, seen = PROMPTS[:4], set()
    with model.engine("spec=none") as engine:
        expected = engine.generate(prompts, SHORT[:4])
    shapes = [[2, 2, 2, 2], [5, 1, 1, 1], [1, 1, 4, 2], [1, 3, 1, 3]]
    with model.engine(*drafter.overrides, "spec.rows=2", "graphs.enabled=false") as engine:
        own = engine._core.runner.drafter
        allot = own.allot

        def steered(survival, *rest):
            shapes.append(shape := shapes.pop(0))
            survival.copy_(torch.arange(1, 8) < torch.tensor(shape)[: len(survival), None])
            starts, packed = allot(survival, *rest)
            seen.add(tuple(starts.diff().tolist()))
            return starts, packed

        monkeypatch.setattr(own, "allot", steered)
        assert_same(engine.generate(prompts, SHORT[:4]), expected)
    assert seen >= set(map(tuple, shapes))


def test_stats_count_the_rows(model, drafter):
    with model.engine(*drafter.overrides, "spec.windows=equal", "spec.rows=3") as engine:
        rounds = sum(output.rounds for output in engine.generate(PROMPTS, SHORT))
        windows = engine.stats()["windows"]
    assert (windows["rounds_by_rows"], windows["rows_saved"]) == ([0, 0, rounds], 5 * rounds)
    assert 1 > windows["predicted_by_position"][0] > windows["predicted_by_position"][1] > 0


@pytest.mark.parametrize("length", [slow(1023), 1024, slow(1025)])
def test_eviction_leaves_a_whole_window_or_none(checkpoint, tmp_path, monkeypatch, length):
    model = checkpoint("glm", False, True)
    folder = shutil.copytree(model.folder, tmp_path / "model")
    edit_json(folder / "config.json", max_position_embeddings=2048)
    drafter, [prompt] = write_drafter(tmp_path, model.oracle), random_prompts(length)
    limits = "scheduler.max_requests=1", "scheduler.chunk_tokens=128", "cache.window_tokens=0", "graphs.enabled=false"
    params = replace(SHORT[0], max_tokens=10)
    with replace(model, folder=folder).engine(*drafter.overrides, *limits) as engine:
        [cold] = engine.generate([prompt], params)
        assert engine.stats()["prefix_cache"]["components"]["window"]["evictions"] > 0
        pool, rounds, hits = engine._core.scheduler.cache.sliding_window.component, spy(engine, monkeypatch), []
        for pressure in (0, pool.allocator.capacity - 3, pool.allocator.capacity):
            taken = engine._core.scheduler.cache.tree.take(pool, pressure)
            engine._core.runner.drafter.caches[0].pages[taken] = torch.nan
            pool.allocator.release(taken)
            [warm] = engine.generate([prompt], params)
            assert warm.token_ids == cold.token_ids
            assert_drafts(model, drafter, prompt + cold.token_ids, rounds[:1])
            hits.append(warm.cached_tokens)
            rounds.clear()
        assert_idle(engine)
    assert (hits[0], hits[2]) == (length - 1, 0)


def test_a_follow_up_resumes_at_the_end_of_a_long_answer(model, drafter, monkeypatch):
    with model.engine(*drafter.overrides, "graphs.enabled=false") as engine:
        generation = engine.submit(PROMPTS[0], replace(SHORT[0], max_tokens=330, ignore_eos=True))
        held = [engine.stats()["prefix_cache"]["components"]["window"]["held"] for _ in generation]
        rounds, prompt = spy(engine, monkeypatch), [*PROMPTS[0], *generation.result().token_ids, 7]
        [output] = engine.generate([prompt], replace(SHORT[0], max_tokens=10))
    assert max(held) <= 4 and output.cached_tokens == len(prompt) - 2
    assert_drafts(model, drafter, prompt + output.token_ids, rounds)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dspark_config": {"markov_head_type": "rnn"}}, "markov_head_type is 'rnn', and only 'vanilla'"),
        ({"confidence_logprob_weight": 1.5}, "confidence_logprob_weight"),
        ({"sample_from_anchor": False, "block_size": 1}, "block_size must be"),
        ({"speculators_config": {}}, "lacks speculators_model_type"),
        ({"dspark_block_size": 5}, "dspark_block_size: a drafter bundled"),
        ({"draft_vocab_size": 100}, "draft_vocab_size"),
        ({"hidden_size": 4096}, "made for another model: its hidden_size is 4096"),
        ({"num_target_layers": 78}, "made for another model: its num_target_layers is 78"),
        ({"dspark_config": {"target_layer_ids": [0, 40]}}, "target_layer_ids must be"),
        ({"block_size": None}, "lacks block_size"),
        ({"intermediate_size": 64}, "In the drafter: The tensor layers.0.mlp.gate_proj.weight has shape"),
    ],
)
def test_a_drafter_that_cannot_be_used_is_refused_by_name(model, drafter, tmp_path, changes, message):
    edit_json(shutil.copytree(drafter.folder, tmp_path / "copy") / "config.json", **changes)
    with pytest.raises(DsaError, match=message):
        model.engine("spec=dspark", f"spec.path='{tmp_path / 'copy'}'")


def test_sliding_layers_follow_from_older_keys_as_in_transformers(model, drafter):
    older = {"layer_types": None, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    target = parse_shapes(model.oracle.config.to_dict())
    kinds = transformers.Qwen3Config(num_hidden_layers=2, **older).layer_types
    assert parse_drafter(drafter.config | older, target).slides == tuple("sliding" in kind for kind in kinds)
    with pytest.raises(DsaError, match=r"reads layer 2, so model\.layers must be at least 3"):
        parse_drafter(drafter.config, target.first_layers(2))


def test_a_tensor_without_a_place_is_refused(model, drafter, tmp_path):
    folder = shutil.copytree(drafter.folder, tmp_path / "copy")
    save_file(drafter.weights | {"markov_head.gate_proj.weight": torch.ones(2)}, folder / "model.safetensors")
    with pytest.raises(DsaError, match=r"markov_head\.gate_proj\.weight, for which"):
        model.engine("spec=dspark", f"spec.path='{folder}'")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("spec=mtp spec.windows=equal", "spec.windows is for DSpark"),
        ("spec=dspark spec.steps=8", "exceeds the drafter's block_size of 7"),
        ("spec=dspark spec.rows=9", "at most 8"),
        ("spec=dspark spec.windows=equal", "needs spec.rows"),
        ("spec=dspark spec.windows=full spec.rows=3", "takes no spec.rows"),
        ("spec=dspark spec.rows=3 spec.calibration_s=1", "spec.calibration_s is for"),
        ("spec=dspark spec.path=/nowhere", "spec.path '/nowhere' is not a folder"),
        ("spec=dspark parallel.tp=8", "does not divide the drafter's 4 heads"),
        ("spec=dspark model=glm-5.3-flash model.weights=random", "one residual stream"),
        ("spec=mtp cache.window_tokens=64", "cache.window_tokens is for"),
    ],
)
def test_settings_that_make_no_sense_are_refused(overrides, message):
    with pytest.raises(DsaError, match=message):
        Engine.from_overrides(overrides.split())


def test_only_the_embedded_model_comes_with_a_drafter(model):
    with pytest.raises(DsaError, match=r"needs a drafter .* spec\.path"):
        model.engine("spec=dspark")
    with model.engine("spec=dspark", "model.weights=random", "scheduler.max_requests=1", "cache.tokens=128") as engine:
        assert len(engine.generate([[1, 2]], SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids) == 3
