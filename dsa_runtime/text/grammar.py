"""Compiles a request's JSON Schema, regular expression or Lark grammar with llguidance."""

import json
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.errors import DsaError
from dsa_runtime.text.grammar_errors import GrammarFault, Unenforceable
from dsa_runtime.text.grammar_trial import trial_error
from dsa_runtime.text.misplaced_schema import refuse_misplaced_schema
from dsa_runtime.text.reasoning_gate import ReasoningGate
from dsa_runtime.text.schema_narrowing import narrowed
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.text.vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 2**18
SAFE_GRAMMAR_BYTES = 2**12  # too few to overflow a stack. A larger grammar is tried in another process first
COMPILE_SECONDS = 10  # for the verdict on a grammar
START_SECONDS = 1  # of one core, for a new matcher and its first mask. Each request takes that time again
MAX_LEXER_STATES = 750_000  # of one request, at about 800 bytes each. A bounded string needs 5 or 6 for each character
COMPILING_THREADS = 4
CACHED_VERDICTS = 64
# Enough for deep indentation. Without a bound, a model can fill all of max_tokens with blanks.
JSON_WHITESPACE = r"[\x20\x09\x0A\x0D]{1,40}"


@dataclass(frozen=True)
class Grammar:
    """A grammar that is known to compile. It has no state, so requests can share it."""

    source: str  # as llguidance reads it
    vocabulary: Vocabulary
    gate: ReasoningGate | None = None  # if the output begins with reasoning, which the grammar does not bind

    def new_matcher(self) -> LLMatcher:
        """A matcher before any token. Making one takes milliseconds or more, without the GIL.

        Requests must not share one, nor its `deep_copy`: all copies have one lexer, with one lock and one limit on its
        states, and fail together.
        """
        limits = LLParserLimits(max_lexer_states=MAX_LEXER_STATES, verbose_errors=False)
        return LLMatcher(self.vocabulary.trie, self.source, log_level=0, limits=limits)


class GrammarCompiler:
    """Checks grammars for one model on threads of its own, and keeps the latest verdicts. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos_tokens: Sequence[int]) -> None:
        self.vocabulary = Vocabulary(tokenizer, vocab, eos_tokens)
        self._threads = ThreadPoolExecutor(COMPILING_THREADS, thread_name_prefix="grammar")
        self._verdict = lru_cache(CACHED_VERDICTS)(self._start_checking)

    def compile(self, params: SamplingParams, after_reasoning: bool = False) -> Grammar:
        """The grammar that a request's settings ask for. One that cannot be enforced is refused with its cause."""
        field, source = _source(params)
        try:
            fault = self._verdict(source).result(COMPILE_SECONDS)
        except TimeoutError:
            self._verdict.cache_clear()  # a busy machine may be the cause, so the verdict is not kept
            raise DsaError(f"{field} takes more than {COMPILE_SECONDS} s to compile. Simplify it.") from None
        if fault is not None:
            position = fault.position if field == "grammar" else ""  # the Lark of the other fields is ours
            raise Unenforceable(f"{field} cannot be enforced: {position}{fault.cause}", fault.cause)
        return Grammar(source, self.vocabulary, self._gate if after_reasoning else None)

    @cached_property
    def _gate(self) -> ReasoningGate:
        return ReasoningGate(self.vocabulary)

    def _start_checking(self, source: str) -> Future[GrammarFault | None]:
        return self._threads.submit(_fault, Grammar(source, self.vocabulary))


def json_schema_text(schema: Mapping[str, Any]) -> str:
    """A schema as JSON with our options for llguidance, which can also follow `%json` in a Lark grammar.

    It keeps no options of the caller's, since some of them would let invalid output pass.
    """
    try:
        return json.dumps({**schema, "x-guidance": {"whitespace_pattern": JSON_WHITESPACE}}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise DsaError(f"json_schema cannot be written as JSON: {error}.") from error


def _source(params: SamplingParams) -> tuple[str, str]:
    """The field that holds a request's grammar, and that grammar as llguidance reads it."""
    if isinstance(params.json_schema, Mapping):
        if not params.json_schema.keys() & {"type", "properties"}:  # it may be a wrapper, which would allow any JSON
            refuse_misplaced_schema("json_schema", params.json_schema, "Give the schema itself.")
        _checked("json_schema", json_schema_text(params.json_schema))  # before any work on it
        text = _checked("json_schema", json_schema_text(narrowed(params.json_schema)))
        return "json_schema", LLMatcher.grammar_from_lark(f"start: %json {text}")
    if params.regex is not None:
        return "regex", LLMatcher.grammar_from_regex(_checked("regex", params.regex))
    assert params.grammar is not None
    return "grammar", LLMatcher.grammar_from_lark(_checked("grammar", params.grammar))


def _checked(field: str, text: str) -> str:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise DsaError(f"{field} is not valid Unicode at character {error.start + 1}.") from error
    if size > MAX_GRAMMAR_BYTES:
        raise DsaError(f"{field} has {size:,} bytes, and may have at most {MAX_GRAMMAR_BYTES:,}. Shorten it.")
    return text


def _fault(grammar: Grammar) -> GrammarFault | None:
    """Why a grammar cannot be enforced, or None if it can."""
    if len(grammar.source) > SAFE_GRAMMAR_BYTES and (error := trial_error(grammar.source, COMPILE_SECONDS)):
        return GrammarFault.from_error(error)
    started = time.thread_time()
    matcher = grammar.new_matcher()
    if matcher.is_error():
        return GrammarFault.from_error(matcher.get_error())

    # Some faults show only in use: a grammar that admits nothing, and one that cannot take back a rejected draft.
    allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    matcher.rollback(matcher.try_consume_tokens([int(np.flatnonzero(allowed)[-1])]))
    if matcher.is_error():
        return GrammarFault.from_error(matcher.get_error())
    if time.thread_time() - started > START_SECONDS:
        return GrammarFault(f"it takes more than {START_SECONDS} s to allow its first token. Simplify it.")
    return None
