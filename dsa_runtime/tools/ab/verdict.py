"""From trials to gates, and from gates to a verdict."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from dsa_runtime.config.settings import Thresholds
from dsa_runtime.memory.ledger import format_bytes
from dsa_runtime.tools.ab.outputs import NOT_MEASURED, Gate, gate, judge_outputs
from dsa_runtime.tools.ab.refusals import refusals_gate
from dsa_runtime.tools.ab.statistics import Figures, at_equal_acceptance, compare
from dsa_runtime.tools.ab.validity import judge_validity
from dsa_runtime.tools.output import decide

Trial = Mapping[str, Any]
Pair = tuple[Trial, Trial]
SIZED_BY_CONTEXT = "score scratch", "rope table", "request table", "region buffers"  # they grow with the KV cache
METRICS = {
    "throughput": "tokens/s",
    "adjusted_throughput": "tokens/s at equal acceptance",
    "ttft_p50": "first token p50, ms",
    "ttft_p95": "first token p95, ms",
    "itl_p50": "inter-token p50, ms",
    "itl_p95": "inter-token p95, ms",
    "tokens_per_round": "tokens a round",
}


def _cell_figures(pairs: Sequence[Pair], cell: str, drafting_arms: int) -> dict[str, Figures]:
    """A cell's figures by metric, each with the shape [arm, pairs]."""
    figures = {
        metric: np.array([[trial["cells"][cell][metric] for trial in pair] for pair in pairs]).T
        for metric in pairs[0][0]["cells"][cell]
    }
    if drafting_arms == 0:
        figures.pop("tokens_per_round", None)
    if drafting_arms == 2:
        figures["adjusted_throughput"] = at_equal_acceptance(figures["throughput"], figures["tokens_per_round"])
    return {metric: figures[metric] for metric in METRICS if metric in figures}


def compare_speed(pairs: Sequence[Pair], drafting_arms: int, level: float) -> list[dict[str, Any]]:
    """A record for each cell and metric: both arms' geometric means, and the change between them."""
    figures = {
        (cell, metric): values
        for cell in pairs[0][0]["cells"]
        for metric, values in _cell_figures(pairs, cell, drafting_arms).items()
    }
    a, b = np.stack(list(figures.values()), axis=1)
    records = []
    for ((cell, metric), values), change in zip(figures.items(), compare(a, b, level), strict=True):
        a_mean, b_mean = np.exp(np.log(values).mean(1)).tolist()
        records.append(
            {
                "cell": cell,
                "metric": metric,
                "a": a_mean,
                "b": b_mean,
                "change": change.estimate,
                "low": change.low,
                "high": change.high,
                "p": change.p,
                "differs": change.p <= level,
            }
        )
    return records


def _speed_gate(title: str, speed: Sequence[Mapping[str, Any]], metric: str, limit: float) -> Gate:
    """It fails on a significant loss past the limit in any cell, and is open while an interval reaches past it."""
    records = [record for record in speed if record["metric"] == metric]
    worse = -1 if metric == "throughput" else 1  # the sign of a change for the worse
    worse_end = "high" if worse > 0 else "low"
    limit_text = f"{worse * limit:+.0%}"

    def described(record: Mapping[str, Any]) -> str:
        return f"{record['cell']} {record['change']:+.1%} [{record['low']:+.1%}, {record['high']:+.1%}]"

    losses = [record for record in records if record["differs"] and worse * record["change"] > limit]
    if losses:
        worst = max(losses, key=lambda record: worse * record["change"])
        return Gate(title, "fail", f"b is slower: {described(worst)} (limit {limit_text})")
    worst = max(records, key=lambda record: worse * record[worse_end])
    if worse * worst[worse_end] > limit:
        return Gate(title, "open", f"too little evidence: {described(worst)} reaches past {limit_text}")
    return Gate(title, "pass", f"at worst {described(worst)} (limit {limit_text})")


def _median_capacity(trials: Sequence[Trial]) -> float:
    return median(trial["capacity_tokens"] for trial in trials)


def _capacity_gate(a: Sequence[Trial], b: Sequence[Trial], limit: float) -> Gate:
    a_tokens, b_tokens = _median_capacity(a), _median_capacity(b)
    lost = 1 - b_tokens / a_tokens
    detail = f"{a_tokens:,.0f} to {b_tokens:,.0f} tokens, {-lost:+z.1%} (limit {-limit:+.0%})"
    return gate("capacity", lost <= limit, detail)


