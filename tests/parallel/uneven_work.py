"""Requests that leave data-parallel groups idle, load them unevenly, or fail in one of them."""

from dataclasses import replace

import pytest

from dsa_runtime import DsaError, SamplingParams
from tests.stepping import step

SAMPLED = SamplingParams(max_tokens=10, temperature=0.7, seed=1, logprobs=True, ignore_eos=True)


def uneven_work(engine, text):
    """One request beside idle groups, a hit on it, prompts of all lengths that join midway, and an abort.

    Returns the prompts and the outputs of all but the aborted one. Only the first has prompt logprobs.
    """
    first, hit = text[:130], text[:130] + text[:7]
    outputs = engine.generate([first], replace(SAMPLED, prompt_logprobs=True))
    outputs += engine.generate([hit], SAMPLED)

    joining = [text[start : start + length] for start, length in enumerate([1, 190, 30, 101, 64])]
    generations = []
    for number, prompt in enumerate(joining):
        generations.append(engine.submit(prompt, replace(SAMPLED, max_tokens=4 + 3 * number)))
        step(engine)
    generations.pop(3).abort()
    del joining[3]
    return [first, hit, *joining], outputs + [generation.result() for generation in generations]


def assert_a_dead_end_fails_alone(engine):
    """The first request takes group 0, so the second one's grammar fails in another."""
    bystander = engine.submit("import ", SAMPLED)
    with pytest.raises(DsaError, match="no text can satisfy it"):
        engine.generate(["x = "], SamplingParams(grammar='start: /[a-z]{9}/ "," never\nnever: never "x"'))
    assert len(bystander.result().token_ids) == SAMPLED.max_tokens
