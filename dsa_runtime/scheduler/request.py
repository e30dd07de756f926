"""A request as the scheduler sees it. The scheduler is its one owner: all others get `RequestUpdate`s."""

import math
import secrets
from enum import Enum, auto

from dsa_runtime.cache.radix import keys_of, token_array
from dsa_runtime.config.sampling_params import STOP_TOKENS
from dsa_runtime.errors import DsaError
from dsa_runtime.scheduler.messages import EngineCoreRequest, FinishReason, RequestUpdate
from dsa_runtime.scheduler.output import LogitsSettings, NewRequest, PrefillChunk, Sample
from dsa_runtime.text.constraint import Constraint
from dsa_runtime.text.detokenizer import Detokenizer

MAX_TOP_K = 2**31 - 1


class RequestStatus(Enum):
    WAITING = auto()
    LOADING = auto()  # it holds an entry and pages, into which its prefix is being copied from the host tier
    RUNNING = auto()  # it holds an entry and pages
    PREEMPTED = auto()  # it has given those up, and waits again with the tokens that it has
    FINISHING = auto()  # it has ended, but still holds them, since a step in flight may use them
    FINISHED = auto()


_NEXT_STATUSES = {
    RequestStatus.WAITING: {RequestStatus.LOADING, RequestStatus.RUNNING, RequestStatus.FINISHED},
    RequestStatus.LOADING: {RequestStatus.RUNNING, RequestStatus.FINISHING},
    RequestStatus.RUNNING: {RequestStatus.PREEMPTED, RequestStatus.FINISHING},
    RequestStatus.PREEMPTED: {RequestStatus.LOADING, RequestStatus.RUNNING, RequestStatus.FINISHED},
    RequestStatus.FINISHING: {RequestStatus.FINISHED},
    RequestStatus.FINISHED: set(),
}


class Holdings:
    """What a running request holds, and how far its prefill has come. It runs ahead by the steps in flight."""

    def __init__(self, entry: int = 0, hit_length: int = 0, prefill_end: int = 0, flushes: int = 0) -> None:
        self.entry = entry  # in the device's request table
        self.pages: list[int] = []
        self.sliding_pages: dict[int, int] = {}  # by their number within the request
        self.sliding_pages_end = 0  # the number after the last one that the device knows
        self.snapshots: dict[int, int] = {}  # those that steps in flight take, by position
        self.cuts: set[int] = set()  # where a chunk must end, since a snapshot there will be wanted

        self.hit_length = hit_length  # the tokens that the prefix cache served
        self.prefill_end = prefill_end  # the tokens that the request had when it was admitted
        self.prefilled = hit_length  # by the chunks that have been scheduled
        self.published = hit_length  # to the prefix cache
        self.flushes = flushes  # of the prefix cache, before the request was admitted
        self.steps_in_flight = 0
        self.is_loading = False  # whether a copy from the host tier is writing to its pages


