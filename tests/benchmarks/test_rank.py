"""One full-depth GLM-5.2 rank of eight, with random weights and no collectives. It needs an H200's memory."""

from statistics import fmean, median

import pytest

from dsa_runtime.config.settings import ProfileSettings
from dsa_runtime.models.indexer import Indexer
from dsa_runtime.models.mlp import Moe
from dsa_runtime.runner.memory_plan import plan_memory
from dsa_runtime.tools.profile.record import record_gpu
from dsa_runtime.tools.profile.workload import Workload
from tests.benchmarks.timing import ceilings
from tests.stepping import driven

pytestmark = pytest.mark.gpu

RANK = "model=glm-5.2", "model.weights=random", "parallel.tp=8", "parallel.alone=true", "cache.dtype=fp8"
LABEL = "rank 0 of 8 alone, collectives skipped, random weights"
STAGES_TITLE = "Microseconds by stage, under the profiler"
PROMPT_TOKENS = 8192
CELLS = (1, 32768), (16, 2176), (64, 2176)  # requests and context. The shorter one is just past the shortcut


def touched_experts(workload):
    """For each MoE layer, the routed experts that one step chooses."""
    counts, runner = {}, workload.driver.core.runner

    def count(moe, arguments):
        counts[moe] = len(moe.router(arguments[0], moe.gate, moe.correction, moe.rule, 0, False)[0].unique())

    hooks = [moe.register_forward_pre_hook(count) for moe in runner.model.modules() if isinstance(moe, Moe)]
    with runner.round.uncaptured():
        workload.run(1)
    for hook in hooks:
        hook.remove()
    return counts


def touched_by_independent_rows(rows, moe):
    return moe.experts * (1 - (1 - moe.experts_per_token / moe.experts) ** rows)


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def weight_bytes(workload, touched):
    """By stage, each weight that a step uses, once."""
    shapes, runner = workload.config.shapes, workload.driver.core.runner
    used_experts = idle_experts = 0
    for moe, count in touched.items():
        idle = (shapes.moe.experts - count) * nbytes(stack[0] for stack in moe.stacks if stack is not None)
        idle_experts += idle
        used_experts += nbytes([moe.gate, *moe.stacks]) - idle
    prologues = [module.prologue for module in runner.model.modules() if isinstance(module, Indexer)]
    weights = {
        "prologue": sum(nbytes([*prologue.query.matrix, prologue.key_gates]) for prologue in prologues),
        "MoE": used_experts,
        "accept": runner.model.head.weight.nbytes,
    }
    unread = idle_experts + runner.model.embedding.weight.nbytes
    return weights | {"dense GEMMs": runner.ledger.bytes["weights"] - unread - sum(weights.values())}


def decode_floors(workload, touched):
    """By stage, the microseconds to read its weights and each selected or scored key. Activations count for nothing."""
    token = plan_memory(workload.config).per_token
    context = workload.context - workload.new_tokens
    sizes = weight_bytes(workload, touched) | {
        "select": workload.batch * token["index cache"] * context,
        "attend": workload.batch * token["latent cache"] * min(workload.config.shapes.indexer.top_k, context),
    }
    return {stage: ceilings().microseconds(size) for stage, size in sizes.items()}


def prefill_floors(workload):
    """By stage, the microseconds of its matrix operations. A byte of weights counts as one FP8 value."""
    config, rows = workload.config, workload.context - workload.new_tokens
    mla, indexer = config.shapes.mla, config.shapes.indexer
    layers = config.shapes.layer_specs
    moes = [module for module in workload.driver.core.runner.model.modules() if isinstance(module, Moe)]
    of_one_row = weight_bytes(workload, dict.fromkeys(moes, config.shapes.moe.experts_per_token))
    fp8 = {stage: 2 * rows * size for stage, size in of_one_row.items() if stage != "accept"}
    scored_keys = sum(range(indexer.top_k, rows)) * sum(layer.indexer is not None for layer in layers)
    fp8["select"] = 2 * scored_keys * indexer.heads * indexer.dim
    floors = {stage: ceilings().microseconds(0, fp8=operations) for stage, operations in fp8.items()}

    attended_keys = sum(min(row, indexer.top_k) for row in range(rows)) * len(layers)
    heads = mla.heads // config.settings.parallel.tp
    return floors | {"attend": ceilings().microseconds(0, bf16=2 * attended_keys * heads * (2 * mla.latent + mla.rope))}


def measure(engine, phase, batch, context, steps):
    workload = Workload(ProfileSettings(phase, batch, context, 2 * steps), engine.core.config, engine.core.capacity)
    workload.begin(engine)
    workload.steps = min(steps, 5)
    return workload, median(workload.run(steps) for _ in range(3 if phase == "decode" else 1))


def report_stages(report, name, workload, floors):
    stages = record_gpu(workload).stages()
    times = {stage: f"{found['us']:,.0f}" for stage, found in stages.items() if stage != "collectives"}
    least = {stage: f"{floors[stage]:,.0f}" if stage in floors else "" for stage in times}
    kernels = sum(found["kernels"] for found in stages.values())
    report(STAGES_TITLE, {"Work": name} | times | {"Kernels": f"{kernels:,.0f}"})
    report(STAGES_TITLE, {"Work": "its floor"} | least | {"Kernels": ""})


def test_the_stages_beside_their_floors(report):
    limits = "scheduler.max_requests=64", f"cache.tokens={max(requests * context for requests, context in CELLS)}"
    with driven([*RANK, *limits, "spec=none"]) as engine:
        for requests, context in CELLS:
            workload, seconds = measure(engine, "decode", requests, context, 10)
            touched = touched_experts(workload)
            balanced = touched_by_independent_rows(requests, workload.config.shapes.moe)
            assert fmean(touched.values()) > 0.9 * balanced, "routing is not balanced"
            floors = decode_floors(workload, touched)

            name = f"{requests} at {context // 1024}K"
            floor = sum(floors.values()) / 1e6
            row = {"Requests": name, "Step, ms": f"{seconds * 1e3:.2f}", "Floor, ms": f"{floor * 1e3:.2f}"}
            row["Times the floor"] = f"{seconds / floor:.2f}"
            row["Experts touched (if balanced)"] = f"{fmean(touched.values()):.0f} ({balanced:.0f})"
            report(f"A step: {LABEL}; {ceilings().bytes / 1e12:.2f} TB/s", row)
            report_stages(report, f"A step, {name}", workload, floors)
            engine.abort(workload.collectors)

        workload, _ = measure(engine, "prefill", 1, PROMPT_TOKENS + 1, 1)
        report_stages(report, f"A prompt of {PROMPT_TOKENS // 1024}K", workload, prefill_floors(workload))
