"""Which layers run `fused_attention` or `unquantized_attention`, and that they then compute what they do without it."""

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.kernels.hopper.fused_attention import most_rows_that_gain
from dsa_runtime.memory.sizing import context_buckets, processed_context_buckets
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.fusion import Fp8Fusion, UnquantizedFusion
from dsa_runtime.ops.fused_attention import fused_attention
from tests.models.test_moe_layer import planned_rank


def attentions(model):
    return [module for module in model.modules() if isinstance(module, Attention)]


@pytest.mark.parametrize(
    ("overrides", "fuses"),
    [
        ("model=glm-5.2 parallel.tp=8", True),
        ("model=deepseek-v3.2 parallel.tp=8", True),
        ("model=glm-5.3-flash parallel.tp=8", True),
        ("model=glm-5.2 parallel.tp=8 deterministic=true", False),
        ("model=glm-5.2 parallel.tp=4 parallel.cp=2", False),
        ("model=glm-5.2 parallel.dp=8", False),  # 64 heads
        ("model=glm-5.2-nvfp4 parallel.tp=8", False),  # its attention is in BF16
    ],
)
def test_which_layers_fuse(overrides, fuses):
    _, model = planned_rank(f"{overrides} model.layers=4 spec=none")
    assert {isinstance(layer.fusion, Fp8Fusion) for layer in attentions(model)} == {fuses}


@pytest.mark.parametrize(
    ("heads", "dtype", "window", "context", "rows"),
    [
        (8, torch.uint8, 4, 8192, 64),
        (8, torch.uint8, 1, 8192, 16),
        (8, torch.uint8, 4, 32768, 16),
        (8, torch.bfloat16, 4, 8192, 8),
        (16, torch.uint8, 4, 8192, 8),
    ],
)
def test_only_windows_in_short_contexts_fuse_in_row_groups(heads, dtype, window, context, rows):
    assert most_rows_that_gain(heads, torch.empty(0, dtype=dtype), window, context) == rows


@pytest.mark.parametrize(
    ("overrides", "rows"),
    [
        ("model=glm-5.2-nvfp4 parallel.tp=8", 64),
        ("model=glm-5.2-nvfp4 parallel.tp=4", 8),
        ("model=glm-5.2-nvfp4 parallel.tp=8 deterministic=true", 0),
        ("model=glm-5.2-nvfp4 parallel.tp=4 parallel.cp=2", 0),
        ("model=glm-5.2-nvfp4 parallel.dp=8", 0),  # 64 heads
        ("model=glm-5.2 parallel.tp=8", 0),  # its attention is in FP8
    ],
)
def test_which_unquantized_layers_fuse(overrides, rows):
    _, model = planned_rank(f"{overrides} model.layers=4 spec=none")
    fusions = [layer.fusion for layer in attentions(model)]
    assert {fusion.rows if isinstance(fusion, UnquantizedFusion) else 0 for fusion in fusions} == {rows}


@pytest.mark.parametrize("context", [2000, 2100, 8192, 8193])
def test_a_round_with_grammars_fuses_as_many_rows_as_a_plain_one(context):
    build, _ = planned_rank("model=glm-5.2 parallel.tp=8 model.layers=1 spec=none")
    cache = torch.empty(0, dtype=torch.uint8)

    def fused_rows(buckets):
        bucket = min(size for size in buckets(build.shapes, pages=4096) if size >= context)
        return most_rows_that_gain(8, cache, 4, bucket)

    assert fused_rows(processed_context_buckets) == fused_rows(context_buckets)


def test_the_fused_references_give_the_same_bits():
    prompt = list(range(10, 40))
    params = SamplingParams(max_tokens=4, temperature=0, top_logprobs=3)
    fused_rows = []

    def counting_fused(raw, *arguments):
        fused_rows.append(len(raw))
        return fused_attention.reference(raw, *arguments)

    overrides = ["device=cpu", "spec=mtp", "model.dtype=bfloat16", "kernels=reference", "indexer.shortcut=false"]
    with Engine.from_overrides(overrides) as engine:
        [expected] = engine.generate([prompt], params)
        engine.flush_cache()
        for layer in attentions(engine._core.runner.model):
            layer.fusion = Fp8Fusion(counting_fused, layer.spec.heads)
        [found] = engine.generate([prompt], params)
    assert found == expected
    assert 1 < max(fused_rows) < len(prompt)
