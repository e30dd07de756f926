"""Does the engine gain what the chain predicts? Both are timed on the CUDA kernels and on the Triton ones."""

from functools import partial

import pytest
import torch

from dsa_runtime.kernels.backend import Backend
from dsa_runtime.ops.registry import Op
from dsa_runtime.tools.profile.record import record_gpu
from tests.benchmarks.checks import checked_attend, checked_prologue, checked_select
from tests.benchmarks.test_rank import LABEL, RANK, measure
from tests.benchmarks.timing import best_seconds
from tests.benchmarks.workload import GLM, Ours, Workload, chain
from tests.stepping import driven

pytestmark = pytest.mark.gpu

LAYERS, CONTEXT, BATCHES = 7, 32768, (1, 8)
DSA_OPS = "prologue", "prologue_keys", "select", "attend"


def chain_seconds(requests):
    """Of the model's first layers, over enough copies of them that L2 is cold."""
    copies, owners = 8, tuple(GLM.cached_layers.values())[:LAYERS]
    with torch.device("cuda"):
        work = Workload(requests, 1, CONTEXT, copies * sum(owners))
        side = Ours(work)
        caches = work.latent_caches(copies * LAYERS)
        selection = checked_select(side, *checked_prologue(side))
        checked_attend(side, caches[0], selection)
        return best_seconds(partial(chain, side, caches, copies * owners)) / copies


def microseconds():
    """For each batch: the chain, the step, and the step's parts under the profiler."""
    limits = f"cache.tokens={BATCHES[-1] * CONTEXT}", f"scheduler.max_requests={BATCHES[-1]}"
    chains = [chain_seconds(requests) for requests in BATCHES]
    with driven([*RANK, f"model.layers={LAYERS}", "spec=none", *limits]) as engine:
        for requests, alone in zip(BATCHES, chains, strict=True):
            workload, seconds = measure(engine, "decode", requests, CONTEXT, 30)
            stages = {name: stage["us"] for name, stage in record_gpu(workload).stages().items()}
            del stages["idle"]  # the profiler causes it
            parts = {name: stages.pop(name) for name in ("prologue", "select", "attend")}
            yield {"Chain": alone * 1e6, "Step": seconds * 1e6} | parts | {"the rest": sum(stages.values())}
            engine.abort(workload.collectors)


def test_the_step_gains_what_the_chain_predicts(tabulate, triton_alone, monkeypatch):
    cuda = list(microseconds())
    triton_alone()
    pick = Op.pick

    def hopper_but_for_dsa(op, backend, invariant=False):
        changes = op.name in DSA_OPS or backend is Backend.REFERENCE
        return pick(op, backend if changes else Backend.HOPPER, invariant)

    monkeypatch.setattr(Op, "pick", hopper_but_for_dsa)
    gains = []
    for requests, fast, slow in zip(BATCHES, cuda, list(microseconds()), strict=True):
        gains.append(gain := {part: slow[part] - fast[part] for part in fast})
        for kernels, times in {"Triton": slow, "CUDA": fast, "gain": gain}.items():
            row = {"Requests": requests, "DSA kernels": kernels} | {part: f"{us:,.0f}" for part, us in times.items()}
            tabulate(f"Microseconds at 32K, with {LAYERS} layers and no drafter: {LABEL}", row)
    assert all(gain["Step"] > 0.8 * gain["Chain"] > 0 for gain in gains)
