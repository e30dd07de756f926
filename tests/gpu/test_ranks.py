"""What one GPU can show of several: NCCL in a group of one, and ranks that share the card over gloo."""

import os
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from statistics import fmean

import pytest
import torch
import torch.distributed as dist

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.config import compose
from dsa_runtime.engine import ranks, worker
from dsa_runtime.engine.machine import Machine
from dsa_runtime.engine.setup import Setup
from dsa_runtime.parallel import groups
from dsa_runtime.parallel.collectives import Group
from tests.demo import held_out_prompts

pytestmark = pytest.mark.gpu

SMALL = "scheduler.max_requests=2", "cache.tokens=2048", "cache.dtype=fp8"
PARAMS = SamplingParams(max_tokens=40, temperature=0.8, seed=0, logprobs=True, prompt_logprobs=True, ignore_eos=True)
new_backend = groups.new_backend


def nccl_alone():
    """Every kind of collective, and the layer split's second stream."""
    setup = Setup(compose([*SMALL, "spec=tree"]))
    with Engine(setup) as engine:
        expected = engine.generate(prompts := held_out_prompts(engine, 2, 301), PARAMS)
    setup.layout = replace(setup.layout, layer_split=True)
    setup.execution = replace(setup.execution, variant=replace(setup.execution.variant, two_streams=False))
    backends = [new_backend(dist.HashStore(), 0, 1, setup.execution.device, timedelta(minutes=1), True) for _ in "123"]
    own = groups.Groups(*(Group(backend, 0, 1) for backend in backends))
    ranks.skipped_groups = lambda layout: own
    with Engine(setup) as engine:
        assert engine.generate(prompts, PARAMS) == expected
        stats = engine.stats()
    own.shut_down()
    print(backends[0].name(), stats["launches_per_round"], stats["streams"]["round"])


def test_a_round_with_nccl_captures_replays_and_shuts_down():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = sys.executable, "-c", "from tests.gpu.test_ranks import nccl_alone; nccl_alone()"
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout.split()[-3:]) == (0, ["nccl", "1.0", "2"]), run.stderr[-3000:]
    assert "NCCL" not in run.stderr, run.stderr[-3000:]


def over_gloo(store, rank, size, device, *rest):
    return new_backend(store, rank, size, torch.device("cpu"), *rest)


def main():
    """A worker's."""
    groups.new_backend = over_gloo
    worker.main()


@pytest.mark.parametrize("layout", ["tp=2 experts=whole", "cp=2 layer_split=true"])
def test_the_kernels_run_a_ranks_share(monkeypatch, layout):
    monkeypatch.setattr(groups, "new_backend", over_gloo)
    monkeypatch.setattr(ranks, "WORKER", "tests.gpu.test_ranks")
    monkeypatch.setattr(Machine, "for_each_of", lambda self, processes: self)
    overrides = *SMALL, "graphs.enabled=false", "spec=tree", "spec.rows=7"
    with Engine.from_overrides([*overrides, *(f"parallel.{word}" for word in layout.split())]) as engine:
        outputs = engine.generate(prompts := held_out_prompts(engine, 2, 301), PARAMS)
        assert engine.stats()["tokens_per_round"] > 1.5
    with Engine.from_overrides(overrides) as engine:
        scored = engine.generate([p + out.token_ids for p, out in zip(prompts, outputs, strict=True)], PARAMS)
    for found, expected in zip(outputs, scored, strict=True):
        errors = [
            abs(a - b) for a, b in zip(found.prompt_logprobs + found.logprobs, expected.prompt_logprobs, strict=True)
        ]
        assert fmean(errors[:300]) < 0.1 and fmean(errors[300:]) < 0.1  # FP8 roundings that went the other way
