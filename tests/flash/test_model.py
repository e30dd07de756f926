import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from dsa_runtime import DsaError, SamplingParams
from tests.checkpoints import edit_json, quantize_shards, random_prompts
from tests.models.test_against_transformers import distances

SCORED = SamplingParams(max_tokens=9, logprobs=True, prompt_logprobs=True)


@pytest.mark.parametrize(
    "overrides",
    [
        "spec=none",
        "spec=none indexer.fused=false scheduler.max_requests=1 scheduler.chunk_tokens=7",
        "spec=none cache.tokens=192 scheduler.chunk_tokens=33",
        "spec=mtp cache.tokens=192 indexer.hadamard=true",
        "spec=mtp parallel.tp=2",
    ],
)
def test_against_transformers(flash, overrides):
    """Every length mod 4, below and well past index_topk."""
    prompts = random_prompts(57, 58, 59, 1, 88, 14)
    with flash.engine("device=cpu", *overrides.split()) as engine:
        pools = engine._core.runner.kv_cache
        for tensor in (*pools.latent.values(), *pools.index.values(), *(state.live for state in pools.states())):
            tensor.fill_(torch.nan)
        for prompt, output in zip(prompts, engine.generate(prompts, SCORED), strict=True):
            assert distances(flash, prompt, output).max() < 1e-3
        assert bool(engine.stats()["preemptions"]) == ("192" in overrides)


def test_an_fp8_checkpoint(flash, tmp_path):
    """As in the published one, the recurrent layers, the indexer and kv_b_proj stay plain."""
    folder, meant = shutil.copytree(flash.folder, tmp_path / "fp8"), tmp_path / "dequantized"
    plain = "gate.weight", "indexer", "kv_b_proj", "layers.0.self_attn", "layers.2.self_attn", "hc_", "eh_proj"
    weights, [prompt] = quantize_shards(folder, plain), random_prompts(50)
    meant.mkdir()
    shutil.copy(flash.folder / "config.json", meant)
    save_file(
        {name: tensor for name, tensor in weights.items() if "layers.4." not in name}, meant / "model.safetensors"
    )
    quantized = replace(flash, folder=folder, oracle=type(flash.oracle).from_pretrained(meant).eval())
    with quantized.engine() as engine:
        [output] = engine.generate([prompt], SCORED)
    assert distances(quantized, prompt, output).max() < 1e-3 < distances(flash, prompt, output).max()


def edited(flash, folder, **changes):
    shutil.copytree(flash.folder, folder, dirs_exist_ok=True)
    edit_json(
        folder / "config.json", text_config=json.loads((folder / "config.json").read_text())["text_config"] | changes
    )
    return f"model.path={folder}"


def test_the_checkpoint_reaches_its_clamp(flash, tmp_path):
    [prompt] = random_prompts(10)
    with flash.engine(edited(flash, tmp_path, swiglu_limit=10.0)) as engine:
        assert distances(flash, prompt, engine.generate([prompt], SCORED)[0]).max() > 0.05


@pytest.mark.parametrize("overrides", ["cache.dtype=fp8 indexer.quant=ue8m0", "model.dtype=bfloat16"])
def test_lower_precision_stays_close(flash, overrides):
    [prompt] = random_prompts(40)
    with flash.engine(*overrides.split()) as engine:
        assert 1e-5 < distances(flash, prompt, engine.generate([prompt], SCORED)[0]).median() < 0.06


def test_the_shortcut_is_bit_identical_up_to_the_open_pools_end(flash, monkeypatch):
    prompts, params, outputs = random_prompts(19, 20, 14), SamplingParams(max_tokens=1, prompt_logprobs=True), []
    for shortcut in ("false", "true"):
        with flash.engine(
            f"indexer.shortcut={shortcut}", "indexer.quant=fp8", "spec=none", "cache.prefix=false"
        ) as engine:
            indexer, scored = engine._core.runner.model.layers[1].attention.indexer, []
            select = indexer.select
            monkeypatch.setattr(indexer, "select", lambda *a, f=select, seen=scored: seen.append(len(a[0])) or f(*a))
            outputs.append([*(engine.generate([p], params) for p in prompts[:2]), engine.generate(prompts[2:], SCORED)])
    assert outputs[0] == outputs[1]
    # The padded round beside the prompt of 20 tokens, that prompt, and the rounds that see 20 to 22 tokens.
    assert scored == [1, 23, 1, 1, 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"index_kpool_always_select_tail": False}, "always_select_tail is false"),
        ({"index_kpool": 3}, "index_kpool must divide"),
        ({"qk_rope_head_dim": 8}, r"text_config\.qk_rope_head_dim must be"),
        ({"linear_attn_config": {"gate_lower_bound": None}}, "an unbounded one is not supported"),
        ({"hc_mult": None}, r"lacks text_config\.hc_mult"),
        ({"linear_attn_config": {"num_heads": 2}}, r"language_model\.layers\.0\.self_attn\.q_proj.* has shape"),
    ],
)
def test_a_config_that_does_not_hold(flash, tmp_path, change, cause):
    with pytest.raises(DsaError, match=cause):
        flash.engine(edited(flash, tmp_path, **change))


def test_the_tools_cover_it(flash, run_json, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    model = (
        f"model.path={flash.folder}",
        "device=cpu",
        "cache.tokens=256",
        "cache.checkpoint_dtype=int8",
        "scheduler.max_requests=2",
    )
    checks = {check["name"]: check["status"] for check in run_json("doctor", *model)[1]["checks"]}
    assert "fail" not in checks.values() and checks["generation"] == checks["slot 0, layers"] == "pass"
    profiled, planned = (
        run_json("profile", *model, "profile.steps=1", "profile.context=60")[1],
        run_json("plan", *model)[1],
    )
    assert all(profiled["stages"][stage]["us"] > 0 for stage in ("recurrence", "prologue", "select", "attend"))
    exact = planned["bytes_per_rank"].keys() - planned["estimates"]
    assert {"recurrent state", "state checkpoints", "speculative records"} < exact
    assert all(planned["bytes_per_rank"][owner] == profiled["memory"]["steady"]["owners"][owner] for owner in exact)
    assert planned["checkpoint_bytes"] == sum(t.nbytes for name, t in flash.weights.items() if "visual" not in name)


def test_the_published_shapes(run_json):
    shapes = "model=glm-5.3-flash", "gpu=h200", "parallel.tp=8", "scheduler.max_requests=1"
    assert run_json("plan", *shapes, "spec=none")[1]["bytes_per_token"] == 11 * (1024 + 33)
    owners = run_json("plan", *shapes, "spec.steps=5")[1]["bytes_per_rank"]
    snapshots = 6 * 34 * 4 * 2**20 // 8
    assert 0 < 15 * owners["speculative records"] < snapshots
