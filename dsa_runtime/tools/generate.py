"""The generate command."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from dsa_runtime.config.sampling_params import GRAMMAR_FIELDS, SamplingParams
from dsa_runtime.engine.engine import Engine, Generation
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.engine.workers import RankLost
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.prompt_file import PromptLine


def generate(config: Mapping[Any, Any], lines: Sequence[PromptLine], stops: Sequence[str], as_json: bool) -> int:
    """Print each line's output, and return the exit code. A line that fails is named, and the others go on."""
    checked = preflight(config)
    params_by_line = []
    for line in lines:
        with blame(line.place):
            params = _params_of(line, checked.inputs.default_params, stops)
            checked.inputs.process(line.prompt, params, line.namespace)
        params_by_line.append(params)
    for warning in sorted({warning for line in lines for warning in line.warnings}):
        print(f"warning  {warning}", file=sys.stderr)
    layout = checked.config.layout
    caveat = {"ranks": layout.describe()} if layout.alone else {}

    code = 0
    with Engine(checked) as engine:
        started = time.perf_counter()
        generations = [
            engine.submit(line.prompt, params, namespace=line.namespace)
            for line, params in zip(lines, params_by_line, strict=True)
        ]
        for line, generation in zip(lines, generations, strict=True):
            try:
                if as_json:
                    print(json.dumps(asdict(generation.result()) | caveat), flush=True)
                else:
                    _print_heading(line, is_one_of_several=len(lines) > 1)
                    _stream(generation, as_text=checked.inputs.tokenizer is not None)
            except RankLost:  # no other line can go on
                raise
            except DsaError as error:
                _report_failure(f"{line.place}: {error}", as_json)
                code = 2
        print(_summary(engine.stats(), time.perf_counter() - started), *caveat.values(), sep="; ", file=sys.stderr)
    return code


def _params_of(line: PromptLine, defaults: SamplingParams, stops: Sequence[str]) -> SamplingParams:
    given = line.sampling or {}
    if any(key in given for key in GRAMMAR_FIELDS):  # a line's grammar replaces the command's, of whatever kind
        given = dict.fromkeys(GRAMMAR_FIELDS) | given
    params = SamplingParams(**vars(defaults) | given)
    return replace(params, stop=[*(params.stop or ()), *stops])


def _print_heading(line: PromptLine, is_one_of_several: bool) -> None:
    if is_one_of_several:
        print(f"--- {line.place}", flush=True)
    if isinstance(line.prompt, str) and sys.stdout.isatty():  # it helps a reader, but is no part of the output
        print(f"\n{line.prompt}", end="", file=sys.stderr, flush=True)


def _report_failure(message: str, as_json: bool) -> None:
    """A prompt that fails still ends a line of the output, so the later results keep their places."""
    print(json.dumps({"error": message}) if as_json else "", flush=True)
    print(f"dsa-runtime: error: {message}", file=sys.stderr)


def _summary(stats: dict[str, Any], seconds: float) -> str:
    tokens = stats["generated_tokens"]
    parts = [f"{tokens:,} tokens in {seconds:.2f} s, {tokens / seconds:,.1f} tokens/s"]
    if stats["tokens_per_round"] and stats["acceptance_by_position"]:
        shares = " ".join(f"{share:.0%}" for share in stats["acceptance_by_position"])
        parts.append(f"{stats['tokens_per_round']:.2f} tokens a round, accepted by position {shares}")
    if stats["launches_per_round"]:
        parts.append(f"launches a round {stats['launches_per_round']:g}, streams {stats['streams']['round']}")
    return "; ".join(parts)


def _stream(generation: Generation, as_text: bool) -> None:
    for delta in generation:
        print(delta.text if as_text else "".join(f"{token} " for token in delta.token_ids), end="", flush=True)
    print(flush=True)
