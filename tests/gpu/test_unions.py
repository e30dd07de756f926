"""A rank of eight attends each verify window of a large round to its union, and gets what the reference gives."""

import pytest

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.ops.attention import attend
from tests.checkpoints import random_prompts
from tests.models.test_attention_fusion import attentions
from tests.tensors import error

pytestmark = pytest.mark.gpu

RANK = "model=glm-5.2 model.weights=random model.layers=2 parallel.tp=8 parallel.alone=true spec=mtp"
SIZES = "cache.dtype=fp8 cache.tokens=65536 cache.prefix=false scheduler.max_requests=24 scheduler.chunk_tokens=1024"


def test_the_rounds_of_24_requests():
    prompts = random_prompts(2500, 3000, *[40] * 22, vocab=19_000)
    params = SamplingParams(max_tokens=24, seed=0, ignore_eos=True, top_logprobs=2)
    errors = []

    def checking(attend_unions):
        def check(queries, rotated_queries, cache, selection, unions, scale):
            found = attend_unions(queries, rotated_queries, cache, selection, unions, scale)
            if unions.group_rows == 4 and (unions.lengths > 2048).any():
                errors.append(error(found, attend.reference(queries, rotated_queries, cache, selection, scale)))
            return found

        return check

    with Engine.from_overrides([*RANK.split(), *SIZES.split()]) as engine:
        replayed = engine.generate(prompts, params)
        for layer in attentions(engine._core.runner.model):
            layer.attend_unions = checking(layer.attend_unions)
        with engine._core.runner.uncaptured():
            assert engine.generate(prompts, params) == replayed
    assert errors and all(each < 6e-3 for each in errors)
