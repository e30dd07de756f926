from dataclasses import replace

import pytest
import torch

from dsa_runtime import SamplingParams
from dsa_runtime.speculation.methods import METHODS, Method
from dsa_runtime.speculation.mtp import ChainDrafter
from tests.checkpoints import random_prompts
from tests.flash.test_model import edited
from tests.speculation.test_drafts import observe

PROMPTS = random_prompts(13, 58)
PARAMS = [SamplingParams(max_tokens=14, temperature=2, seed=seed, logprobs=True) for seed in (1, 2)]


@pytest.fixture(scope="module")
def plain(flash):
    with flash.engine("spec=none") as engine:
        return engine.generate(PROMPTS, PARAMS)


@pytest.mark.parametrize("shares", [False, True])
def test_draft_logits_match_the_formulas(flash, monkeypatch, tmp_path, shares):
    overrides = f"spec.steps=5 {edited(flash, tmp_path, index_share_for_mtp_iteration=shares)}"
    texts, drafted, _, _ = observe(flash, overrides, monkeypatch, [replace(own, max_tokens=9) for own in PARAMS])
    assert {len(row.drafts) for row in drafted} == set(range(5))
    for row in drafted[::3]:
        expected = flash.mtp.logits(flash.oracle, texts[row.request][: row.length + 1], row.drafts, shares)
        torch.testing.assert_close(row.logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("right", range(6))
def test_a_drafter_that_is_right_a_chosen_number_of_times(flash, plain, monkeypatch, right):
    texts = [prompt + output.token_ids + [0] * 9 for prompt, output in zip(PROMPTS, plain, strict=True)]

    class Told(ChainDrafter):
        def draft(self, entries, context):
            lengths = self.table.lengths[entries].tolist()
            tokens = torch.tensor([texts[entry - 1][n : n + 6] for entry, n in zip(entries, lengths, strict=True)])
            tokens[:, right + 1 :] = (tokens[:, right + 1 :] + 1) % 211
            return self.table.new_rows(entries, tokens.to(entries), context)

    monkeypatch.setitem(METHODS, "mtp", Method(Told))
    with flash.engine("spec.steps=5") as engine:
        for found, wanted in zip(engine.generate(PROMPTS, PARAMS), plain, strict=True):
            assert (found.token_ids, found.rounds) == (wanted.token_ids, -(-13 // (right + 1)))
            assert found.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
