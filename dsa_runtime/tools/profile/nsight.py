"""Runs a workload under Nsight Systems, in a process of its own, and reads the report."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from dsa_runtime.config.settings import Settings
from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.errors import DsaError
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.tools.driver import Driver
from dsa_runtime.tools.profile.timeline import Range, Span, Timeline, open_at
from dsa_runtime.tools.profile.workload import Workload

REPORT = "profile.nsys-rep"
MEASURED = "measured"  # the range around the steps that count
OPTIONS = ["--trace=cuda,nvtx", "--cuda-graph-trace=node", "--sample=none", "--cpuctxsw=none", "--export=sqlite"]
RANGES = """SELECT coalesce(range.text, name.value), range.start, range.end
FROM NVTX_EVENTS range LEFT JOIN StringIds name ON name.id = range.textId WHERE range.end IS NOT NULL"""
KERNELS = """SELECT name.value, kernel.start, kernel.end, kernel.streamId, kernel.correlationId, kernel.graphNodeId
FROM CUPTI_ACTIVITY_KIND_KERNEL kernel JOIN StringIds name ON name.id = kernel.shortName
WHERE kernel.start BETWEEN ? AND ?"""
# A replayed kernel names a node of the instantiated graph, which names the node that was captured inside a range.
NODES = """SELECT copy.graphNodeId, original.start FROM CUDA_GRAPH_NODE_EVENTS copy
JOIN CUDA_GRAPH_NODE_EVENTS original ON original.graphNodeId = copy.originalGraphNodeId"""
CALLS = "SELECT correlationId, start FROM CUPTI_ACTIVITY_KIND_RUNTIME"


class _Kernel(NamedTuple):
    """A result of the query KERNELS."""

    name: str
    start: int
    end: int
    stream: int
    call: int  # the id of the CUDA call that launched it, or its graph
    node: int | None  # in a graph


def record_under_nsight(settings: Settings, out: Path | None) -> tuple[Timeline, dict[str, Any]]:
    """Run this module under nsys. Returns the timeline, and the workload's summary that `_run` gave in that process."""
    if (nsys := shutil.which("nsys")) is None:
        raise DsaError("--nsys needs Nsight Systems, and there is no nsys on PATH. Install it, or leave --nsys out.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "settings.json").write_text(json.dumps(asdict(settings)))
        command = [nsys, "profile", *OPTIONS, "-o", str(folder / "profile"), sys.executable, "-P", "-m", __name__, name]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
        summary_file = folder / "summary.json"
        database = folder / "profile.sqlite"
        summary = json.loads(summary_file.read_text()) if summary_file.exists() else None
        if summary is not None and "error" in summary:
            raise DsaError(summary["error"])
        if summary is None or not database.exists():
            raise DsaError(
                f"Nsight Systems ended with status {done.returncode} and no report. {done.stdout[-400:].strip()}"
            )
        if out is not None:
            shutil.move(folder / REPORT, out / REPORT)
        drafts = summary.pop("drafts")
        return read_report(database, summary["workload"]["steps"], drafts), summary


def read_report(path: Path, steps: int, drafts: bool) -> Timeline:
    """The measured steps of a report that nsys has exported to SQLite. Its times are nanoseconds."""
    with closing(sqlite3.connect(path)) as report:
        tables = {name for [name] in report.execute("SELECT name FROM sqlite_master")}
        if "CUPTI_ACTIVITY_KIND_KERNEL" not in tables:
            raise DsaError("Nsight Systems recorded no kernel. Check that its version supports this driver.")
        ranges = [Range(*row) for row in report.execute(RANGES)]
        [measured] = ((start, end) for name, start, end in ranges if name == MEASURED)
        kernels = [_Kernel(*row) for row in report.execute(KERNELS, measured)]
        call_times = dict(report.execute(CALLS).fetchall())
        capture_times = dict(report.execute(NODES).fetchall()) if "CUDA_GRAPH_NODE_EVENTS" in tables else {}
        copies = _read_copies(report, tables, measured)

    # A kernel belongs to the ranges that were open when the host captured its node, or else when it launched it.
    host_times = [
        capture_times.get(kernel.node, -1) if kernel.node else call_times.get(kernel.call, -1) for kernel in kernels
    ]
    spans = [
        Span(kernel.name, names, kernel.start / 1e3, kernel.end / 1e3, kernel.stream)
        for kernel, names in zip(kernels, open_at(ranges, host_times), strict=True)
    ]
    graph_launches = [kernel.call if kernel.node else None for kernel in kernels]
    return Timeline.of_launches([*spans, *copies], graph_launches, steps, drafts)


def _read_copies(report: sqlite3.Connection, tables: set[str], measured: tuple[float, float]) -> list[Span]:
    copies = []
    for kind in ("memcpy", "memset"):
        table = f"CUPTI_ACTIVITY_KIND_{kind.upper()}"
        if table not in tables:
            continue
        query = f"SELECT start, end, streamId FROM {table} WHERE start BETWEEN ? AND ?"
        for start, end, stream in report.execute(query, measured):
            copies.append(Span(kind, (), start / 1e3, end / 1e3, stream, is_kernel=False))
    return copies


def _run(settings: dict[str, Any]) -> dict[str, Any]:
    checked = preflight(settings)
    workload = Workload(checked.config.settings.profile, checked.config, checked.capacity)
    with EngineCore(checked) as core:
        workload.begin(Driver(core))
        with stage(MEASURED):
            seconds = workload.run(workload.steps)
        return workload.report(seconds) | {"drafts": checked.config.speculative.depth > 0}


if __name__ == "__main__":
    try:
        answer = _run(json.loads(Path(sys.argv[1], "settings.json").read_text()))
    except DsaError as error:
        answer = {"error": str(error)}
    Path(sys.argv[1], "summary.json").write_text(json.dumps(answer))
