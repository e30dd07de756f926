"""One request's way through its grammar."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from dsa_runtime.errors import DsaError
from dsa_runtime.text.grammar import Grammar
from dsa_runtime.text.grammar_errors import GrammarFault
from dsa_runtime.text.vocabulary import Mask


class Constraint:
    """Says which tokens may follow a request's output, and each path of drafts after it.

    Making one costs nothing. Its work is done by whichever thread asks for masks, one thread at a time.
    """

    def __init__(self, grammar: Grammar, output: Sequence[int], start: LLMatcher | None = None) -> None:
        """A preempted request has an `output` already, and its own matcher from before any token."""
        self._grammar = grammar
        self._unread = list(output)
        self._progress = None if grammar.gate is None else b""  # towards the end of the reasoning
        self._start = start
        self._matcher: LLMatcher | None = None

    def resumed(self, output: Sequence[int]) -> "Constraint":
        """The constraint for the same request's next admission.

        It keeps the lexer's states. Building those of a long output all at once would exceed llguidance's limits.
        """
        return Constraint(self._grammar, output, self._start)

    def masks(self, new_tokens: Sequence[int], paths: Sequence[Sequence[int]]) -> list[Mask | None]:
        """Add tokens to the output, and give a mask for each path. One that breaks the grammar itself gets None."""
        if self._start is None:
            self._start = self._grammar.new_matcher()
        if self._matcher is None:
            self._matcher = self._start.deep_copy()

        self._progress, tokens = self._past_reasoning([*self._unread, *new_tokens])
        self._unread = []
        self._matcher.consume_tokens(tokens)
        masks = [self._mask_after(self._matcher, path) for path in paths]
        if self._matcher.is_error():
            fault = GrammarFault.from_error(self._matcher.get_error())
            raise DsaError(f"The grammar could not go on: {fault.cause}")
        return masks

    def _past_reasoning(self, tokens: Sequence[int]) -> tuple[bytes | None, list[int]]:
        if self._grammar.gate is None:
            return None, list(tokens)
        return self._grammar.gate.advance(self._progress, tokens)

    def _mask_after(self, matcher: LLMatcher, path: Sequence[int]) -> Mask | None:
        progress, tokens = self._past_reasoning(path)
        if progress is not None:
            assert self._grammar.gate is not None
            return self._grammar.gate.mask(progress)

        consumed = matcher.try_consume_tokens(tokens)
        mask = None
        if consumed == len(tokens):
            mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
        matcher.rollback(consumed)
        return mask
