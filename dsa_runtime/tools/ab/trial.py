"""One arm's run, from a cold start."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from dsa_runtime.config.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.tools.ab.design import Case, Design
from dsa_runtime.tools.driver import Driver

REPORTED_STATS = "path", "capacity_tokens", "streams", "memory_phases", "memory_warnings"


def run_trial(settings: dict[str, Any], design: Design, pair: int) -> dict[str, Any]:
    """Start an engine and time each cell. The first pair also gives the outputs."""
    started = time.perf_counter()
    with EngineCore(preflight(settings)) as core:
        driver = Driver(core)
        driver.generate([design.cases[0].tokens[:8]], SamplingParams(max_tokens=2, ignore_eos=True))
        trial: dict[str, Any] = {"cold_start_s": time.perf_counter() - started, "cells": {}}
        if pair == 0:
            trial["outputs"] = [out for cases in design.batches for out in _outputs(driver, cases, design.new_tokens)]

        params = replace(core.inputs.default_params, stop=(), stop_token_ids=(), ignore_eos=True, seed=pair)
        execution = core.config.execution
        for cell in design.cells:
            prompts = design.prompts(cell, pair)
            if execution.variant.tuned or execution.compiled:  # load the kernels for this cell's shapes
                _measure(driver, prompts, replace(params, max_tokens=2))
            trial["cells"][cell.name] = _measure(driver, prompts, replace(params, max_tokens=cell.new_tokens))
        stats = core.stats()
    return trial | {key: stats[key] for key in REPORTED_STATS}


def _outputs(driver: Driver, cases: list[Case], new_tokens: int) -> list[dict[str, Any]]:
    """The cases' greedy outputs, with the logprobs from which the margin of a divergence can be read."""
    params = SamplingParams(max_tokens=new_tokens, top_logprobs=MAX_TOP_LOGPROBS)
    outputs = driver.generate([case.tokens for case in cases], params)
    tokenizer = driver.core.inputs.tokenizer
    return [
        {
            "prompt": case.text or (None if tokenizer is None else tokenizer.backend.decode(case.tokens)),
            "text": output.text,
            "token_ids": output.token_ids,
            "finish_reason": output.finish_reason,
            "logprobs": output.logprobs,
            "top_logprobs": [list(likeliest.items()) for likeliest in output.top_logprobs or ()],
        }
        for case, output in zip(cases, outputs, strict=True)
    ]


def _measure(driver: Driver, prompts: list[list[int]], params: SamplingParams) -> dict[str, float]:
    """Throughput and latencies of requests that all arrive at once. The tokens of one round share its time equally."""
    earlier_preemptions = driver.core.stats()["preemptions"]
    collectors = driver.add_cold(prompts, params)
    started = now = time.perf_counter()
    first_token_seconds = []
    gap_seconds = []
    latest = dict.fromkeys(collectors, (0, started))  # of the unfinished requests: their tokens, and when those came
    while latest:
        driver.step()
        now = time.perf_counter()
        for collector, (known_tokens, then) in list(latest.items()):
            if collector.error is not None:
                raise collector.error
            if new_tokens := collector.generated_tokens - known_tokens:
                if known_tokens:
                    gap_seconds += [(now - then) / new_tokens] * new_tokens
                else:
                    first_token_seconds.append(now - started)
                latest[collector] = collector.generated_tokens, now
            if collector.finish_reason:
                del latest[collector]

    tokens = len(collectors) * params.max_tokens
    rounds = sum(collector.rounds for collector in collectors)
    figures = {"throughput": tokens / (now - started), "tokens_per_round": (tokens - len(collectors)) / max(rounds, 1)}
    for name, seconds in {"ttft": first_token_seconds, "itl": gap_seconds or [now - started]}.items():
        for percentile in 50, 95:
            figures[f"{name}_p{percentile}"] = float(np.percentile(seconds, percentile)) * 1e3
    return figures | {"preemptions": driver.core.stats()["preemptions"] - earlier_preemptions}
