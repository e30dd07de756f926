"""A request as the host sees it, and what it gives back."""

import math
import secrets
from dataclasses import dataclass
from typing import Literal

from dsa_runtime.cache.radix import keys_of
from dsa_runtime.config.sampling_params import STOP_TOKENS, SamplingParams
from dsa_runtime.errors import DsaError
from dsa_runtime.text.detokenizer import Detokenizer

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Output:
    text: str | None  # None without a tokenizer
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    prompt_logprobs: list[float] | None
    cached_tokens: int
    rounds: int


@dataclass(frozen=True)
class Delta:
    """What a request has added since its previous delta."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None


class Request:
    def __init__(
        self, prompt: list[int], params: SamplingParams, stop_tokens: frozenset[int], text: Detokenizer | None
    ) -> None:
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.params, self.stop_tokens, self.text = params, stop_tokens, text
        self.limit = len(prompt) + params.max_tokens
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.prompt_logprobs: list[float] = []
        self.deltas: list[Delta] = []
        self.rounds = 0
        self.namespace: str | None = None
        self.cached_tokens: int | None = None  # at its first admission
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None  # why it was aborted, unless its caller asked for that
        # The scheduler's fields. They run ahead of `tokens` by the steps in flight.
        self.entry = 0  # in the device's request table
        self.pages: list[int] = []
        self.window_pages: dict[int, int] = {}  # of the drafter's sliding window, by their number within the request
        self.window_end = 0  # the number after the last that the device knows
        self.checkpoints: dict[int, int] = {}  # that steps in flight save, by position
        self.cuts: set[int] = set()  # where a chunk must end, since a checkpoint there will be wanted
        self.hit_length = 0  # at its latest admission
        self.prefill_end = 0
        self.prefilled = 0
        self.published = 0
        self.flushes = 0  # of the prefix cache, before its admission
        self.keys = keys_of([], looks_ahead=False)
        self.in_flight = 0  # steps

    def append(self, token: int, logprob: float, likeliest: dict[int, float]) -> None:
        if not math.isfinite(logprob):
            cause = f"The model's logits are not finite at position {len(self.tokens)}."
            return self.abort(DsaError(f"{cause} Check the checkpoint's weights and scales."))
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.top_logprobs.append(likeliest)
        is_stop = token in self.stop_tokens
        text = "" if self.text is None or is_stop else self.text.push(token)
        if is_stop or (self.text is not None and self.text.stopped):
            self._end("stop", text, [token])
        elif len(self.tokens) == self.limit:
            self._end("length", text, [token])
        else:
            self.deltas.append(Delta(text, [token]))

    @property
    def in_step_with_device(self) -> bool:
        """Once no step is in flight. The device runs on past an end that only the host can see."""
        stopped = self.tokens[-1] in list(self.stop_tokens)[:STOP_TOKENS] or len(self.tokens) == self.limit
        return self.finish_reason is None or (self.finish_reason != "abort" and stopped)

    def abort(self, error: Exception | None = None) -> None:
        if self.finish_reason is None:
            self.error = error
            self._end("abort", "", [])

    def _end(self, reason: FinishReason, text: str, tokens: list[int]) -> None:
        self.deltas.append(Delta(text + ("" if self.text is None else self.text.finish()), tokens, reason))
        self.finish_reason = reason  # last, since other threads take it to mean that all else is there

    def output(self) -> Output:
        assert self.finish_reason is not None
        params = self.params
        return Output(
            text=None if self.text is None else "".join(delta.text for delta in self.deltas),
            token_ids=self.tokens[self.prompt_length :],
            finish_reason=self.finish_reason,
            logprobs=self.logprobs if params.logprobs or params.top_logprobs else None,
            top_logprobs=self.top_logprobs if params.top_logprobs else None,
            prompt_logprobs=self.prompt_logprobs if params.prompt_logprobs else None,
            cached_tokens=self.cached_tokens or 0,
            rounds=self.rounds,
        )
