"""Turns a caller's prompt into a checked request. It needs no weights, so mistakes surface before they load."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import msgspec

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.schema import check
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError, TooLong
from dsa_runtime.scheduler.messages import EngineCoreRequest
from dsa_runtime.text.chat.reasoning import ReplyPhase
from dsa_runtime.text.grammar import GrammarCompiler
from dsa_runtime.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, token ids or chat messages


class _Tokenized(NamedTuple):
    ids: Sequence[Any]  # not checked yet
    opens_reasoning: bool = False


@dataclass(frozen=True)
class InputProcessor:
    """Tokenizes prompts, and refuses requests that could never run. Any thread may use it."""

    shapes: Shapes
    tokenizer: Tokenizer | None  # None for a checkpoint without tokenizer.json
    default_params: SamplingParams
    cache_tokens: int | None  # None if no cache limits a request
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # the checkpoint's; only the server applies it

    @property
    def max_context(self) -> int:
        """The most tokens of one request, prompt and output together."""
        return min(self.shapes.max_positions, self.cache_tokens or self.shapes.max_positions)

    def process(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        namespace: str | None = None,
        reply_phase: ReplyPhase = ReplyPhase.CONTENT,
    ) -> EngineCoreRequest:
        """`reply_phase` says where the reply begins, for a chat that the caller has rendered."""
        if params is None:
            params = self.default_params
        if not isinstance(params, SamplingParams):
            raise DsaError(f"The sampling settings must be a SamplingParams, not {type(params).__name__}.")
        ids, opens_reasoning = self._tokenize(prompt)
        tokens = self._checked_ids(ids)
        if not tokens:
            raise DsaError("The prompt is empty. Give at least one token.")
        stop_tokens = list(params.stop_token_ids or ())
        self._require_known("stop_token_ids", stop_tokens)
        self._require_known("logit_bias", params.logit_bias or ())
        _require_room(len(tokens), params, self.shapes.max_positions, "the model's context")
        if self.cache_tokens is not None:
            _require_room(len(tokens), params, self.cache_tokens, "the cache", ", or raise cache.tokens")
        if params.stop and self.tokenizer is None:
            raise DsaError("stop strings need a tokenizer, and the model has none. Use stop_token_ids.")

        if params.has_grammar or not params.ignore_eos:  # nothing can follow a grammar's end
            stop_tokens += self._eos_tokens
        namespace = check("namespace", namespace, str | None)
        grammar = None
        if params.has_grammar:
            grammar = self._grammars.compile(params, opens_reasoning or reply_phase is ReplyPhase.REASONING)
        return EngineCoreRequest(
            tokens, params, frozenset(stop_tokens), self.tokenizer, namespace, reply_phase=reply_phase, grammar=grammar
        )

    def compile_grammar(self, params: SamplingParams) -> None:
        """Refuse a grammar that cannot be enforced, as `process` would."""
        self._grammars.compile(params)

    @property
    def _eos_tokens(self) -> list[int]:
        return [token for token in self.shapes.eos_tokens if token < self.shapes.vocab]

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        if self.tokenizer is None:
            raise DsaError("Structured output needs a tokenizer, and the model has no tokenizer.json.")
        return GrammarCompiler(self.tokenizer, self.shapes.vocab, self._eos_tokens)

    def _require_known(self, name: str, tokens: Collection[int]) -> None:
        for token in min(tokens, default=0), max(tokens, default=0):
            if not 0 <= token < self.shapes.vocab:
                raise DsaError(f"{name} holds the token id {token}, out of the range 0 to {self.shapes.vocab - 1}.")

    @cached_property
    def _list_of_known_ids(self) -> Any:
        return list[Annotated[int, msgspec.Meta(ge=0, lt=self.shapes.vocab)]]

    def _checked_ids(self, ids: Sequence[Any]) -> list[int]:
        """A prompt's token ids. Its first token waits for this, so a list without faults is checked in one pass."""
        try:
            return msgspec.convert(ids, self._list_of_known_ids)
        except msgspec.ValidationError:
            tokens = check("token_ids", list(ids), tuple[int, ...])  # which also takes NumPy's integers
            self._require_known("The prompt", tokens)
            return list(tokens)

    def _tokenize(self, prompt: Any) -> _Tokenized:
        if hasattr(prompt, "tolist"):  # an array or a tensor of ids
            prompt = prompt.tolist()
        if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
            raise DsaError(f"A prompt is text, a list of token ids or a list of messages, not {type(prompt).__name__}.")
        if not prompt:
            return _Tokenized([])
        if not isinstance(prompt, str) and not isinstance(prompt[0], Mapping):
            return _Tokenized(prompt)

        if self.tokenizer is None:
            raise DsaError("The model has no tokenizer.json, so it cannot read text. Give token ids.")
        if isinstance(prompt, str):
            return _Tokenized(self.tokenizer.encode(prompt, context=self.shapes.max_positions))
        for index, message in enumerate(check("messages", prompt, tuple[dict, ...])):
            check(f"messages[{index}].role", message.get("role"), str)
            if "tool_calls" not in message:
                check(f"messages[{index}].content", message.get("content"), str)
        chat = self.tokenizer.render_chat(prompt)
        tokens = self.tokenizer.encode(chat.text, special_tokens=False, context=self.shapes.max_positions)
        return _Tokenized(tokens, chat.in_reasoning)


def _require_room(prompt_length: int, params: SamplingParams, limit: int, place: str, remedy: str = "") -> None:
    if prompt_length + params.max_tokens > limit:
        raise TooLong(
            f"The request can never fit: {prompt_length} prompt tokens and max_tokens={params.max_tokens} exceed "
            f"the {limit} tokens of {place}. Shorten the prompt or lower max_tokens{remedy}."
        )
