import pytest
import torch

from dsa_runtime import SamplingParams
from dsa_runtime.ops.exact_topk import best_positions
from tests.checkpoints import random_prompts
from tests.layerwise import assert_replays, recorded
from tests.marks import slow
from tests.tensors import on_gpu

SCORED = SamplingParams(max_tokens=12, logprobs=True, prompt_logprobs=True)


def distances(model, prompt, output):
    """From transformers' logprob, for each token after the first."""
    expected = model.token_logprobs(prompt + output.token_ids)
    return (torch.tensor(output.prompt_logprobs + output.logprobs) - expected).abs()


@pytest.mark.parametrize("fused", ["true", "false"], ids=["fused", "split"])
@pytest.mark.parametrize(
    ("shape", "weights", "prefill"),
    [
        ("glm", "plain", "whole"),
        slow("glm", "plain", "chunks"),
        slow("glm", "fp8", "whole"),
        ("glm", "fp8", "chunks"),
        slow("glm-wide", "plain", "whole"),
        slow("glm-wide", "plain", "chunks"),
        slow("glm-wide", "fp8", "whole"),
        ("glm-wide", "fp8", "chunks"),
        slow("deepseek", "plain", "whole"),
        ("deepseek", "plain", "chunks"),
        ("deepseek", "fp8", "whole"),
        slow("deepseek", "fp8", "chunks"),
        ("deepseek-scaled", "plain", "whole"),
        ("deepseek-scaled", "plain", "chunks"),
        ("deepseek-scaled", "fp8", "whole"),
        ("deepseek-scaled", "fp8", "chunks"),
    ],
)
def test_logprobs_match_batched_and_alone(checkpoint, shape, weights, prefill, fused):
    model = checkpoint(shape, weights == "fp8")
    prompts = random_prompts(190, 1, 14, 125)
    chunk = 4096 if prefill == "whole" else 37
    with model.engine(f"indexer.fused={fused}", f"scheduler.chunk_tokens={chunk}") as engine:
        outputs = engine.generate(prompts, SCORED) + [engine.generate([prompt], SCORED)[0] for prompt in prompts]
    for prompt, output in zip(2 * prompts, outputs, strict=True):
        assert distances(model, prompt, output).max() < 1e-3
        likeliest = model.logprobs(prompt + output.token_ids[:-1])[len(prompt) - 1 :].argmax(1)
        assert output.token_ids == likeliest.tolist()


def test_the_comparison_would_notice_a_wrong_selection(checkpoint, monkeypatch):
    model, [prompt] = checkpoint(), random_prompts(100)
    monkeypatch.setattr(
        "dsa_runtime.ops.selection.best_positions", lambda scores, *rest: best_positions(-scores, *rest)
    )
    with model.engine() as engine:
        errors = distances(model, prompt, engine.generate([prompt], SCORED)[0])
    assert errors[:19].max() < 1e-3 < 0.1 < errors[19:].max()


@pytest.mark.parametrize("fused", ["true", "false"], ids=["fused", "split"])
def test_hadamard_changes_no_score(checkpoint, fused):
    model, [prompt] = checkpoint("glm-wide"), random_prompts(150)
    with model.engine("indexer.hadamard=true", f"indexer.fused={fused}") as engine:
        assert distances(model, prompt, engine.generate([prompt], SCORED)[0]).max() < 1e-3


@pytest.mark.parametrize(
    "overrides",
    [["cache.dtype=fp8"], ["indexer.quant=fp8"], ["indexer.quant=ue8m0"], ["model.dtype=bfloat16"]],
    ids=str,
)
def test_lower_precision_stays_close(checkpoint, overrides):
    model, [prompt] = checkpoint("tuned", True), random_prompts(150)  # the other shapes amplify any rounding
    with model.engine(*overrides) as engine:
        assert 1e-5 < distances(model, prompt, engine.generate([prompt], SCORED)[0]).mean() < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [["cache.dtype=fp8", "indexer.fused=false"], on_gpu([])], ids=str)
def test_the_tuned_kernels_run_a_whole_model(checkpoint, overrides):
    model, prompts = checkpoint("tuned", True), random_prompts(26, 3)
    params = SamplingParams(max_tokens=3, logprobs=True, prompt_logprobs=True)
    common = "model.dtype=bfloat16", "scheduler.max_requests=2", "graphs.enabled=false", *overrides
    with model.engine(*common, "kernels=tuned") as engine, recorded(engine) as calls:
        for prompt, output in zip(prompts, engine.generate(prompts, params), strict=True):
            assert distances(model, prompt, output).mean() < 0.04
    with model.engine(*common, "kernels=reference") as engine:
        assert_replays(engine, calls)


def test_the_shortcut_is_bit_identical_to_scoring(checkpoint):
    prompts, outputs = random_prompts(5, 12), []
    for shortcut in ("true", "false"):  # both requests grow past index_topk, and then need the keys written earlier
        with checkpoint().engine(f"indexer.shortcut={shortcut}", "indexer.quant=fp8") as engine:
            outputs.append(engine.generate(prompts, SamplingParams(max_tokens=30, top_logprobs=5)))
    assert outputs[0] == outputs[1]


@pytest.mark.slow
def test_compiled(checkpoint, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)  # probing the CPU takes a minute
    model, prompts = checkpoint("deepseek-scaled"), random_prompts(40, 25)
    with model.engine("compile=true", "scheduler.chunk_tokens=32") as engine:
        for prompt, output in zip(prompts, engine.generate(prompts, SCORED), strict=True):
            assert distances(model, prompt, output).max() < 1e-3
