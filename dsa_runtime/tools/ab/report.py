"""The result as text, and as a page that needs no other file."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any

import jinja2

from dsa_runtime.tools import charts
from dsa_runtime.tools.ab.arms import ARMS
from dsa_runtime.tools.ab.verdict import METRICS
from dsa_runtime.tools.output import table

Rows = list[list[str]]


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def difference_rows(difference: Mapping[str, Mapping[str, Any]]) -> Rows:
    return [[key, *(shown(values[arm]) for arm in ARMS)] for key, values in difference.items()]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"


def _speed_rows(data: Mapping[str, Any]) -> Rows:
    rows, previous = [], None
    for row in data["speed"]:
        figures = (
            _figure(row["a"]),
            _figure(row["b"]),
            f"{row['change']:+.1%}",
            f"[{row['low']:+.1%}, {row['high']:+.1%}]",
        )
        rows.append(
            [
                row["cell"] * (row["cell"] != previous),
                METRICS[row["metric"]],
                *figures,
                f"{row['p']:.3f}" + " *" * row["differs"],
            ]
        )
        previous = row["cell"]
    return rows


def _resource_rows(data: Mapping[str, Any]) -> Rows:
    """Medians over an arm's trials."""
    arms = [[trial for trial in data["trials"] if trial["arm"] == arm] for arm in ARMS]
    if not all(arms) or "memory_phases" not in arms[0][0]:
        return []

    def row(name: str, form: str, read: Any) -> list[str]:
        return [name, *(format(median(map(read, trials)), form) for trials in arms)]

    rows = [
        row("cold start, s", ".1f", lambda t: t["cold_start_s"]),
        row("capacity, tokens", ",.0f", lambda t: t["capacity_tokens"]),
    ]
    rows.append(row("preemptions", "g", lambda t: sum(cell["preemptions"] for cell in t["cells"].values())))
    rows.append(["streams in a round", *(str(trials[0]["streams"]["round"]) for trials in arms)])
    if any("ranks" in trials[0]["path"] for trials in arms):
        rows.append(["ranks", *(trials[0]["path"].get("ranks", "1") for trials in arms)])
    on_gpu = all(trials[0]["memory_phases"]["steady"]["driver"] is not None for trials in arms)
    for total in ("ledger", "driver")[: 1 + on_gpu]:
        for phase in arms[0][0]["memory_phases"]:
            rows.append(
                row(f"{total} {phase}, MiB", ",.1f", lambda t, p=phase, k=total: t["memory_phases"][p][k] / 2**20)
            )
    return rows


def _tables(data: Mapping[str, Any]) -> dict[str, tuple[list[str], Rows, int]]:
    """By title: the headers, the rows, and how many columns are text."""
    cells = [
        [cell["name"], *(f"{cell[key]:,}" for key in ("requests", "prompt_tokens", "new_tokens"))]
        for cell in data["cells"]
    ]
    interval = f"{1 - data['thresholds']['level']:.0%} interval"
    tables = {
        "Difference": (["Setting", "a", "b"], difference_rows(data["difference"]), 3),
        "Gates": (["Gate", "Result", ""], [list(gate.values()) for gate in data["gates"]], 3),
        "Cells": (["Cell", "Requests", "Prompt", "New"], cells, 1),
        "Speed": (["Cell", "Figure", "a", "b", "Change", interval, "p"], _speed_rows(data), 2),
        "Resources": (["", "a", "b"], _resource_rows(data), 1),
    }
    return {title: found for title, found in tables.items() if found[1]}


def as_text(data: Mapping[str, Any]) -> str:
    parts = [table(rows, headers, left) for headers, rows, left in _tables(data).values()]
    parts.append(
        f"{data['pairs']} pairs of trials. A p-value holds for all figures together, and * marks a difference."
    )
    ending = [f"verdict: {data['verdict']}", *(f"  {reason}" for reason in data["reasons"])]
    return "\n\n".join([*parts, "\n".join([*ending, f"roll back with: {shlex.join(data['rollback'])}"])])


def as_html(data: Mapping[str, Any]) -> str:
    plots = []
    for title, metrics in (
        ("Throughput", ("throughput", "adjusted_throughput")),
        ("Latency", ("ttft_p95", "itl_p50", "itl_p95")),
    ):
        if rows := [row for row in data["speed"] if row["metric"] in metrics]:
            labels = [f"{row['cell']}: {METRICS[row['metric']].removesuffix(', ms')}" for row in rows]
            ranges = [(100 * row["low"], 100 * row["change"], 100 * row["high"]) for row in rows]
            plots.append(
                charts.intervals(labels, ranges, [row["differs"] for row in rows], f"{title} of b against a, %")
            )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["shown"] = shown
    page = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
    return page.render(data, tables=_tables(data), plots=plots, rollback=shlex.join(data["rollback"]))
