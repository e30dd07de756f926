"""deterministic=true. Python floats hold float32 exactly, so equal lists are equal bits."""

from dataclasses import replace

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from dsa_runtime import Engine, SamplingParams
from tests.checkpoints import random_prompts
from tests.models.test_against_transformers import distances
from tests.tensors import on_gpu

DRAWN = SamplingParams(max_tokens=10, temperature=0.7, top_p=0.9, seed=1, top_logprobs=3, ignore_eos=True)
GLM = "model=glm-5.2 model.weights=random model.layers=7 cache.dtype=fp8"


def start(*overrides):
    return Engine.from_overrides(["scheduler.max_requests=33", *" ".join(overrides).split()])


def bits(output):
    return output.token_ids, output.logprobs, output.top_logprobs


def in_batch(engine, prompt, size, length):
    """In the middle of others, of mixed lengths and settings, that end at different times."""
    others = random_prompts(*(1 + n * 37 % length for n in range(size - 1)))
    params = [SamplingParams(max_tokens=2 + n % 2 * length // 3, temperature=n % 2, seed=n) for n in range(size - 1)]
    others.insert(size // 2, prompt)
    params.insert(size // 2, DRAWN)
    return engine.generate(others, params)[size // 2]


def check_batches_and_hits(engine, prompt, expected, sizes, length):
    for size in sizes:
        engine.flush_cache()
        assert bits(in_batch(engine, prompt, size, length)) == expected, size
    assert (cached := in_batch(engine, prompt, 2, length)).cached_tokens >= len(prompt) - 2
    assert bits(cached) == expected


@pytest.mark.parametrize(
    ("model", "length", "drafters"),
    [
        on_gpu("model=demo", 700, "none mtp tree dspark"),
        on_gpu("indexer.fused=false indexer.hadamard=true indexer.quant=none cache.dtype=fp8", 700, "tree"),
        on_gpu("compile=true", 700, "mtp"),
        pytest.param(GLM, 2500, "none mtp", marks=[pytest.mark.gpu, pytest.mark.whole_gpu]),
        on_gpu(f"{GLM} parallel.tp=8 parallel.alone=true", 2500, "none mtp"),
    ],
)
def test_nothing_else_changes_a_bit_on_the_kernels(model, length, drafters):
    [prompt], common = random_prompts(length), f"{model} deterministic=true cache.tokens=65536"
    with start(common, "spec=none") as engine:
        assert engine.stats()["path"]["kernels"].startswith("tuned")
        [alone] = engine.generate([prompt], DRAWN)
        [scored] = engine.generate([prompt + alone.token_ids], replace(DRAWN, prompt_logprobs=True))
    assert scored.prompt_logprobs[length - 1 :] == alone.logprobs
    for drafter in drafters.split():
        for chunk in (4096, 100):
            with start(common, f"spec={drafter} scheduler.chunk_tokens={chunk}") as engine:
                check_batches_and_hits(engine, prompt, bits(alone), (1, 2, 7, 33), length)


@pytest.fixture(scope="module")
def small(checkpoint):
    """A model whose prompt passes index_topk, and what it gives alone."""
    model, [prompt] = checkpoint("deepseek-scaled", False, True), random_prompts(21)
    with model.engine("deterministic=true", "spec=none") as engine:
        return model, prompt, engine.generate([prompt], replace(DRAWN, prompt_logprobs=True))[0]


def test_the_references_are_right_and_score_a_text_as_they_wrote_it(small):
    model, prompt, alone = small
    assert distances(model, prompt, alone).max() < 1e-3
    with model.engine("deterministic=true") as engine:
        [scored] = engine.generate([prompt + alone.token_ids], SamplingParams(max_tokens=1, prompt_logprobs=True))
    assert scored.prompt_logprobs == alone.prompt_logprobs + alone.logprobs


@pytest.mark.parametrize(("spec", "chunk", "sizes"), [("none", 4096, (7, 33)), ("mtp", 5, (2,)), ("tree", 16, (1,))])
def test_nothing_else_changes_a_bit_on_the_references(small, spec, chunk, sizes):
    model, prompt, alone = small
    with model.engine("deterministic=true", f"spec={spec}", f"scheduler.chunk_tokens={chunk}") as engine:
        check_batches_and_hits(engine, prompt, bits(alone), sizes, 3)


def test_without_the_setting_a_batch_does(small):
    model, prompt, _ = small
    with model.engine("cache.prefix=false") as engine:
        assert bits(in_batch(engine, prompt, 1, 3)) != bits(in_batch(engine, prompt, 7, 3))


def test_preemption_changes_none(small):
    model, prompt, alone = small
    with model.engine("deterministic=true", "spec=none", "cache.tokens=128", "cache.prefix=false") as engine:
        outputs = engine.generate([*random_prompts(60), prompt], DRAWN)
        assert engine.stats()["preemptions"] > 0
    assert bits(outputs[1]) == bits(alone)


def test_accepted_drafts_change_none():
    outputs = {}
    for spec in ("none", "tree spec.rows=7", "dspark spec.steps=3"):
        with start("deterministic=true", f"spec={spec}") as engine:
            [outputs[spec]] = engine.generate(["def __init__(self"], DRAWN)
    plain = outputs.pop("none")
    assert all(bits(output) == bits(plain) and output.rounds < plain.rounds for output in outputs.values())


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("indexer", ["indexer.fused=true", "indexer.fused=false"])
def test_the_tuned_path_takes_every_invariant_form(checkpoint, indexer):
    model, [prompt] = checkpoint("tuned", True), random_prompts(2)
    overrides = "deterministic=true model.dtype=bfloat16 kernels=tuned graphs.enabled=false indexer.shortcut=false"
    with model.engine(*overrides.split(), indexer, "indexer.hadamard=true") as engine, Calls() as calls:
        [output] = engine.generate([prompt], SamplingParams(max_tokens=1, logprobs=True, prompt_logprobs=True))
    assert distances(model, prompt, output).max() < 0.1
    overloads = [op._overloadname for op in calls.ops if "triton_invariant" in op.overloadpacket.overloads()]
    assert overloads and all(name.endswith("_invariant") for name in overloads)
    assert not [op for op in calls.ops if op.namespace == "aten" and "mm" in op.overloadpacket.__name__]
