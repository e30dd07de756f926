"""After start-up, no step needs a variant of a kernel that has not been launched yet."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.config.compose import compose, parse
from dsa_runtime.engine.preflight import configure_rank
from dsa_runtime.kernels import launch
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.runner.build import build_model
from dsa_runtime.runner.capacity import wanted_capacity
from dsa_runtime.weights.random_tensors import RandomTensors
from tests.cache.families import assert_same, family  # noqa: F401
from tests.marks import slow
from tests.speculation.test_mixed_round import arrivals, pad, poison  # noqa: F401

RANK = "model.layers=9 cache.dtype=fp8 parallel.tp=8 parallel.alone=true cache.tokens=1100000"
SMALL = "model.layers=8 parallel.tp=8 parallel.alone=true cache.tokens=20000 scheduler.max_requests=4"


@pytest.mark.parametrize(
    ("steps", "overrides"),
    [
        (60, f"model=glm-5.2 spec=mtp {SMALL} scheduler.chunk_tokens=600"),
        slow(500, f"model=glm-5.2 spec=mtp {RANK}"),
        slow(500, f"model=glm-5.2 spec=none {RANK} deterministic=true"),
        slow(500, f"model=glm-5.2-nvfp4 spec=mtp {RANK}"),
        slow(500, f"model=glm-5.3-flash spec=mtp {RANK}"),
        slow(500, f"model=deepseek-v3.2 spec=tree {RANK}"),
        slow(500, "model=glm-5.2 spec=none model.layers=4 parallel.dp=8 parallel.alone=true cache.tokens=500000"),
        slow(300, f"model=glm-5.2 spec=none {RANK} parallel.tp=1 parallel.cp=8 cache.tokens=300000"),
        slow(300, f"model=glm-5.2 spec=none {RANK} parallel.tp=1 parallel.cp=8 parallel.layer_split=true"),
        slow(300, f"model=glm-5.2 spec=mtp {RANK} parallel.tp=2 parallel.cp=4"),
        slow(500, "model=demo spec=dspark cache.tokens=16384"),
    ],
)
def test_random_steps_on_a_dry_hopper_need_no_other_variant(steps, overrides):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.late_variants", str(steps), *overrides.split()]
    run = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    variants = json.loads(run.stdout)
    assert variants["late"] == {} and variants["warm"] > 20


@pytest.mark.parametrize("model", ["flash mtp", slow("glm dspark")])
def test_start_ups_made_up_work_writes_to_no_cache_and_changes_no_output(family, pad, model):  # noqa: F811
    overrides, text = family(model)
    overrides = [*overrides, "cache.tokens=512", "scheduler.chunk_tokens=20", "spec.steps=1", "spec.rows=null"]
    with Engine.from_overrides(overrides) as engine:
        expected = arrivals(engine, text)
    pad()
    with Engine.from_overrides(overrides) as engine:
        runner = engine._core.runner
        caches = poison(engine)
        with runner.model.abridged():
            for region in runner.regions:
                region.run_every_bucket()
        runner._warm_up()
        assert all(cache.isnan().all() for cache in caches)
        for found, wanted in zip(arrivals(engine, text), expected, strict=True):
            assert_same(found, wanted)


def test_an_abridged_model_keeps_one_layer_of_each_kind():
    overrides = "model=glm-5.2", "model.weights=random", "gpu=h200", "parallel.tp=8", "spec=none"
    config = configure_rank(parse(compose(overrides), planning=True), rank=0)
    ledger = Ledger(torch.device("meta"))
    tensors = RandomTensors(config.shapes, ledger.device)
    _, model = build_model(config, wanted_capacity(config), Groups.skipped(config.layout), ledger, tensors, {})
    with model.abridged():  # dense with an indexer, experts without one, and experts with one
        assert [layer.attention.layer for layer in model.layers] == [0, 3, 6]
    assert len(model.layers) == 78


def test_a_variant_that_is_first_launched_after_start_up_is_counted_once(monkeypatch):
    monkeypatch.setattr(launch, "launched_variants", variants := set())
    monkeypatch.setattr("dsa_runtime.kernels.variants.launched_variants", variants)
    kernel = {(1,): lambda first, *, BLOCK, **_: f"compiled for {BLOCK}"}
    with Engine.from_overrides(["device=cpu", "spec=none"]) as engine:
        engine.generate(["x"], SamplingParams(max_tokens=1))
        assert engine.stats()["late_compilations"] == 0
        for block in (16, 32, 16):
            launch.launch(kernel, (1,), engine._core.runner.table.lengths, BLOCK=block)
        assert engine.stats()["late_compilations"] == 2
