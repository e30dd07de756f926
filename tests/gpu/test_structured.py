"""The processed round as a graph: its kernels talk to the host, and it is captured while other requests run."""

import json
import re

import jsonschema
import pytest

from dsa_runtime import DsaError, Engine, SamplingParams
from tests.demo import held_out_prompts
from tests.sampling.schemas import varied_schemas
from tests.sampling.test_processors import MIXED, mixed_batch

pytestmark = pytest.mark.gpu

DIGITS = SamplingParams(regex=r"[0-9]{40}", temperature=1, seed=0)


@pytest.mark.parametrize("spec", ["none", "mtp", "tree", "dspark"])
def test_a_constrained_round_is_one_launch_on_two_streams(spec):
    with Engine.from_overrides([f"spec={spec}"]) as engine:
        plain = engine.submit("import ", SamplingParams(max_tokens=300, ignore_eos=True))
        next(iter(plain))  # so the graphs are captured beside a running request
        schemas = varied_schemas(40)
        params = [
            SamplingParams(json_schema=schema, temperature=1, seed=0, frequency_penalty=1, max_tokens=1000)
            for schema in schemas
        ]
        for schema, output in zip(schemas, engine.generate(["data = "] * 40, params), strict=True):
            jsonschema.validate(json.loads(output.text), schema)
        assert engine.stats()["launches_per_round"] == 1
        assert engine._core.runner.processed.round.streams <= 2


def test_with_deterministic_the_drafters_give_the_same_bits():
    def run(spec):
        with Engine.from_overrides(["deterministic=true", f"spec={spec}"]) as engine:
            return [(output.token_ids, output.logprobs) for output in mixed_batch(engine)]

    expected = run("none")
    assert len(expected) == len(MIXED)
    assert run("mtp") == run("tree") == run("dspark") == expected


def test_capturing_the_processed_round_disturbs_no_running_request():
    params = SamplingParams(max_tokens=200, ignore_eos=True, logprobs=True)
    with Engine.from_overrides(["deterministic=true", "cache.prefix=false"]) as engine:
        [prompt] = held_out_prompts(engine, 1, 300)
        [alone] = engine.generate([prompt], params)
        running = engine.submit(prompt, params)
        engine.generate(["x"], SamplingParams(max_tokens=8))
        engine.generate(["x = "], DIGITS)
        assert running.result().logprobs == alone.logprobs


def test_a_graph_goes_on_without_a_host_that_never_answers(monkeypatch):
    monkeypatch.setattr("dsa_runtime.sampling.mask_mailbox.DEVICE_WAIT_SECONDS", 1)
    with Engine.from_overrides([]) as engine:
        with monkeypatch.context() as patch:
            answer = "dsa_runtime.sampling.mask_mailbox.MaskMailbox.answer"
            unanswered = engine.submit("x = ", DIGITS)
            engine.generate(["x"], SamplingParams(max_tokens=3))
            patch.setattr(answer, lambda self, ticket: None)
            with pytest.raises(DsaError, match="made no token masks"):
                unanswered.result()
        assert re.fullmatch(DIGITS.regex, engine.generate(["x = "], DIGITS)[0].text)
