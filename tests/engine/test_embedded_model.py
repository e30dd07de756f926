import ast
import json
from dataclasses import replace

import pytest
import torch

from demo_training import export
from demo_training.attention import Selection
from demo_training.recipe import Shape
from dsa_runtime import Engine, SamplingParams
from dsa_runtime.weights.files import DEMO
from tests.demo import held_out_loss, pick_keys_at_random

PROMPT = "import os\nimport json\n\n\ndef load_config(path):\n"


@pytest.fixture(scope="module")
def engine():
    with Engine({"model": {"dtype": "float32"}}) as engine:
        yield engine


def test_it_fits_in_the_wheel():
    assert sum(path.stat().st_size for path in DEMO.iterdir()) <= 12 * 10**6


def test_it_writes_python(engine):
    [output] = engine.generate([PROMPT], SamplingParams(max_tokens=100, stop="\n\n\n"))
    assert output.finish_reason == "stop"
    assert len(ast.parse(PROMPT + output.text).body[-1].body) >= 2


def test_a_chat_ends_its_turn(engine):
    [output] = engine.generate([[{"role": "user", "content": "Return the name of the file."}]])
    assert output.text.startswith("def ")
    assert output.finish_reason == "stop"
    assert output.token_ids[-1] in json.loads((DEMO / "config.json").read_text())["eos_token_id"]
    params = SamplingParams(max_tokens=len(output.token_ids) + 3, ignore_eos=True)
    [longer] = engine.generate([[{"role": "user", "content": "Return the name of the file."}]], params)
    assert (longer.token_ids[:-3], longer.finish_reason) == (output.token_ids, "length")


def test_the_stream_adds_up_to_the_result(engine):
    params = SamplingParams(max_tokens=40, temperature=0.8, seed=3)
    [whole] = engine.generate([PROMPT], params)
    stop = whole.text[30:36]
    generation = engine.submit(PROMPT, replace(params, stop=stop))
    deltas = list(generation)
    assert "".join(delta.text for delta in deltas) == generation.result().text == whole.text.partition(stop)[0]
    assert [token for delta in deltas for token in delta.token_ids] == generation.result().token_ids
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["stop"]


@torch.no_grad()
def test_it_matches_the_model_that_was_trained(engine):
    tokens = torch.tensor([engine._core.inputs.tokenizer.encode(ast.__doc__)])
    [output] = engine.generate(tokens, SamplingParams(max_tokens=1, prompt_logprobs=True))
    model = export.load_model(Shape(), DEMO)
    expected = model.lm_head(model(tokens, Selection("indexer")))[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])
    assert tokens.shape[1] > 2 * Shape().index_topk
    assert output.prompt_logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-3)


@pytest.mark.slow
def test_its_indexer_beats_random_keys_on_a_long_prompt(engine, monkeypatch):
    selected = held_out_loss(engine, windows=1, length=4200)
    pick_keys_at_random(monkeypatch)
    assert selected < 0.6 * held_out_loss(engine, windows=1, length=1024)  # where they still hit more often
