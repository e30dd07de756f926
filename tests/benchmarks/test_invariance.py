"""What deterministic=true costs one full-depth GLM-5.2 rank of eight. It needs an H200's memory."""

import pytest

from tests.benchmarks.test_rank import LABEL, RANK, measure
from tests.stepping import driven

pytestmark = pytest.mark.gpu

CELLS = {
    "none": [("decode", 1, 32768, 10), ("decode", 16, 8192, 10), ("decode", 64, 2048, 10), ("prefill", 1, 8192, 1)],
    "mtp": [("decode", 1, 32768, 10)],
}
TARGET = 0.25  # for decoding


def seconds(spec, deterministic):
    limits = f"spec={spec}", "scheduler.max_requests=64", f"cache.tokens={16 * 8192}"
    with driven([*RANK, *limits, f"deterministic={deterministic}"]) as engine:
        for cell in CELLS[spec]:
            workload, found = measure(engine, *cell)
            engine.abort(workload.collectors)
            yield found


@pytest.mark.parametrize("spec", CELLS)
def test_the_cost_of_fixed_orders(tabulate, spec):
    times = list(seconds(spec, False)), list(seconds(spec, True))
    for (phase, batch, context, _), usual, fixed in zip(CELLS[spec], *times, strict=True):
        cost, row = fixed / usual - 1, {"Work": f"{phase}, {batch} at {context // 1024}K, spec={spec}"}
        row |= {"Step, ms": f"{usual * 1e3:.2f}", "Deterministic, ms": f"{fixed * 1e3:.2f}", "Cost": f"{cost:.0%}"}
        row["Target"] = (f"{TARGET:.0%}" + " (missed)" * (cost > TARGET)) * (phase == "decode")
        tabulate(f"deterministic=true: {LABEL}", row)
