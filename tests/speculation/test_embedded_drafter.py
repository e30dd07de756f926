"""The embedded DSpark drafter, on held-out Python."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from demo_training import export, rollouts
from demo_training.drafter import Drafter
from demo_training.recipe import DrafterRecipe, DrafterShape, Shape
from dsa_runtime import Engine, SamplingParams
from dsa_runtime.weights.files import DEMO
from tests.demo import held_out_prompts, mixed_requests, tokens_per_round
from tests.speculation.test_dspark import spy
from tests.speculation.test_lossless import PARAMS, assert_same
from train_drafter import train_and_export


def demo(*overrides):
    return Engine.from_overrides(["spec=dspark", "model.dtype=float32", *overrides])


def test_it_is_small():
    assert sum(path.stat().st_size for path in (DEMO / "dspark").iterdir()) <= 4_000_000


@pytest.mark.slow
def test_one_request_at_a_time_with_the_defaults():
    with Engine.from_overrides(["spec=dspark"]) as engine:
        assert torch.cuda.is_available() or engine.stats()["path"]["spec"] == "dspark, block 7, full windows"
        assert tokens_per_round(engine, 10, 256, at_once=1) >= 1.8
        stats = engine.stats()
    assert stats["windows"]["predicted_by_position"] == pytest.approx(stats["acceptance_by_position"], abs=0.1)


@pytest.mark.slow
def test_confidence_beats_equal_windows():
    """Both verify half the rows of full windows. With fewer requests or rounds, the gain depends on the texts."""
    accepted = []
    for windows in ("equal", "confidence"):
        with demo(f"spec.windows={windows}", "spec.rows=4") as engine:
            accepted.append(mixed_requests(engine, 64, 128, rounds=12))
    assert accepted[1] > 1.15 * accepted[0]


def test_settings_that_write_the_greedy_text_get_its_forecast():
    forecasts = []
    for params in ({}, {"temperature": 1e-4}, {"temperature": 1, "top_k": 1}):
        with demo("spec.windows=full") as engine:
            engine.generate(["def __init__(self"], SamplingParams(max_tokens=10, seed=0, **params))
            forecasts.append(engine.stats()["windows"]["predicted_by_position"])
    assert forecasts[1] == pytest.approx(forecasts[0], abs=1e-4) and forecasts[2] == pytest.approx(
        forecasts[0], abs=1e-4
    )


@pytest.mark.slow
def test_ranks_that_share_key_heads_draft_and_write_what_one_process_does():
    params, found = [replace(PARAMS[i], max_tokens=16, temperature=heat) for i, heat in enumerate((0, 1))], []
    for overrides in ("spec=none", "spec.rows=4", "spec.rows=4 parallel.tp=4"):
        with demo("device=cpu", *overrides.split()) as engine:
            found.append((engine.generate(held_out_prompts(engine, 2, 140), params), engine.stats()["windows"]))
        assert_same(found[-1][0], found[0][0])
    assert found[2][1]["predicted_by_position"] == pytest.approx(found[1][1]["predicted_by_position"], abs=1e-3)


def test_it_drafts_as_the_implementation_that_trained_it(monkeypatch):
    """With 127 tokens the model attends to all, as it does in training."""
    target, drafter = export.load_model(Shape(), DEMO), Drafter(DrafterShape(), Shape())
    drafter.load_state_dict(load_file(DEMO / "dspark" / "model.safetensors"))
    with demo("spec.windows=full", "graphs.enabled=false") as engine:
        rounds, [prompt] = spy(engine, monkeypatch), held_out_prompts(engine, 1, 127)
        [output] = engine.generate([prompt], SamplingParams(max_tokens=10))
    (*_, drafts, logits, _), caches = (
        rounds[0],
        [(torch.empty(1, 8, 127, 96), torch.empty(1, 8, 127, 32)) for _ in range(4)],
    )
    with torch.no_grad():
        taps = rollouts.run(target, torch.tensor([prompt]), caches, 0, drafter.shape.target_layer_ids)[1]
        previous = torch.tensor([[[output.token_ids[0], *drafts[:-1]]]])
        expected = drafter(taps.float(), previous, target.embed_tokens, target.lm_head)[0]
    torch.testing.assert_close(logits.cpu(), expected[0, 0], atol=0.1, rtol=0)  # its taps are BF16


def test_the_script_writes_a_drafter_that_loads(tmp_path):
    recipe = DrafterRecipe(prompt_tokens=127, new_tokens=9, texts=4, batch=4, sampled_share=0)
    train_and_export(tmp_path, torch.randint(2048, (500,)), {}, 1e-3, recipe)
    with demo(f"spec.path='{tmp_path}'", "spec.windows=full") as engine:
        assert len(engine.generate(["import os"], SamplingParams(max_tokens=4))[0].token_ids) == 4
