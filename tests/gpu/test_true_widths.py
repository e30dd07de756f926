"""Whole models at the published widths, with random weights and fewer layers."""

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from tests.checkpoints import random_prompts
from tests.demo import pick_keys_at_random

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "model",
    [["model=glm-5.2", "model.layers=7", "cache.dtype=fp8"], ["model=deepseek-v3.2", "model.layers=4"]],
    ids=["glm-5.2", "deepseek-v3.2"],
)
def test_the_tuned_path_matches_the_references(model, monkeypatch):
    common = [
        *model,
        "model.weights=random",
        "cache.tokens=8192",
        "scheduler.max_requests=2",
        "scheduler.chunk_tokens=2048",
    ]
    prompts, params = (
        random_prompts(4096, 40, vocab=100_000),
        SamplingParams(max_tokens=64, logprobs=True, prompt_logprobs=True),
    )
    with Engine.from_overrides(common) as engine:
        assert engine.stats()["path"]["graphs"] == "captured"
        outputs = engine.generate(prompts, params)
        assert engine.generate(prompts, params) == outputs

    def distances(engine):
        """Medians over the prompts' rows and over the generated ones. A flipped route makes an outlier."""
        texts = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
        scored = engine.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=True))
        long, short = (
            (torch.tensor(ours.prompt_logprobs + ours.logprobs) - torch.tensor(theirs.prompt_logprobs)).abs()
            for ours, theirs in zip(outputs, scored, strict=True)
        )
        return torch.stack([part.median() for part in (long[:2048], short, long[3072:-64], long[-64:])])

    with Engine.from_overrides([*common, "kernels=reference"]) as engine:
        found = distances(engine)
        pick_keys_at_random(monkeypatch)
        control = distances(engine)
    print(f"logprob distances {found.tolist()}, with random keys {control.tolist()}")
    assert found.max() < 0.1
    assert found[2] < 0.75 * control[2]


def test_the_printed_capacity_fits():
    """The pool takes all the memory that is left, and a full batch must still run."""
    overrides = ["model=glm-5.2", "model.layers=4", "model.weights=random", "scheduler.max_requests=16"]
    with Engine.from_overrides(overrides) as engine:
        assert torch.cuda.mem_get_info()[0] < 10 * 2**30
        params = SamplingParams(max_tokens=8, prompt_logprobs=True, temperature=1, top_p=0.9, ignore_eos=True)
        outputs = engine.generate(random_prompts(70_000, *[300] * 15), params)
        assert all(torch.tensor(output.prompt_logprobs).isfinite().all() for output in outputs)
