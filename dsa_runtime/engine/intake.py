"""Turns a caller's prompt into a checked request. It needs no weights, so mistakes surface before they load."""

from collections.abc import Mapping, Sequence
from typing import Any

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.schema import check
from dsa_runtime.errors import DsaError, TooLong
from dsa_runtime.scheduler.request import Request
from dsa_runtime.text.detokenizer import Detokenizer
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.source import Source

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, token ids or chat messages


class Intake:
    def __init__(self, source: Source) -> None:
        self.shapes, self.tokenizer = source.shapes, None
        if source.folder is not None and (source.folder / "tokenizer.json").exists():
            self.tokenizer = Tokenizer(source.folder)

    def request(self, prompt: Prompt, params: SamplingParams, pool_tokens: int | None = None) -> Request:
        if not isinstance(params, SamplingParams):
            raise DsaError(f"The sampling settings must be a SamplingParams, not {type(params).__name__}.")
        tokens = self._tokens(prompt)
        if not tokens:
            raise DsaError("The prompt is empty. Give at least one token.")
        stop_tokens = params.stop_token_ids or ()
        for name, ids in (("The prompt", tokens), ("stop_token_ids", stop_tokens)):
            if bad := [token for token in ids if not 0 <= token < self.shapes.vocab]:
                raise DsaError(f"{name} holds the token id {bad[0]}, out of the range 0 to {self.shapes.vocab - 1}.")
        for limit, owner, remedy in (
            (self.shapes.max_positions, "the model's context", ""),
            (pool_tokens, "the cache", ", or raise cache.tokens"),
        ):
            if limit is not None and len(tokens) + params.max_tokens > limit:
                raise TooLong(
                    f"The request can never fit: {len(tokens)} prompt tokens and max_tokens={params.max_tokens} exceed "
                    f"the {limit} tokens of {owner}. Shorten the prompt or lower max_tokens{remedy}."
                )
        if params.stop and self.tokenizer is None:
            raise DsaError("stop strings need a tokenizer, and the model has none. Use stop_token_ids.")
        eos = () if params.ignore_eos else (token for token in self.shapes.eos_tokens if token < self.shapes.vocab)
        text = None if self.tokenizer is None else Detokenizer(self.tokenizer, params.stop or ())
        return Request(tokens, params, frozenset((*stop_tokens, *eos)), text)

    def _tokens(self, prompt: Any) -> list[int]:
        if hasattr(prompt, "tolist"):  # an array or a tensor of ids
            prompt = prompt.tolist()
        if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
            raise DsaError(f"A prompt is text, a list of token ids or a list of messages, not {type(prompt).__name__}.")
        if not prompt:
            return []
        if not isinstance(prompt, str) and not isinstance(prompt[0], Mapping):
            plain = all(type(token) is int for token in prompt)
            return list(prompt if plain else check("token_ids", prompt, tuple[int, ...]))
        if self.tokenizer is None:
            raise DsaError("The model has no tokenizer.json, so it cannot read text. Give token ids.")
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, context=self.shapes.max_positions)
        for index, message in enumerate(check("messages", prompt, tuple[dict, ...])):
            check(f"messages[{index}].role", message.get("role"), str)
            if "tool_calls" not in message:
                check(f"messages[{index}].content", message.get("content"), str)
        return self.tokenizer.encode_chat(prompt, context=self.shapes.max_positions)
