"""From trials to gates, and from gates to a verdict."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from dsa_runtime.config.settings import Thresholds
from dsa_runtime.memory.ledger import format_bytes
from dsa_runtime.tools.ab.arms import ARMS
from dsa_runtime.tools.ab.outputs import NOT_MEASURED, Gate, gate, judge_outputs
from dsa_runtime.tools.ab.statistics import Figures, at_equal_acceptance, compare
from dsa_runtime.tools.ab.validity import judge_validity
from dsa_runtime.tools.output import decide

Trial = Mapping[str, Any]
Pair = tuple[Trial, Trial]
SIZED_BY_CONTEXT = "score scratch", "rope table", "request table"  # which a larger pool lengthens
METRICS = {
    "throughput": "tokens/s",
    "adjusted_throughput": "tokens/s at equal acceptance",
    "ttft_p50": "first token p50, ms",
    "ttft_p95": "first token p95, ms",
    "itl_p50": "inter-token p50, ms",
    "itl_p95": "inter-token p95, ms",
    "tokens_per_round": "tokens a round",
}


def compare_speed(pairs: Sequence[Pair], drafting: int, level: float) -> list[dict[str, Any]]:
    """`drafting` is the number of arms that speculate."""
    figures: dict[tuple[str, str], Figures] = {}
    for cell in pairs[0][0]["cells"]:
        own = {
            name: np.array([[t["cells"][cell][name] for t in pair] for pair in pairs]).T
            for name in pairs[0][0]["cells"][cell]
        }
        if drafting == 2:
            own["adjusted_throughput"] = at_equal_acceptance(own["throughput"], own["tokens_per_round"])
        figures |= {
            (cell, name): own[name] for name in METRICS if name in own and (drafting or name != "tokens_per_round")
        }
    a, b = np.stack(list(figures.values()), axis=1)
    rows = []
    for ((cell, name), values), change in zip(figures.items(), compare(a, b, level), strict=True):
        row: dict[str, Any] = {"cell": cell, "metric": name}
        row |= dict(zip(ARMS, np.exp(np.log(values).mean(1)).tolist(), strict=True))
        row |= {"change": change.estimate, "low": change.low, "high": change.high}
        rows.append(row | {"p": change.p, "differs": change.p <= level})
    return rows


def _speed_gate(title: str, rows: Sequence[Mapping[str, Any]], sign: int, limit: float) -> Gate:
    """`sign` is that of a change for the worse."""

    def told(row: Mapping[str, Any]) -> str:
        return f"{row['cell']} {row['change']:+.1%} [{row['low']:+.1%}, {row['high']:+.1%}]"

    def worst(key: str, among: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        return max(among, key=lambda row: sign * row[key])

    bound = "high" if sign > 0 else "low"
    if worse := [row for row in rows if row["differs"] and sign * row["change"] > limit]:
        return Gate(title, "fail", f"b is slower: {told(worst('change', worse))} (limit {sign * limit:+.0%})")
    if sign * (row := worst(bound, rows))[bound] > limit:
        return Gate(title, "open", f"too little evidence: {told(row)} reaches past {sign * limit:+.0%}")
    return Gate(title, "pass", f"at worst {told(row)} (limit {sign * limit:+.0%})")


def _resource_gates(pairs: Sequence[Pair], limits: Thresholds) -> list[Gate]:
    arms = list(zip(*pairs, strict=True))
    tokens = [median(trial["capacity_tokens"] for trial in arm) for arm in arms]

    def memory(trial: Trial) -> float:
        """With pools of the same size, or a larger pool would count against an arm."""
        steady = trial["memory_phases"]["steady"]
        kv_cache = sum(size for owner, size in steady["owners"].items() if owner.endswith(" cache"))
        used = (
            steady["ledger"]
            if steady["driver"] is None
            else steady["driver"] - trial["memory_phases"]["before load"]["driver"]
        )
        if tokens[0] != tokens[1]:
            used -= sum(steady["owners"].get(owner, 0) for owner in SIZED_BY_CONTEXT)
        return used - kv_cache * (1 - min(tokens) / trial["capacity_tokens"])

    used, streams = [median(map(memory, arm)) for arm in arms], [arm[0]["streams"]["round"] for arm in arms]
    warnings = [warning for warning in arms[1][0]["memory_warnings"] if warning not in arms[0][0]["memory_warnings"]]
    lost, grown = 1 - tokens[1] / tokens[0], used[1] / used[0] - 1
    capacity = f"{tokens[0]:,.0f} to {tokens[1]:,.0f} tokens, {-lost:+z.1%} (limit {-limits.capacity:+.0%})"
    growth = f"{format_bytes(used[0])} to {format_bytes(used[1])} at equal capacity, {grown:+z.1%}"
    growth = "; ".join([f"{growth} (limit {limits.memory:+.0%})", *warnings])
    gates = [
        gate("capacity", lost <= limits.capacity, capacity),
        gate("memory", grown <= limits.memory and not warnings, growth),
    ]
    if streams[1] == "not measured":
        if arms[1][0]["path"]["graphs"] == "captured":  # otherwise there are no streams to bound
            gates.append(Gate("streams", "open", "they were not measured, since another profiler holds CUPTI"))
    else:
        gates.append(
            gate("streams", streams[1] <= limits.streams, f"{streams[0]} to {streams[1]} (limit {limits.streams})")
        )
    return gates


def judge(
    pairs: Sequence[Pair], places: Sequence[str], drafting: int, limits: Thresholds, more: Sequence[Gate] = ()
) -> dict[str, Any]:
    """`more` are gates on the run itself."""
    gates, prompts, speed = list[Gate](), list[Any](), list[Any]()
    if pairs:
        gates, prompts = judge_outputs(places, pairs[0][0]["outputs"], pairs[0][1]["outputs"], limits)
    if len(pairs) > 1:
        speed = compare_speed(pairs, drafting, limits.level)
        for title, metric, sign, limit in (
            ("throughput", "throughput", -1, limits.throughput),
            ("first token p95", "ttft_p95", 1, limits.latency),
            ("inter-token p95", "itl_p95", 1, limits.latency),
        ):
            gates.append(_speed_gate(title, [row for row in speed if row["metric"] == metric], sign, limit))
    if pairs and "faults" in pairs[0][0]:
        gates += judge_validity(pairs)
        gates += [Gate(name, NOT_MEASURED, "a server does not report it") for name in ("capacity", "memory", "streams")]
    elif pairs:
        gates += _resource_gates(pairs, limits)
    if 2 / 2 ** len(pairs) > limits.level:
        gates.append(Gate("pairs", "open", f"{len(pairs)} cannot show any difference at the {limits.level:.0%} level"))
    gates += more
    verdict, decisive = decide({found.status for found in gates}, "open")
    reasons = [f"{found.name}: {found.detail}" for found in gates if found.status == decisive]
    return {
        "verdict": verdict,
        "reasons": reasons or ["every gate passes"],
        "gates": [found._asdict() for found in gates],
        "speed": speed,
        "prompts": prompts,
    }
