"""The result of `ab` as text, and as a page that needs no other file."""

import json
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import jinja2

from dsa_runtime.tools import charts
from dsa_runtime.tools.ab.arms import ARMS
from dsa_runtime.tools.ab.verdict import METRICS
from dsa_runtime.tools.output import table

Rows = list[list[str]]
PLOTS = {"Throughput": ("throughput", "adjusted_throughput"), "Latency": ("ttft_p95", "itl_p50", "itl_p95")}


class Table(NamedTuple):
    headers: list[str]
    rows: Rows
    text_columns: int  # the first ones; the others hold figures


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def difference_rows(difference: Mapping[str, Mapping[str, Any]]) -> Rows:
    return [[key, *(shown(values[arm]) for arm in ARMS)] for key, values in difference.items()]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"


def _speed_rows(data: Mapping[str, Any]) -> Rows:
    rows = []
    previous_cell = None
    for record in data["speed"]:
        mark = " *" if record["differs"] else ""
        rows.append(
            [
                record["cell"] if record["cell"] != previous_cell else "",
                METRICS[record["metric"]],
                _figure(record["a"]),
                _figure(record["b"]),
                f"{record['change']:+.1%}",
                f"[{record['low']:+.1%}, {record['high']:+.1%}]",
                f"{record['p']:.3f}{mark}",
            ]
        )
        previous_cell = record["cell"]
    return rows


def _resource_rows(data: Mapping[str, Any]) -> Rows:
    """What each engine used, as medians over its trials. Servers report none of it."""
    arms = [[trial for trial in data["trials"] if trial["arm"] == arm] for arm in ARMS]
    if not all(arms) or "memory_phases" not in arms[0][0]:
        return []
    first_trials = [trials[0] for trials in arms]

    def medians(name: str, number_format: str, read: Callable[[Any], float]) -> list[str]:
        return [name, *(format(median(map(read, trials)), number_format) for trials in arms)]

    def memory(total: str, phase: str) -> list[str]:
        return medians(f"{total} {phase}, MiB", ",.1f", lambda trial: trial["memory_phases"][phase][total] / 2**20)

    rows = [
        medians("cold start, s", ".1f", lambda trial: trial["cold_start_s"]),
        medians("capacity, tokens", ",.0f", lambda trial: trial["capacity_tokens"]),
        medians("preemptions", "g", lambda trial: sum(cell["preemptions"] for cell in trial["cells"].values())),
        ["streams in a round", *(str(trial["streams"]["round"]) for trial in first_trials)],
    ]
    if any("ranks" in trial["path"] for trial in first_trials):
        rows.append(["ranks", *(trial["path"].get("ranks", "1") for trial in first_trials)])
    phases = first_trials[0]["memory_phases"]
    rows += [memory("ledger", phase) for phase in phases]
    if all(trial["memory_phases"]["steady"]["driver"] is not None for trial in first_trials):  # both ran on a GPU
        rows += [memory("driver", phase) for phase in phases]
    return rows


def _tables(data: Mapping[str, Any]) -> dict[str, Table]:
    """The tables that have rows, by title."""
    cells = [
        [cell["name"], *(f"{cell[key]:,}" for key in ("requests", "prompt_tokens", "new_tokens"))]
        for cell in data["cells"]
    ]
    interval = f"{1 - data['thresholds']['level']:.0%} interval"
    tables = {
        "Difference": Table(["Setting", "a", "b"], difference_rows(data["difference"]), 3),
        "Gates": Table(["Gate", "Result", ""], [list(gate.values()) for gate in data["gates"]], 3),
        "Cells": Table(["Cell", "Requests", "Prompt", "New"], cells, 1),
        "Speed": Table(["Cell", "Figure", "a", "b", "Change", interval, "p"], _speed_rows(data), 2),
        "Resources": Table(["", "a", "b"], _resource_rows(data), 1),
    }
    return {title: each for title, each in tables.items() if each.rows}


def as_text(data: Mapping[str, Any]) -> str:
    tables = [table(rows, headers, text_columns) for headers, rows, text_columns in _tables(data).values()]
    legend = f"{data['pairs']} pairs of trials. A p-value holds for all figures together, and * marks a difference."
    verdict = [
        f"verdict: {data['verdict']}",
        *(f"  {reason}" for reason in data["reasons"]),
        f"roll back with: {shlex.join(data['rollback'])}",
    ]
    return "\n\n".join([*tables, legend, "\n".join(verdict)])


def _plots(data: Mapping[str, Any]) -> list[str]:
    plots = []
    for title, metrics in PLOTS.items():
        records = [record for record in data["speed"] if record["metric"] in metrics]
        if not records:
            continue
        labels = [f"{record['cell']}: {METRICS[record['metric']].removesuffix(', ms')}" for record in records]
        percentages = [(100 * record["low"], 100 * record["change"], 100 * record["high"]) for record in records]
        significant = [record["differs"] for record in records]
        plots.append(charts.intervals(labels, percentages, significant, f"{title} of b against a, %"))
    return plots


def as_html(data: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["shown"] = shown
    page = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
    return page.render(data, tables=_tables(data), plots=_plots(data), rollback=shlex.join(data["rollback"]))