def _memory_at_equal_capacity(trial: Trial, a_tokens: float, b_tokens: float) -> float:
    """A trial's bytes if its KV cache were the smaller arm's, so that more capacity does not count against an arm."""
    steady = trial["memory_phases"]["steady"]
    if steady["driver"] is None:
        used = steady["ledger"]
    else:
        used = steady["driver"] - trial["memory_phases"]["before load"]["driver"]
    if a_tokens != b_tokens:
        used -= sum(steady["owners"].get(owner, 0) for owner in SIZED_BY_CONTEXT)
    kv_cache = sum(size for owner, size in steady["owners"].items() if owner.endswith(" cache"))
    surplus = 1 - min(a_tokens, b_tokens) / trial["capacity_tokens"]
    return used - kv_cache * surplus


def _memory_gate(a: Sequence[Trial], b: Sequence[Trial], limit: float) -> Gate:
    capacities = _median_capacity(a), _median_capacity(b)
    a_bytes = median(_memory_at_equal_capacity(trial, *capacities) for trial in a)
    b_bytes = median(_memory_at_equal_capacity(trial, *capacities) for trial in b)
    growth = b_bytes / a_bytes - 1
    new_warnings = [warning for warning in b[0]["memory_warnings"] if warning not in a[0]["memory_warnings"]]
    sizes = f"{format_bytes(a_bytes)} to {format_bytes(b_bytes)} at equal capacity"
    detail = "; ".join([f"{sizes}, {growth:+z.1%} (limit {limit:+.0%})", *new_warnings])
    return gate("memory", growth <= limit and not new_warnings, detail)


def _streams_gate(a: Trial, b: Trial, limit: int) -> Gate | None:
    a_streams, b_streams = a["streams"]["round"], b["streams"]["round"]
    if b_streams != NOT_MEASURED:
        return gate("streams", b_streams <= limit, f"{a_streams} to {b_streams} (limit {limit})")
    if b["path"]["graphs"] == "captured":
        return Gate("streams", "open", "they were not measured, since another profiler holds CUPTI")
    return None  # without graphs there are no streams to bound


def _resource_gates(pairs: Sequence[Pair], limits: Thresholds) -> list[Gate]:
    a, b = zip(*pairs, strict=True)
    gates = [_capacity_gate(a, b, limits.capacity), _memory_gate(a, b, limits.memory)]
    if streams := _streams_gate(a[0], b[0], limits.streams):
        gates.append(streams)
    return gates


def judge(
    pairs: Sequence[Pair], places: Sequence[str], drafting_arms: int, limits: Thresholds, run_gates: Sequence[Gate] = ()
) -> dict[str, Any]:
    """The verdict on the finished pairs, with its evidence. `run_gates` concern the run itself, as an interruption."""
    gates: list[Gate] = []
    comparisons: list[dict[str, Any]] = []
    speed: list[dict[str, Any]] = []
    if pairs:
        a, b = pairs[0]
        gates, comparisons = judge_outputs(places, a["outputs"], b["outputs"], limits)
    if len(pairs) > 1:
        speed = compare_speed(pairs, drafting_arms, limits.level)
        gates.append(_speed_gate("throughput", speed, "throughput", limits.throughput))
        gates.append(_speed_gate("first token p95", speed, "ttft_p95", limits.latency))
        gates.append(_speed_gate("inter-token p95", speed, "itl_p95", limits.latency))
    if pairs and "faults" in pairs[0][0]:  # the arms are servers
        gates += judge_validity(pairs)
        gates.append(refusals_gate(a["refusals"], b["refusals"]))
        gates += [Gate(name, NOT_MEASURED, "a server does not report it") for name in ("capacity", "memory", "streams")]
    elif pairs:
        gates += _resource_gates(pairs, limits)
    least_p_value = 2 / 2 ** len(pairs)
    if least_p_value > limits.level:
        gates.append(Gate("pairs", "open", f"{len(pairs)} cannot show any difference at the {limits.level:.0%} level"))
    gates += run_gates
    verdict, decisive_status = decide({each.status for each in gates}, "open")
    reasons = [f"{each.name}: {each.detail}" for each in gates if each.status == decisive_status]
    return {
        "verdict": verdict,
        "reasons": reasons or ["every gate passes"],
        "gates": [each._asdict() for each in gates],
        "speed": speed,
        "prompts": comparisons,
    }
