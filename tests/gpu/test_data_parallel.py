"""Data-parallel attention, captured, on two real NCCL ranks that take turns on one GPU.

The graphs run in BF16, so the yardstick for their roundings is one rank's distance from an oracle in float32.
"""

import pytest
import regex
import torch

from dsa_runtime import Engine
from tests.checkpoints import random_prompts
from tests.engine.test_batching import assert_idle
from tests.flash.checkpoint import TUNED, write_flash
from tests.gpu.conversation import assert_one_launch_on_two_streams, assert_within_rounding, one_rank_engines
from tests.parallel.uneven_work import assert_a_dead_end_fails_alone, uneven_work
from tests.sampling.test_processors import mixed_requests

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

CROWDED = "spec=mtp", "scheduler.max_requests=4", "scheduler.chunk_tokens=128", "cache.tokens=256"


def distances_from_transformers(model, prompts, outputs):
    """For each request, that of every token that it wrote."""
    distances = []
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = model.token_logprobs(prompt + output.token_ids)[len(prompt) - 1 :]
        distances.append((torch.tensor(output.logprobs) - expected).abs())
    return distances


@pytest.mark.parametrize(
    ("family", "layout"), [("glm", "dp=2"), ("deepseek", "dp=2 experts=whole"), ("flash", "dp=2 experts=whole")]
)
def test_uneven_work_is_as_close_to_transformers_as_on_one_rank(
    checkpoint, tmp_path, followers, monkeypatch, family, layout
):
    model = write_flash(tmp_path, **TUNED) if family == "flash" else checkpoint(f"{family}-steady", False, True)
    settings = "model.dtype=bfloat16", "spec=mtp", "scheduler.max_requests=2", "scheduler.chunk_tokens=100"
    [text] = random_prompts(200)
    with model.engine(*settings) as engine:
        of_one_rank = torch.cat(distances_from_transformers(model, *uneven_work(engine, text))).mean()
    with model.engine(*settings, *followers.lead(layout, monkeypatch)) as engine:
        prompts, outputs = uneven_work(engine, text)
        stats = engine.stats()
        assert_idle(engine)

    by_request = distances_from_transformers(model, prompts, outputs)
    of_groups = torch.cat(by_request).mean()
    print(f"from transformers {of_groups:.4f}, and one rank {of_one_rank:.4f}")
    assert of_groups < 2 * of_one_rank  # the tokens are few, so both are noisy
    assert all(distances.mean() < 0.04 for distances in by_request)
    assert outputs[1].cached_tokens >= 129
    assert all(group["prefix_cache"]["components"]["full"]["cached"] for group in stats["groups"])
    assert_one_launch_on_two_streams(stats)


def test_grammars_penalties_and_preemption(followers, monkeypatch):
    with Engine.from_overrides([*CROWDED, *followers.lead("dp=2", monkeypatch)]) as engine:
        prompts, params = mixed_requests(engine)
        outputs = engine.generate(prompts, params)
        assert_a_dead_end_fails_alone(engine)
        stats = engine.stats()

    assert stats["preemptions"]
    assert_one_launch_on_two_streams(stats)
    for each, output in zip(params, outputs, strict=True):
        if each.regex:  # max_tokens may cut the text short
            assert len(output.text) > 50 and regex.fullmatch(each.regex, output.text, partial=True)
    texts = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
    with one_rank_engines() as one_rank:
        assert_within_rounding(texts, [output.logprobs for output in outputs], one_rank)


def test_with_deterministic_neither_group_nor_load_nor_preemption_changes_a_bit(followers, monkeypatch):
    settings = *CROWDED, "deterministic=true", "cache.prefix=false"
    with Engine.from_overrides([*settings, *followers.lead("dp=2", monkeypatch)]) as engine:
        prompts, params = mixed_requests(engine)
        alone = [engine.generate([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]
        together = engine.generate(prompts, params)
        stats = engine.stats()
    assert stats["preemptions"]
    assert_one_launch_on_two_streams(stats)
    for found, wanted in zip(together, alone, strict=True):
        assert (found.token_ids, found.top_logprobs) == (wanted.token_ids, wanted.top_logprobs)
