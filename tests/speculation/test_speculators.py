"""DSpark drafters in the format of the speculators library."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from dsa_runtime import DsaError, SamplingParams
from tests.checkpoints import edit_json, random_prompts
from tests.speculation.dspark import BLOCK, MASK, RANK, write_drafter
from tests.speculation.test_dspark import assert_drafts, poison, spy


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("glm", False, True)


def write_speculator(folder, target, **keys):
    """A drafter whose files are as speculators 0.9 saves them."""
    drafter = write_drafter(folder, target, sliding_window=24)
    ours = "block_size", "num_target_layers", "dflash_config"
    layers = {key: value for key, value in drafter.config.items() if key not in ours}
    config = {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_config": {"algorithm": "dspark"},
        "transformer_layer_config": layers | {"model_type": "qwen3", "sliding_window": 23},
        "aux_hidden_state_layer_ids": [1, 3],
        "block_size": BLOCK,
        "draft_vocab_size": layers["vocab_size"],
        "target_hidden_size": None,
        "mask_token_id": MASK,
        "markov_rank": RANK,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
    (folder / "config.json").write_text(json.dumps(config | keys))
    copies = {name: torch.zeros(2) for name in ("lm_head.weight", "verifier_norm.weight", "t2d", "d2t")}
    save_file(drafter.weights | copies, folder / "model.safetensors")
    return drafter


@pytest.mark.parametrize(
    ("keys", "meaning", "drafts"),
    [
        ({}, {"sample_from_anchor": False}, BLOCK - 1),
        ({"sample_from_anchor": True}, {}, BLOCK),
        (
            {"sample_from_anchor": False, "sliding_window_non_causal": True},
            {"sample_from_anchor": False, "is_causal": False},
            BLOCK - 1,
        ),
    ],
)
def test_drafts_follow_the_formulas_in_both_anchor_conventions(model, tmp_path, monkeypatch, keys, meaning, drafts):
    drafter = write_speculator(tmp_path, model.oracle, **keys)
    [prompt] = random_prompts(60)
    with model.engine(*drafter.overrides, "graphs.enabled=false", "spec.windows=full") as engine:
        poison(engine)
        rounds = spy(engine, monkeypatch)
        [output] = engine.generate([prompt], SamplingParams(max_tokens=12))
    assert len(rounds[0][2]) == drafts
    assert_drafts(model, replace(drafter, config=drafter.config | meaning), prompt + output.token_ids, rounds)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"speculators_model_type": "eagle3"}, "speculators_model_type must be dspark"),
        ({"aux_hidden_state_layer_ids": [0, 3]}, "aux_hidden_state_layer_ids has 0"),
        ({"aux_hidden_state_layer_ids": None}, "lacks aux_hidden_state_layer_ids"),
        ({"target_hidden_size": 64}, "target_hidden_size"),
        ({"draft_vocab_size": 100}, "draft_vocab_size"),
    ],
)
def test_one_that_cannot_be_used_is_refused_by_name(model, tmp_path, changes, message):
    drafter = write_speculator(tmp_path, model.oracle)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(DsaError, match=message):
        model.engine(*drafter.overrides)
