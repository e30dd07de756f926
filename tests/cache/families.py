"""Each family of models with each drafter, for tests of caches that leave the device."""

from functools import cache

import pytest
import torch

from dsa_runtime import SamplingParams
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.files import DEMO
from tests.checkpoints import random_prompts
from tests.flash.checkpoint import write_flash
from tests.speculation.dspark import write_drafter

PARAMS = SamplingParams(max_tokens=12, temperature=0.7, seed=1, logprobs=True, ignore_eos=True)
COMMON = "device=cpu", "model.dtype=float32", "scheduler.max_requests=2", "scheduler.chunk_tokens=100"
SOURCE = "".join(
    f"def item_{n}(self, value):\n    self.items.append(value + {n})\n    return self\n\n" for n in range(40)
)


@pytest.fixture(scope="session")
def family(checkpoint, tmp_path_factory):
    """family(name) gives a model's overrides, and a prompt of 200 tokens.

    The embedded model is a GLM-5.2 whose drafts are often right, so only its rounds show a drafter's wrong cache.
    """

    @cache
    def make(name):
        model, spec, *more = name.split()
        overrides = [*COMMON, f"spec={spec}", *more]
        if spec == "dspark":
            overrides.append("spec.rows=4")  # widths that follow the clock would change the rounds
        if model == "embedded":
            return overrides, Tokenizer(DEMO).encode(SOURCE)[:200]
        written = flash() if model == "flash" else checkpoint(model, False, True)
        if spec == "dspark":
            overrides.append(f"spec.path='{write_drafter(tmp_path_factory.mktemp('drafter'), written.oracle).folder}'")
        return [*overrides, f"model.path='{written.folder}'"], random_prompts(200)[0]

    flash = cache(lambda: write_flash(tmp_path_factory.mktemp("flash")))
    return make


def assert_same(found, wanted):
    assert (found.token_ids, found.rounds) == (wanted.token_ids, wanted.rounds)
    assert found.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)


def empty_the_device(core):
    """Evict all that the device has cached. Rank 0's memory is then filled with NaN, so that none of it can be used."""
    cache = core.scheduler.cache
    for component in cache.components.values():
        component.allocator.release(cache.tree.take(component, component.allocator.capacity))
    kv_cache = core.runner.kv_cache
    for tensor in (*kv_cache.paged(), *(state.snapshots for state in kv_cache.states())):
        tensor.view(torch.uint8).fill_(0xFF)


def held_units(core):
    report = core.stats()["prefix_cache"]
    return sum(pool["held"] for tier in (report, report["host"]) for pool in tier["components"].values())
