"""The output gates."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Final, Literal, NamedTuple

from dsa_runtime.config.settings import Thresholds

Output = Mapping[str, Any]
NOT_MEASURED: Final = "not measured"
LOOP_TOKENS = 24  # an output repeats itself if so many tokens in a row echo those a fixed distance back


class Gate(NamedTuple):
    name: str
    status: Literal["pass", "fail", "open", "not measured"]
    detail: str


def gate(name: str, passes: bool, detail: str) -> Gate:
    return Gate(name, "pass" if passes else "fail", detail)


def repeats_itself(tokens: Sequence[int]) -> bool:
    """In a short output, half of its tokens are enough."""
    needed = max(min(LOOP_TOKENS, len(tokens) // 2), 3)
    for distance in range(1, len(tokens) // 2 + 1):
        echoes = bytes(x == y for x, y in zip(tokens, tokens[distance:], strict=False))
        if b"\1" * max(needed, distance) in echoes:
            return True
    return False


def _common_length(a: Output, b: Output) -> int:
    pairs = list(zip(a["token_ids"], b["token_ids"], strict=False))
    if a["text"] and a["text"] == b["text"] and pairs and isinstance(pairs[0][0], str):
        return len(pairs)  # servers spell a part of a character differently
    return next((index for index, (x, y) in enumerate(pairs) if x != y), len(pairs))


def _comparable(a: Output, b: Output) -> bool:
    """Servers spell some tokens in ways of their own. Where the first to differ is one, it may be no divergence."""
    if a["logprobs"] is None or b["logprobs"] is None:
        return False
    at = _common_length(a, b)
    if at == min(len(a["token_ids"]), len(b["token_ids"])) or not isinstance(a["token_ids"][at], str):
        return True
    return all(own["token_ids"][at] and own["token_ids"][at] in own["text"] for own in (a, b))


def _divergence(a: Output, b: Output) -> dict[str, Any] | None:
    """The margin is by how much the more decided arm prefers its own token. Infinite, if it has the other far down."""
    at = _common_length(a, b)
    if at == min(len(a["token_ids"]), len(b["token_ids"])):
        return None
    if a["logprobs"] is None:
        return {"position": at, "a_token": a["token_ids"][at], "b_token": b["token_ids"][at], "margin": math.inf}
    leads = (
        own["logprobs"][at] - dict(own["top_logprobs"][at]).get(other["token_ids"][at], -math.inf)
        for own, other in ((a, b), (b, a))
    )
    return {"position": at, "a_token": a["token_ids"][at], "b_token": b["token_ids"][at], "margin": max(leads)}


def judge_outputs(
    places: Sequence[str], a: Sequence[Output], b: Sequence[Output], limits: Thresholds
) -> tuple[list[Gate], list[dict[str, Any]]]:
    """Also returns each prompt with both of its outputs. Rounding flips near-ties, so only those are excused."""
    scored = all(map(_comparable, a, b))
    if not scored:  # a server that gives no tokens can be compared only by its characters
        a, b = ([{**output, "token_ids": list(output["text"]), "logprobs": None} for output in arm] for arm in (a, b))
    pairs, shown = list(zip(a, b, strict=True)), ("text", "token_ids", "finish_reason")
    prompts = [
        {"place": place, "prompt": x["prompt"], "divergence": _divergence(x, y)}
        | {"a": {key: x[key] for key in shown}, "b": {key: y[key] for key in shown}}
        for place, (x, y) in zip(places, pairs, strict=True)
    ]
    diverged = [prompt for prompt in prompts if prompt["divergence"]]
    detail = f"{len(pairs) - len(diverged)} of {len(pairs)} outputs are the same"
    widest = max(diverged, key=lambda prompt: prompt["divergence"]["margin"], default=None)
    margin = -math.inf if widest is None else widest["divergence"]["margin"]
    if widest is not None:
        detail += (
            f"; {widest['place']} diverges at token {widest['divergence']['position'] + 1} with the widest margin, "
        )
        detail += f"{margin:.3g} (limit {limits.margin:g})"

    drifts = [
        abs(p - q)
        for x, y in (pairs if scored else ())
        for p, q in zip(x["logprobs"][: _common_length(x, y)], y["logprobs"], strict=False)
    ]
    drift = fmean(drifts or [0])
    unexplained = sum(
        any(p["a"][key] != p["b"][key] for key in ("finish_reason", "text")) for p in prompts if not p["divergence"]
    )
    stops, loops = ([sum(map(test, arm)) for arm in (a, b)] for test in (_stopped, _loops))
    allowed = limits.worse_outputs * len(pairs)
    endings = f"{stops[0]} of a's outputs stop by themselves, and {stops[1]} of b's"
    endings += f"; {unexplained} with the same tokens end differently" * bool(unexplained)
    drifted = f"{drift:.2g} on average over {len(drifts)} tokens (limit {limits.drift:g})"
    looped = f"{loops[0]} of a's outputs loop, and {loops[1]} of b's"
    gates = [
        gate("tokens", margin < limits.margin, detail),
        gate("finish reasons", not unexplained and abs(stops[1] - stops[0]) <= allowed, endings),
        gate("logprob drift", drift <= limits.drift, drifted),
        gate("new repetition", loops[1] - loops[0] <= allowed, looped),
    ]
    if not scored:
        gates[0] = (
            Gate("tokens", "open", f"{len(diverged)} outputs differ, and no margin is known") if diverged else gates[0]
        )
        gates[2] = Gate("logprob drift", NOT_MEASURED, "an arm gives no logprobs, or spells its tokens differently")
    return gates, prompts


def _stopped(output: Output) -> bool:
    return output["finish_reason"] == "stop"


def _loops(output: Output) -> bool:
    return repeats_itself(output["token_ids"])
