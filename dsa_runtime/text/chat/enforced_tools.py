"""Decides which tools' schemas a reply's grammar enforces: all strict ones, and for a forced call any that it can."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.text.chat.call_rules import ArgumentRules, argument_rules, shared_terminals
from dsa_runtime.text.chat.conversation import Json
from dsa_runtime.text.chat.markup import CallMarkup
from dsa_runtime.text.chat.tool_schema import ToolSchema
from dsa_runtime.text.grammar import COMPILE_SECONDS, MAX_GRAMMAR_BYTES, json_schema_text
from dsa_runtime.text.grammar_errors import Unenforceable
from dsa_runtime.text.misplaced_schema import refuse_misplaced_parameters
from dsa_runtime.text.schema_narrowing import narrowed

MAX_OPTIONAL_BYTES = MAX_GRAMMAR_BYTES // 2  # the rules of tools that are not strict may fill the grammar so far
MAX_OPTIONAL_TOOLS = 256

Compiler = Callable[[SamplingParams], object]  # the engine's, which has the cache and the limits


@dataclass(frozen=True)
class _Candidate:
    """A tool whose rules llguidance has yet to see."""

    name: str
    is_strict: bool
    rules: ArgumentRules
    schema_text: str  # bare strings bypass llguidance's reading of schemas, so it must also accept the whole one


def enforced_tools(
    functions: Mapping[str, Json], is_forced: bool, markup: CallMarkup, compiler: Compiler
) -> dict[str, ArgumentRules]:
    """The rules for the arguments of each such tool, by its name. A strict tool that can have none is refused."""
    for function in functions.values():
        if is_forced or function.get("strict"):
            refuse_misplaced_parameters(function)

    deadline = time.monotonic() + COMPILE_SECONDS
    candidates = _strict_candidates(functions, markup, deadline)
    if is_forced:
        candidates += _optional_candidates(functions, markup, candidates, deadline)

    enforced = {candidate.name: candidate.rules for candidate in candidates}
    for candidate, cause in _faults(candidates, markup, compiler, deadline):
        if candidate.is_strict:
            raise DsaError(f"{_refusal(candidate.name)}: {cause}")
        del enforced[candidate.name]
    return enforced


def _refusal(name: str) -> str:
    return f"The strict tool {name} cannot be enforced"


def _strict_candidates(functions: Mapping[str, Json], markup: CallMarkup, deadline: float) -> list[_Candidate]:
    candidates = []
    size = 0
    for number, (name, function) in enumerate(functions.items()):
        if function.get("strict"):
            with blame(_refusal(name)):
                candidates.append(_candidate(number, function, markup))
            size += len(candidates[-1].rules.lark)
            if size > MAX_GRAMMAR_BYTES:
                raise DsaError(f"The strict tools' grammar has more than {MAX_GRAMMAR_BYTES:,} bytes. Send fewer.")
            if time.monotonic() > deadline:
                raise DsaError(f"The strict tools take more than {COMPILE_SECONDS} s to compile. Simplify them.")
    return candidates


def _optional_candidates(
    functions: Mapping[str, Json], markup: CallMarkup, strict: Sequence[_Candidate], deadline: float
) -> list[_Candidate]:
    """Nothing was promised of these tools' arguments, so any that are left out simply stay free."""
    candidates = []
    room = MAX_OPTIONAL_BYTES - sum(len(candidate.rules.lark) for candidate in strict)
    others = [(number, function) for number, function in enumerate(functions.values()) if not function.get("strict")]
    for number, function in others[:MAX_OPTIONAL_TOOLS]:
        if time.monotonic() > deadline:
            break
        with suppress(DsaError):
            candidate = _candidate(number, function, markup)
            if len(candidate.rules.lark) <= room:
                candidates.append(candidate)
                room -= len(candidate.rules.lark)
    return candidates


def _candidate(number: int, function: Json, markup: CallMarkup) -> _Candidate:
    is_strict = bool(function.get("strict"))
    schema = ToolSchema(narrowed(function.get("parameters") or {}), is_strict)
    schema_text = json_schema_text(schema.whole())
    if len(schema_text) > MAX_GRAMMAR_BYTES:
        raise DsaError(f"its schema has more than {MAX_GRAMMAR_BYTES:,} bytes. Shorten it.")
    rules = argument_rules(f"tool_{number}", schema.arguments(), markup)
    return _Candidate(function["name"], is_strict, rules, schema_text)


def _faults(
    candidates: Sequence[_Candidate], markup: CallMarkup, compiler: Compiler, deadline: float
) -> Iterator[tuple[_Candidate, str]]:
    """The candidates that llguidance refuses, with the cause. Compiling is slow, so they are found by bisection."""
    if not candidates:
        return
    if time.monotonic() > deadline:
        for candidate in candidates:
            yield candidate, f"the tools take more than {COMPILE_SECONDS} s to compile. Simplify them."
        return

    cause = _fault(_trial_grammar(candidates, markup), compiler)
    if cause is None:
        return
    if len(candidates) == 1:
        yield candidates[0], cause
        return
    middle = len(candidates) // 2
    yield from _faults(candidates[:middle], markup, compiler, deadline)
    yield from _faults(candidates[middle:], markup, compiler, deadline)


def _fault(lark: str, compiler: Compiler) -> str | None:
    try:
        compiler(SamplingParams(grammar=lark))
    except Unenforceable as error:
        return error.cause
    except DsaError as error:
        return str(error)
    return None


def _trial_grammar(candidates: Sequence[_Candidate], markup: CallMarkup) -> str:
    """A grammar that is only compiled. It has each tool's whole schema and its rules."""
    sequence = []
    rules = shared_terminals(markup)
    for candidate in candidates:
        schema_rule = f"{candidate.rules.start}_schema"
        sequence += [schema_rule, candidate.rules.start]
        rules += f"{schema_rule}: %json {candidate.schema_text}\n{candidate.rules.lark}"
    return f'start: "trial" {" ".join(sequence)}\n{rules}'
