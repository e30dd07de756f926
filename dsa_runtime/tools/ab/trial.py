"""One arm's run, from a cold start."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from dsa_runtime.config.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from dsa_runtime.engine.setup import Setup
from dsa_runtime.tools.ab.design import Case, Cell, Design
from dsa_runtime.tools.stepper import Stepper


def _outputs(engine: Stepper, cases: list[Case], new_tokens: int) -> list[dict[str, Any]]:
    """Greedy, so that the margin of a divergence can be read off the logprobs."""
    params = SamplingParams(max_tokens=new_tokens, top_logprobs=MAX_TOP_LOGPROBS)
    tokenizer, engine_outputs = engine.setup.intake.tokenizer, engine.generate([c.tokens for c in cases], params)
    return [
        {
            "prompt": case.text or (None if tokenizer is None else tokenizer.backend.decode(case.tokens)),
            "text": output.text,
            "token_ids": output.token_ids,
            "finish_reason": output.finish_reason,
            "logprobs": output.logprobs,
            "top_logprobs": [list(likeliest.items()) for likeliest in output.top_logprobs or ()],
        }
        for case, output in zip(cases, engine_outputs, strict=True)
    ]


def _measure(engine: Stepper, prompts: list[list[int]], params: SamplingParams) -> dict[str, float]:
    """All requests arrive at once. The tokens of one round share its time equally."""
    preemptions, requests = engine.stats()["preemptions"], engine.start(prompts, params)
    started = now = time.perf_counter()
    last, first, gaps = {request: (0, started) for request in requests}, [], []
    while last:
        engine.step()
        now = time.perf_counter()
        for request, (count, then) in list(last.items()):
            if request.error is not None:
                raise request.error
            if new := len(request.tokens) - request.prompt_length - count:
                gaps += [(now - then) / new] * new if count else []
                first += [] if count else [now - started]
                last[request] = count + new, now
            if request.finish_reason:
                del last[request]
    tokens, rounds = len(requests) * params.max_tokens, sum(request.rounds for request in requests)
    figures = {"throughput": tokens / (now - started), "tokens_per_round": (tokens - len(requests)) / max(rounds, 1)}
    for name, seconds in (("ttft", first), ("itl", gaps or [now - started])):
        figures |= {f"{name}_p{share}": float(np.percentile(seconds, share)) * 1e3 for share in (50, 95)}
    return figures | {"preemptions": engine.stats()["preemptions"] - preemptions}


def run_trial(settings: dict[str, Any], design: Design, pair: int) -> dict[str, Any]:
    """The first pair also gives the outputs."""
    started = time.perf_counter()
    with Stepper(Setup(settings)) as engine:
        engine.generate([design.cases[0].tokens[:8]], SamplingParams(max_tokens=2, ignore_eos=True))
        trial: dict[str, Any] = {"cold_start_s": time.perf_counter() - started, "cells": {}}
        if pair == 0:
            trial["outputs"] = [out for cases in design.batches for out in _outputs(engine, cases, design.new_tokens)]

        def run(cell: Cell, new_tokens: int) -> dict[str, float]:
            changes = {"stop": (), "stop_token_ids": (), "ignore_eos": True, "seed": pair, "max_tokens": new_tokens}
            return _measure(engine, design.prompts(cell, pair), replace(engine.setup.sampling, **changes))  # type: ignore[arg-type]

        for cell in design.cells:
            if engine.setup.execution.variant.tuned or engine.setup.execution.compiled:
                run(cell, 2)  # loads the kernels for this cell's shapes; the references have none
            trial["cells"][cell.name] = run(cell, cell.new_tokens)
        stats = engine.stats()
    return trial | {
        key: stats[key] for key in ("path", "capacity_tokens", "streams", "memory_phases", "memory_warnings")
    }
