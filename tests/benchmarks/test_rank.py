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
# Requests, context, and the most times its floor that a step should take.
CELLS = {"none": [(1, 32768, 2), (64, 8192, 2)], "mtp": [(1, 32768, None)]}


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


def floor_bytes(workload, touched):
    """By stage, each weight that a step uses and each selected or scored key, once. Activations count for nothing."""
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
    weights["dense GEMMs"] = runner.ledger.bytes["weights"] - unread - sum(weights.values())

    token = plan_memory(workload.config).per_token
    return weights | {
        "select": workload.batch * token["index cache"] * (workload.context - workload.new_tokens),
        "attend": workload.batch * token["latent cache"] * shapes.indexer.top_k,
    }


def measure(engine, phase, batch, context, steps):
    workload = Workload(ProfileSettings(phase, batch, context, 2 * steps), engine.core.config, engine.core.capacity)
    workload.begin(engine)
    workload.steps = min(steps, 5)
    return workload, median(workload.run(steps) for _ in range(3 if phase == "decode" else 1))


@pytest.mark.parametrize("spec", CELLS)
def test_a_rank_of_eight(report, spec):
    bandwidth, requests = ceilings().bytes, max(batch for batch, _, _ in CELLS[spec])
    limits = f"scheduler.max_requests={requests}", f"cache.tokens={max(b * c for b, c, _ in CELLS[spec])}"
    with driven([*RANK, *limits, f"spec={spec}"]) as engine:

        def by_stage(name, workload, floors=None):
            stages = record_gpu(workload).stages()
            row = {stage: f"{found['us']:,.0f}" for stage, found in stages.items() if stage != "collectives"}
            row["Kernels"] = f"{sum(found['kernels'] for found in stages.values()):,.0f}"
            report(STAGES_TITLE, {"Workload": name} | row)
            if floors:
                least = {stage: f"{size / bandwidth * 1e6:,.0f}" for stage, size in floors.items()}
                report(STAGES_TITLE, {"Workload": "its floor"} | dict.fromkeys(row, "") | least)

        for batch, context, target in CELLS[spec]:
            workload, seconds = measure(engine, "decode", batch, context, 10)
            name = f"{batch} at {context // 1024}K" + f", {engine.core.config.speculative}" * (spec != "none")
            row = {"Requests": name, "Step, ms": f"{seconds * 1e3:.2f}"}
            floors = None
            if target:
                touched = touched_experts(workload)
                floors = floor_bytes(workload, touched)
                least = sum(floors.values())
                row |= {"Experts touched": f"{fmean(touched.values()):.0f}", "GB to read": f"{least / 1e9:.1f}"}
                balanced = touched_by_independent_rows(batch, workload.config.shapes.moe)
                assert fmean(touched.values()) > 0.9 * balanced, "routing is not balanced"
                row |= {"Floor, ms": f"{least / bandwidth * 1e3:.2f}"}
                row |= {
                    "Times the floor": f"{seconds * bandwidth / least:.2f}",
                    "Target": f"{target}" + " (missed)" * (seconds * bandwidth > target * least),
                }
            report(f"Decode: {LABEL}; {bandwidth / 1e12:.2f} TB/s" if target else f"A round: {LABEL}", row)
            by_stage(name, workload, floors)
            engine.abort(workload.collectors)
        if spec == "none":
            workload, seconds = measure(engine, "prefill", 1, 32768, 1)
            report(
                f"Prefill: {LABEL}",
                {"Prompt": "32K", "Seconds": f"{seconds:.2f}", "Tokens/s": f"{32767 / seconds:,.0f}"},
            )
            # A trace of the whole prompt would take minutes to read.
            by_stage("prefill of 4K", measure(engine, "prefill", 1, 4097, 1)[0])
