"""A full-depth GLM-5.2 rank alone, under `parallel.dp=8` and under `parallel.tp=8`. It needs an H200's memory."""

from statistics import fmean

import pytest
import torch

from dsa_runtime.config.compose import compose
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.memory.sizing import COLLECTIVE_BYTES
from dsa_runtime.tools.plan import plan
from tests.benchmarks.made_up_load import MadeUpLoad
from tests.benchmarks.test_rank import measure, touched_by_independent_rows
from tests.stepping import driven

pytestmark = pytest.mark.gpu

K = 1024
GPUS = 8
MODEL = "model=glm-5.2", "cache.dtype=fp8"
ALONE = "model.weights=random", "parallel.alone=true"
# By context, the requests on all GPUs. The most that a layout holds is added.
LOADS = {32 * K: (8, 16, 24, 64), 8 * K: (8, 32, 64, 96, 192)}
ROUNDS_TITLE = "Rounds of rank 0 of 8 alone: sampled, collectives skipped, random weights and keys"
MEMORY_TITLE = "What `plan` promises for a GPU, and what a rank alone allocated"


def promised(layout):
    """For real ranks with default settings, so with room for the collectives."""
    return plan(compose([*MODEL, "gpu=h200", layout])).data


def routed_rows(chosen, moe):
    """One call's choices of routed experts, without the padding's."""
    routed = chosen[:, : moe.experts_per_token]
    return routed[(routed >= 0).all(1)]


def time_rounds(core, layout, report):
    """For each load it returns the rows at the experts, and the experts touched, as shares of eight real ranks'."""
    load = MadeUpLoad(core)
    groups = core.config.layout.dp
    moe = core.config.shapes.moe
    shares = []
    for context, totals in LOADS.items():
        most = groups * min(core.capacity.tokens // context, core.config.settings.scheduler.max_requests)
        for total in [*(total for total in totals if total < most), most]:
            seconds = load.seconds(total // groups, context)
            sent, choices = load.watch(total // groups, context)
            calls = [routed_rows(chosen, moe) for chosen in choices]
            rows = max(map(len, calls))  # the drafter's calls have fewer
            touched = fmean(len(call.unique()) for call in calls if len(call) == rows)
            balanced = touched_by_independent_rows(total * load.width, moe)
            shares.append((rows / (total * load.width), touched / balanced))
            row = {
                "Layout": layout,
                "Requests on all GPUs": f"{total} at {context // K}K",
                "Round, ms": f"{seconds * 1e3:.1f}",
                "Tokens/s for each GPU, at one a round": f"{total / seconds / GPUS:,.0f}",
                "Rows at the experts": f"{rows:,}",
                "Experts touched (if balanced)": f"{touched:.0f} ({balanced:.0f})",
                "Collectives left out": ", ".join(f"{len(sizes)} {kind}" for kind, sizes in sent.items()),
                "MB that a GPU would send": f"{sum(map(sum, sent.values())) / 1e6:,.0f}",
            }
            report(ROUNDS_TITLE, row)
    return shares


def test_a_data_parallel_rank(report):
    """Its settings are the defaults, so it captures the graphs that `plan` counts."""
    promise = promised("parallel.dp=8")
    tokens = promise["max_tokens"] // GPUS
    with driven([*MODEL, *ALONE, "parallel.dp=8", f"cache.tokens={tokens}"]) as driver:
        core = driver.core
        caches = core.runner.kv_cache.paged()
        allocated = min(len(cache) - 1 for cache in caches) * PAGE  # page 0 is reserved
        cache_bytes = sum(cache.nbytes for cache in caches)
        spare_bytes = torch.cuda.mem_get_info()[0]
        row = {
            "Tokens promised": f"{tokens:,}",
            "Tokens allocated": f"{allocated:,}",
            "Caches, GiB": f"{cache_bytes / 2**30:.1f}",
            "Free after capture, GiB": f"{spare_bytes / 2**30:.1f}",
            "Requests of 32K on all GPUs": GPUS * (allocated // promise["context"]),
        }
        report(MEMORY_TITLE, row)
        shares = time_rounds(core, "dp=8", report)
        _, seconds = measure(driver, "prefill", 1, 8 * K, 1)
        row = {"First token, ms": f"{seconds * 1e3:,.0f}", "Tokens/s for each GPU": f"{8 * K / seconds:,.0f}"}
        report("A prompt of 8K in each of the eight groups", row)

    assert allocated == tokens and cache_bytes >= tokens * promise["bytes_per_token"]
    assert GPUS * (allocated // promise["context"]) == promise["concurrent_requests"]
    assert promise["concurrent_requests"] >= 4 * promised("parallel.tp=8")["concurrent_requests"]
    assert spare_bytes >= COLLECTIVE_BYTES
    assert all(rows == 1 and experts > 0.9 for rows, experts in shares)


def test_a_tensor_parallel_rank(report):
    """It may run as many requests as its cache holds. It computes no prompt, so small chunks spare it their graphs."""
    tokens = promised("parallel.tp=8")["max_tokens"]
    limits = f"cache.tokens={tokens}", f"scheduler.max_requests={tokens // min(LOADS)}", "scheduler.chunk_tokens=32"
    with driven([*MODEL, *ALONE, "parallel.tp=8", *limits]) as driver:
        shares = time_rounds(driver.core, "tp=8", report)
    assert all(rows == 1 and experts > 0.9 for rows, experts in shares)
