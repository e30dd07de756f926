"""A rank of eight attends a short context's prompt chunk densely, and gets what sparse attention gives."""

from dataclasses import replace

import pytest

from dsa_runtime import Engine, SamplingParams
from tests.checkpoints import random_prompts
from tests.tensors import error

pytestmark = pytest.mark.gpu

RANK = "model=glm-5.2 model.weights=random model.layers=1 parallel.tp=8 parallel.alone=true spec=none"
SIZES = "cache.dtype=fp8 cache.tokens=16384 cache.prefix=false scheduler.max_requests=2 graphs.enabled=false"


def test_a_layers_attention_with_and_without_dense_chunks():
    prompts = random_prompts(40, 8000, vocab=19_000)
    results = []
    with Engine.from_overrides([*RANK.split(), *SIZES.split()]) as engine:
        attention = engine._core.runner.model.layers[0].attention
        assert attention.may_go_dense
        attention.register_forward_hook(lambda module, inputs, result: results.append(result))
        engine.generate(prompts, SamplingParams(max_tokens=1))
        attention.key_sharing = replace(attention.key_sharing, choose_dense_chunk=None)
        engine.generate(prompts, SamplingParams(max_tokens=1))

    steps = len(results) // 2
    chunks = [selection.dense_choice.chunk for _, selection in results[:steps] if selection.dense_choice is not None]
    assert [int(chunk.extent[2]) > 0 for chunk in chunks] == [True, True]
    for (dense, _), (sparse, _) in zip(results[:steps], results[steps:], strict=True):
        assert error(dense, sparse) < 0.03  # some values round to the next FP8 number
