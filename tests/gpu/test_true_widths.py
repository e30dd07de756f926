"""Whole models at the published widths, with random weights and fewer layers."""

import pytest

from dsa_runtime import Engine, SamplingParams
from tests.checkpoints import random_prompts
from tests.layerwise import assert_replays, recorded

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]


@pytest.mark.parametrize(
    "model",
    [
        ["model=glm-5.2", "model.layers=7", "cache.dtype=fp8"],
        ["model=glm-5.2-nvfp4", "model.layers=7", "cache.dtype=fp8"],
        ["model=deepseek-v3.2", "model.layers=4"],
        ["model=glm-5.3-flash", "model.layers=5", "spec=none"],
    ],
    ids=["glm-5.2", "glm-5.2-nvfp4", "deepseek-v3.2", "glm-5.3-flash"],
)
def test_every_layer_matches_the_references(model):
    common = [*model, "model.weights=random", "cache.tokens=8192", "scheduler.max_requests=2"]
    common += ["scheduler.chunk_tokens=2048", "cache.prefix=false"]
    prompts, params = random_prompts(4000, 40, vocab=100_000), SamplingParams(max_tokens=12, top_logprobs=5)
    with Engine.from_overrides(common) as engine:
        assert engine.stats()["path"]["graphs"] == "captured"
        replayed = engine.generate(prompts, params)
        with engine._core.runner.uncaptured(), recorded(engine) as calls:
            assert engine.generate(prompts, params) == replayed
    with Engine.from_overrides([*common, "kernels=reference"]) as engine:
        assert_replays(engine, calls)
