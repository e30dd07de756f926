"""The gates that compare the arms' greedy outputs.

An output's `token_ids` are integers from an engine, and the tokens' spellings from a server.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Final, Literal, NamedTuple

from dsa_runtime.config.settings import Thresholds

Output = Mapping[str, Any]
Comparison = dict[str, Any]  # a prompt, both arms' outputs, and where they diverge
NOT_MEASURED: Final = "not measured"
LOOP_TOKENS = 24  # an output repeats itself if so many tokens in a row echo those a fixed distance back


class Gate(NamedTuple):
    """One condition on the candidate. It is open when the evidence neither passes nor fails it."""

    name: str
    status: Literal["pass", "fail", "open", "not measured"]
    detail: str


def gate(name: str, passes: bool, detail: str) -> Gate:
    return Gate(name, "pass" if passes else "fail", detail)


def repeats_itself(tokens: Sequence[int]) -> bool:
    """Whether an output loops. In a short one, an echo of half its tokens is enough."""
    needed = max(min(LOOP_TOKENS, len(tokens) // 2), 3)
    for distance in range(1, len(tokens) // 2 + 1):
        echoes = bytes(x == y for x, y in zip(tokens, tokens[distance:], strict=False))
        long_run = bytes([True]) * max(needed, distance)
        if long_run in echoes:
            return True
    return False


def _common_length(a: Output, b: Output) -> int:
    """How many tokens two outputs have in common before they diverge."""
    pairs = list(zip(a["token_ids"], b["token_ids"], strict=False))
    if a["text"] and a["text"] == b["text"] and pairs and isinstance(pairs[0][0], str):
        return len(pairs)  # servers spell a part of a character differently
    return next((index for index, (x, y) in enumerate(pairs) if x != y), len(pairs))


def _comparable(a: Output, b: Output) -> bool:
    """Whether two outputs can be compared token by token.

    Servers spell some tokens in their own ways. If the first token to differ is such a one, it may be no divergence.
    """
    if a["logprobs"] is None or b["logprobs"] is None:
        return False
    at = _common_length(a, b)
    if at == min(len(a["token_ids"]), len(b["token_ids"])) or not isinstance(a["token_ids"][at], str):
        return True
    return all(output["token_ids"][at] and output["token_ids"][at] in output["text"] for output in (a, b))


def _by_characters(output: Output) -> Output:
    return {**output, "token_ids": list(output["text"]), "logprobs": None}


def _lead(output: Output, at: int, rival: object) -> float:
    """By how much an output's token beats `rival` in logprob. It is infinite if the rival is not among the best."""
    if output["logprobs"] is None:
        return math.inf
    return output["logprobs"][at] - dict(output["top_logprobs"][at]).get(rival, -math.inf)


def _divergence(a: Output, b: Output) -> dict[str, Any] | None:
    """Where two outputs first differ, if they do. The margin is the lead of the arm that was surer of its token."""
    at = _common_length(a, b)
    if at == min(len(a["token_ids"]), len(b["token_ids"])):
        return None
    a_token, b_token = a["token_ids"][at], b["token_ids"][at]
    margin = max(_lead(a, at, b_token), _lead(b, at, a_token))
    return {"position": at, "a_token": a_token, "b_token": b_token, "margin": margin}


def _comparison(place: str, a: Output, b: Output) -> Comparison:
    shown = "text", "token_ids", "finish_reason"
    return {
        "place": place,
        "prompt": a["prompt"],
        "divergence": _divergence(a, b),
        "a": {key: a[key] for key in shown},
        "b": {key: b[key] for key in shown},
    }


def judge_outputs(
    places: Sequence[str], a: Sequence[Output], b: Sequence[Output], limits: Thresholds
) -> tuple[list[Gate], list[Comparison]]:
    """The output gates, and each prompt's comparison."""
    has_logprobs = all(map(_comparable, a, b))
    if not has_logprobs:
        a = [_by_characters(output) for output in a]
        b = [_by_characters(output) for output in b]
    comparisons = [_comparison(*outputs) for outputs in zip(places, a, b, strict=True)]
    allowed = limits.worse_outputs * len(comparisons)
    if has_logprobs:
        drift = _drift_gate(a, b, limits.drift)
    else:
        drift = Gate("logprob drift", NOT_MEASURED, "an arm gives no logprobs, or spells its tokens differently")
    gates = [
        _tokens_gate(comparisons, limits.margin, has_logprobs),
        _finish_gate(comparisons, allowed),
        drift,
        _repetition_gate(a, b, allowed),
    ]
    return gates, comparisons


def _tokens_gate(comparisons: Sequence[Comparison], limit: float, has_logprobs: bool) -> Gate:
    """Outputs may diverge only at near-ties, which rounding flips."""
    diverged = [comparison for comparison in comparisons if comparison["divergence"]]
    same = f"{len(comparisons) - len(diverged)} of {len(comparisons)} outputs are the same"
    if not diverged:
        return Gate("tokens", "pass", same)
    if not has_logprobs:
        return Gate("tokens", "open", f"{len(diverged)} outputs differ, and no margin is known")
    widest = max(diverged, key=lambda comparison: comparison["divergence"]["margin"])
    margin = widest["divergence"]["margin"]
    where = f"{widest['place']} diverges at token {widest['divergence']['position'] + 1}"
    return gate("tokens", margin < limit, f"{same}; {where} with the widest margin, {margin:.3g} (limit {limit:g})")


def _finish_gate(comparisons: Sequence[Comparison], allowed: float) -> Gate:
    """The arms must stop about equally often, and the same tokens must give the same text and finish reason."""
    a_stops = sum(comparison["a"]["finish_reason"] == "stop" for comparison in comparisons)
    b_stops = sum(comparison["b"]["finish_reason"] == "stop" for comparison in comparisons)
    unexplained = sum(
        any(comparison["a"][key] != comparison["b"][key] for key in ("finish_reason", "text"))
        for comparison in comparisons
        if not comparison["divergence"]
    )
    detail = f"{a_stops} of a's outputs stop by themselves, and {b_stops} of b's"
    if unexplained:
        detail += f"; {unexplained} with the same tokens end differently"
    return gate("finish reasons", not unexplained and abs(b_stops - a_stops) <= allowed, detail)


def _drift_gate(a: Sequence[Output], b: Sequence[Output], limit: float) -> Gate:
    """Logprobs must stay close, up to where the outputs diverge."""
    drifts = []
    for a_output, b_output in zip(a, b, strict=True):
        for at in range(_common_length(a_output, b_output)):
            drifts.append(abs(a_output["logprobs"][at] - b_output["logprobs"][at]))
    drift = fmean(drifts or [0])
    return gate("logprob drift", drift <= limit, f"{drift:.2g} on average over {len(drifts)} tokens (limit {limit:g})")


def _repetition_gate(a: Sequence[Output], b: Sequence[Output], allowed: float) -> Gate:
    a_loops = sum(repeats_itself(output["token_ids"]) for output in a)
    b_loops = sum(repeats_itself(output["token_ids"]) for output in b)
    return gate("new repetition", b_loops - a_loops <= allowed, f"{a_loops} of a's outputs loop, and {b_loops} of b's")
