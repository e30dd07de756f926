"""Where a step's time goes, by stage."""

import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from dsa_runtime.config.compose import parse
from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.preflight import Preflight, preflight
from dsa_runtime.errors import DsaError
from dsa_runtime.tools import charts
from dsa_runtime.tools.driver import Driver
from dsa_runtime.tools.output import Result, memory_table, table, to_json, versions
from dsa_runtime.tools.profile.nsight import REPORT, record_under_nsight
from dsa_runtime.tools.profile.record import record_cpu, record_gpu
from dsa_runtime.tools.profile.timeline import Timeline
from dsa_runtime.tools.profile.workload import Workload

TRACE, CHART = "profile.trace.json", "profile.svg"
FILES = TRACE, CHART, REPORT
CLOCKS = {
    "cupti": "GPU time, from CUPTI",
    "nsys": "GPU time, from Nsight Systems",
    "wall": "Wall time on a CPU, not GPU time",
}


def _with_room_for_a_step(checked: Preflight) -> Preflight:
    """A profile also runs a step outside its graphs' memory. A cache that takes all the rest must leave room for it."""
    settings = checked.config.settings
    if settings.cache.tokens is not None or not checked.config.execution.captured:
        return checked
    memory = checked.memory
    roomy = replace(memory, available=memory.available - memory.estimated["graphs"]).capacity
    if roomy.pages in (0, checked.capacity.pages):
        return checked
    return preflight(asdict(replace(settings, cache=replace(settings.cache, tokens=roomy.tokens))))


def _record_here(config: Mapping[Any, Any]) -> tuple[Timeline, dict[str, Any]]:
    checked = _with_room_for_a_step(preflight(config))
    workload = Workload(checked.config.settings.profile, checked.config, checked.capacity)
    with EngineCore(checked) as core:
        print(f"profile  {workload}: warming up", file=sys.stderr)
        workload.begin(Driver(core))
        print("profile  measuring, then tracing", file=sys.stderr)
        found = workload.report(workload.run(workload.steps))
        record = record_gpu if core.config.execution.device.type == "cuda" else record_cpu
        return record(workload), found


def profile(config: Mapping[Any, Any], nsys: bool, out: Path | None) -> Result:
    settings = parse(config)
    if nsys and (settings.device == "cpu" or not torch.cuda.device_count()):
        raise DsaError("--nsys profiles a GPU, and this would run on the CPU. Leave --nsys out.")
    if nsys and settings.parallel.processes > 1:
        raise DsaError("--nsys reads one rank's kernels. Add parallel.alone=true, or leave --nsys out.")
    timeline, found = record_under_nsight(settings, out) if nsys else _record_here(config)
    clock = "nsys" if nsys else "cupti"
    if timeline.streams is None and not nsys:
        clock = "wall"
    stages = timeline.stages()
    data: dict[str, Any] = found | {
        "versions": versions(),
        "clock": clock,
        "stages": stages,
        "total_us": sum(stage["us"] for stage in stages.values()),
        "kernels": sum(stage["kernels"] for stage in stages.values()),
        "graph_launches": timeline.graph_launches / timeline.steps,
        "other_launches": timeline.other_launches / timeline.steps,
        "streams": timeline.streams,
    }
    if out is not None:
        (out / TRACE).write_text(to_json({"traceEvents": timeline.trace_events(), "metadata": data["path"]}))
        axis = f"Microseconds in a step. {CLOCKS[clock]}: {data['path']['device']}"
        if "ranks" in data["path"]:
            axis += f"\nRanks: {data['path']['ranks']}"
        (out / CHART).write_text(charts.bars(list(stages), [stage["us"] for stage in stages.values()], axis), "utf-8")
    return Result(data, _text(data))


def _text(data: Mapping[str, Any]) -> str:
    on_gpu = data["clock"] != "wall"
    total = data["total_us"]
    columns = 4 if on_gpu else 3  # a CPU has no kernels to count
    stages = data["stages"] | {"Total": {"us": total, "kernels": data["kernels"]}}
    rows = [
        (name, f"{stage['us']:,.1f}", f"{stage['us'] / total:.1%}", f"{stage['kernels']:,.1f}")[:columns]
        for name, stage in stages.items()
    ]
    head = [(key, value) for key, value in data["path"].items() if key in ("model", "device", "spec", "ranks")]
    head.append(("workload", data["workload"]["text"]))
    watched = "on the host's clock, under Nsight Systems" if data["clock"] == "nsys" else "without the profiler"
    lines = [table(head, left=2), "", f"{CLOCKS[data['clock']]}. One step:", ""]
    lines += [table(rows, ["Stage", "\N{MICRO SIGN}s", "Share", "Kernels"][:columns]), ""]
    step = data["step_us"]
    lines.append(f"A step takes {step:,.1f} \N{MICRO SIGN}s {watched}; the total is {total / step:.1%} of that.")
    if on_gpu:
        counts = data["graph_launches"], data["other_launches"], data["streams"]
        lines.append("Graph launches: {:g}. Other launches: {:g}. Streams: {}.".format(*counts))
    return "\n".join([*lines, "", memory_table(data["memory"])])
