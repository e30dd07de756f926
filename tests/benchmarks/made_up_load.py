"""Rounds of a rank alone for sampled requests whose caches hold random keys. No prompt is computed."""

from collections import defaultdict
from statistics import median

import pytest
import torch

from dsa_runtime.models.mlp import Moe
from dsa_runtime.parallel.collectives import Skipped
from dsa_runtime.scheduler.output import NewRequest
from tests.benchmarks.whole_rank.load import SAMPLED
from tests.tensors import index_cache, latent_cache

DISTINCT_PAGES = 1024  # a cache repeats them
ROUNDS = 7
COLLECTIVES = {"sum": "all-reduce", "gather": "all-gather", "sum_scatter": "reduce-scatter"}


def bytes_sent(method, ranks, argument):
    """By one rank, with a ring or any other algorithm that sends the least without the switch's help."""
    if method == "gather":
        return (ranks - 1) * argument.nbytes
    scattered = (ranks - 1) * argument.nbytes // ranks
    return 2 * scattered if method == "sum" else scattered


class MadeUpLoad:
    """Overwrites an engine's FP8 caches and its request table, so no real request may be running."""

    def __init__(self, core):
        self.core = core
        self.width = core.config.speculative.rows
        for entry in range(1, 1 + core.config.settings.scheduler.max_requests):
            request = NewRequest(entry, 1, [], **SAMPLED, top_k=0, min_p=0, seed=entry, top_logprobs=0)
            core.runner.table.admit(request)
        self._round(1, 64)  # the first one writes its own bytes to the caches
        kv_cache = core.runner.kv_cache
        with torch.device(core.runner.device):
            _repeat_into(kv_cache.latent.values(), latent_cache(DISTINCT_PAGES))
            _repeat_into(kv_cache.index.values(), index_cache(DISTINCT_PAGES))

    def seconds(self, requests, context):
        """Of a round, on the device's clock. Each has new random tokens."""
        self._round(requests, context)
        return median(self._round(requests, context) for _ in range(ROUNDS))

    def watch(self, requests, context):
        """One round's collectives as lists of bytes sent by kind, and the rows' choices in each call of the experts."""
        sent = defaultdict(list)
        choices = []
        compute = Moe.compute

        def note_choices(moe, rows):
            choices.append(rows.experts.clone())
            return compute(moe, rows)

        def noting(method):
            skipped = getattr(Skipped, method)

            def note_collective(group, argument):
                sent[COLLECTIVES[method]].append(bytes_sent(method, group.size, argument))
                return skipped(group, argument)

            return note_collective

        with pytest.MonkeyPatch.context() as patch, self.core.runner.uncaptured():
            patch.setattr(Moe, "compute", note_choices)
            for module in self.core.runner.model.modules():
                if isinstance(module, Moe):
                    patch.setattr(module, "exchange", None)  # `fused_moe` would keep its choices to itself
            for method in COLLECTIVES:
                patch.setattr(Skipped, method, noting(method))
            self._round(requests, context)
        return sent, choices

    def _round(self, requests, context):
        return self.core.executor.time_round(requests, context, self.width)


def _repeat_into(caches, pages):
    for cache in caches:
        for part in cache.split(len(pages)):
            part.copy_(pages[: len(part)].view_as(part))
