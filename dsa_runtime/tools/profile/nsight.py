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
from typing import Any

from dsa_runtime.config.settings import Settings
from dsa_runtime.engine.setup import Setup
from dsa_runtime.errors import DsaError
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.tools.profile.timeline import Range, Span, Timeline, open_at
from dsa_runtime.tools.profile.workload import Workload
from dsa_runtime.tools.stepper import Stepper

REPORT, MEASURED = "profile.nsys-rep", "measured"
OPTIONS = ["--trace=cuda,nvtx", "--cuda-graph-trace=node", "--sample=none", "--cpuctxsw=none", "--export=sqlite"]
RANGES = """SELECT coalesce(range.text, name.value), range.start, range.end
FROM NVTX_EVENTS range LEFT JOIN StringIds name ON name.id = range.textId WHERE range.end IS NOT NULL"""
KERNELS = """SELECT name.value, kernel.start, kernel.end, kernel.streamId, kernel.correlationId, kernel.graphNodeId
FROM CUPTI_ACTIVITY_KIND_KERNEL kernel JOIN StringIds name ON name.id = kernel.shortName
WHERE kernel.start BETWEEN ? AND ?"""
# A replayed kernel names a node of the instantiated graph, which names the node that was made inside a range.
NODES = """SELECT copy.graphNodeId, made.start
FROM CUDA_GRAPH_NODE_EVENTS copy JOIN CUDA_GRAPH_NODE_EVENTS made ON made.graphNodeId = copy.originalGraphNodeId"""


def record_under_nsight(settings: Settings, out: Path | None) -> tuple[Timeline, dict[str, Any]]:
    """Also returns what `_run` found out about the engine."""
    if (nsys := shutil.which("nsys")) is None:
        raise DsaError("--nsys needs Nsight Systems, and there is no nsys on PATH. Install it, or leave --nsys out.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "settings.json").write_text(json.dumps(asdict(settings)))
        command = [nsys, "profile", *OPTIONS, "-o", folder / "profile", sys.executable, "-P", "-m", __name__, folder]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)  # type: ignore[arg-type]
        found = json.loads(path.read_text()) if (path := folder / "found.json").exists() else None
        if found is not None and "error" in found:
            raise DsaError(found["error"])
        if found is None or not (folder / "profile.sqlite").exists():
            raise DsaError(
                f"Nsight Systems ended with status {done.returncode} and no report. {done.stdout[-400:].strip()}"
            )
        if out is not None:
            shutil.move(folder / REPORT, out / REPORT)
        return read_report(folder / "profile.sqlite", found["workload"]["steps"], found.pop("drafts")), found


def read_report(path: Path, steps: int, drafts: bool) -> Timeline:
    with closing(sqlite3.connect(path)) as report:
        tables = {name for [name] in report.execute("SELECT name FROM sqlite_master")}
        if "CUPTI_ACTIVITY_KIND_KERNEL" not in tables:
            raise DsaError("Nsight Systems recorded no kernel. Check that its version supports this driver.")
        ranges = [Range(*row) for row in report.execute(RANGES)]
        [window] = ((start, end) for name, start, end in ranges if name == MEASURED)
        kernels = report.execute(KERNELS, window).fetchall()
        called = dict(report.execute("SELECT correlationId, start FROM CUPTI_ACTIVITY_KIND_RUNTIME").fetchall())
        made = dict(report.execute(NODES).fetchall()) if "CUDA_GRAPH_NODE_EVENTS" in tables else {}
        copies = [
            Span(kind.lower(), (), start / 1e3, end / 1e3, stream, is_kernel=False)
            for kind in ("MEMCPY", "MEMSET")
            if (name := f"CUPTI_ACTIVITY_KIND_{kind}") in tables
            for start, end, stream in report.execute(
                f"SELECT start, end, streamId FROM {name} WHERE start BETWEEN ? AND ?", window
            )
        ]
    recorded = [made.get(node, -1) if node else called.get(call, -1) for *_, call, node in kernels]
    spans = [
        Span(name, names, start / 1e3, end / 1e3, stream)
        for (name, start, end, stream, *_), names in zip(kernels, open_at(ranges, recorded), strict=True)
    ]
    return Timeline.of_launches(
        [*spans, *copies], [call if node else None for *_, call, node in kernels], steps, drafts
    )


def _run(settings: dict[str, Any]) -> dict[str, Any]:
    setup = Setup(settings)
    workload = Workload(setup)
    with Stepper(setup) as engine:
        workload.begin(engine)
        with stage(MEASURED):
            seconds = workload.run(workload.steps)
        return workload.report(seconds) | {"drafts": setup.window.depth > 0}


if __name__ == "__main__":
    try:
        answer = _run(json.loads(Path(sys.argv[1], "settings.json").read_text()))
    except DsaError as error:
        answer = {"error": str(error)}
    Path(sys.argv[1], "found.json").write_text(json.dumps(answer))