class Request:
    def __init__(self, given: EngineCoreRequest) -> None:
        self.id = given.id
        self.params = given.params
        self.namespace = given.namespace
        self.stop_tokens = given.stop_tokens
        self._constraint = None if given.grammar is None else Constraint(given.grammar, output=())
        self.processes_logits = given.params.processes_logits
        self.prompt_length = len(given.prompt)
        self.max_length = len(given.prompt) + given.params.max_tokens
        self.seed = secrets.randbits(64) if given.params.seed is None else given.params.seed % 2**64

        self.status = RequestStatus.WAITING
        self.is_finished = False  # whether it is FINISHING or FINISHED
        self.held = Holdings()
        self.tokens = token_array(given.prompt)  # and then the output
        self.keys = keys_of([], looks_ahead=False)  # `tokens` for the prefix tree, as far as it has asked for them
        self.prompt_logprobs: list[float] = []
        self.prompt_top_count = given.prompt_top_logprobs
        self.prompt_top_logprobs: list[dict[int, float]] = []
        self.cached_tokens: int | None = None  # at its first admission
        self.rounds = 0
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None

        self._stop_string: str | None = None
        self._detokenizer = None
        if given.tokenizer is not None:
            self._detokenizer = Detokenizer(
                given.tokenizer, self.params.stop or (), given.reply_phase, self.params.min_tokens
            )
        self._new_samples: list[Sample] = []
        self._new_texts: list[str] = []

    @property
    def is_in_queue(self) -> bool:
        return self.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)

    @property
    def device_stopped_with_it(self) -> bool:
        """Whether the device's state is that after `tokens`, once no step is in flight.

        The device runs on past an end that only the host can see, such as a stop string.
        """
        if self.finish_reason is None:
            return True
        if self.finish_reason == "abort":
            return False
        return self.tokens[-1] in self._device_stop_tokens() or len(self.tokens) == self.max_length

    def change_status(self, status: RequestStatus) -> None:
        assert status in _NEXT_STATUSES[self.status], f"a request cannot go from {self.status} to {status}"
        self.status = status

    def for_device(self) -> NewRequest:
        return NewRequest(
            entry=self.held.entry,
            max_length=self.max_length,
            stop_tokens=self._device_stop_tokens(),
            temperature=self.params.temperature,
            top_p=self.params.top_p,
            top_k=min(self.params.top_k, MAX_TOP_K),
            min_p=self.params.min_p,
            seed=self.seed,
            top_logprobs=self.params.top_logprobs,
            logits=self._logits_settings() if self.processes_logits else None,
        )

    def chunk(self, start: int, end: int) -> PrefillChunk:
        """A part of the request's prefill, for the device."""
        scored_end = min(end, self.prompt_length - 1)
        is_scored = self.params.prompt_logprobs and len(self.prompt_logprobs) < scored_end
        return PrefillChunk(
            entry=self.held.entry,
            start=start,
            tokens=self.tokens[start:end].tolist(),
            next_token=None if end == self.held.prefill_end else self.tokens[end],
            scored_rows=scored_end - start if is_scored else 0,
            top_logprobs=self.prompt_top_count if is_scored else 0,
        )

    def new_constraint(self) -> Constraint | None:
        """The request's place in its grammar, for one admission."""
        if self._constraint is not None:
            self._constraint = self._constraint.resumed(self.tokens[self.prompt_length :])
        return self._constraint

    def append(self, sample: Sample) -> None:
        """Add a token, and end the request if that token does."""
        if not math.isfinite(sample.logprob):
            cause = f"The model's logits are not finite at position {len(self.tokens)}."
            self.abort(DsaError(f"{cause} Check the checkpoint's weights and scales."))
            return
        self.tokens.append(sample.token)
        self._new_samples.append(sample)

        text = ""
        stopped = sample.token in self.stop_tokens
        if self._detokenizer is not None and not stopped:
            text = self._detokenizer.push(sample.token)
            stopped = self._detokenizer.stopped

        if stopped:
            self._finish("stop", text)
        elif len(self.tokens) == self.max_length:
            self._finish("length", text)
        else:
            self._new_texts.append(text)

    def abort(self, error: Exception | None = None) -> None:
        if not self.is_finished:
            self.error = error
            self._finish("abort", "")

    def take_update(self) -> RequestUpdate | None:
        """What is new since the last call, if anything is."""
        if not self._new_texts:
            return None
        update = RequestUpdate(
            request_id=self.id,
            samples=self._new_samples,
            texts=self._new_texts,
            finish_reason=self.finish_reason,
            prompt_logprobs=self.prompt_logprobs,
            prompt_top_logprobs=self.prompt_top_logprobs,
            cached_tokens=self.cached_tokens or 0,
            rounds=self.rounds,
            error=self.error,
            stop_string=self._stop_string,
        )
        self._new_samples = []
        self._new_texts = []
        return update

    def _logits_settings(self) -> LogitsSettings:
        params = self.params
        prompt = self.tokens[: self.prompt_length]
        return LogitsSettings(
            logit_bias=dict(params.logit_bias or {}),
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            min_length=self.prompt_length + params.min_tokens,
            stop_tokens=list(self.stop_tokens),
            prompt_tokens=[] if params.repetition_penalty == 1 else list(set(prompt)),
            output_tokens=self.tokens[self.prompt_length :].tolist(),
            is_constrained=self._constraint is not None,
        )

    def _device_stop_tokens(self) -> list[int]:
        return list(self.stop_tokens)[:STOP_TOKENS]

    def _finish(self, reason: FinishReason, text: str) -> None:
        if self._detokenizer is not None:
            text += self._detokenizer.finish()
            self._stop_string = self._detokenizer.stop_string
        self._new_texts.append(text)
        self.is_finished = True
        self.finish_reason = reason
        self.change_status(RequestStatus.FINISHED if self.is_in_queue else RequestStatus.FINISHING)
