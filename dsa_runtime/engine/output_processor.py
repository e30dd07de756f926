"""A front end's copy of its requests' results, which it builds from the core's updates."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import overload

from dsa_runtime.scheduler.messages import Delta, EngineCoreRequest, FinishReason, RequestUpdate


@dataclass(frozen=True)
class Output:
    """All that a request has produced. docs/interface.md describes each field."""

    text: str | None
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    prompt_logprobs: list[float] | None
    cached_tokens: int
    rounds: int


class Deltas(Sequence[Delta]):
    """A request's deltas: one for each token, and one more for an abort.

    They are packed into arrays, since the garbage collector would stall every stream while it walked an object for
    each token. One thread may read while another adds.
    """

    def __init__(self) -> None:
        self.token_ids = array("q")
        self.finish_reason: FinishReason | None = None
        self._text = bytearray()
        self._text_bounds = array("q", [0])
        self._last: tuple[int, FinishReason] | None = None  # the last delta's number, and its reason

    def __len__(self) -> int:
        return len(self._text_bounds) - 1

    @overload
    def __getitem__(self, index: int) -> Delta: ...

    @overload
    def __getitem__(self, index: slice) -> list[Delta]: ...

    def __getitem__(self, index: int | slice) -> Delta | list[Delta]:
        numbers = range(len(self))
        if isinstance(index, slice):
            return [self._delta(number) for number in numbers[index]]
        return self._delta(numbers[index])

    @property
    def text(self) -> str:
        return self._text.decode()

    def add_texts(self, texts: list[str], finish_reason: FinishReason | None) -> None:
        """Complete a delta for each text. Their tokens must be there already."""
        if finish_reason is not None:
            self._last = (len(self) + len(texts) - 1, finish_reason)
        for text in texts:
            self._text += text.encode()
            self._text_bounds.append(len(self._text))
        self.finish_reason = finish_reason

    def _delta(self, number: int) -> Delta:
        text = self._text[self._text_bounds[number] : self._text_bounds[number + 1]].decode()
        token_ids = self.token_ids[number : number + 1].tolist()
        if self._last is not None and self._last[0] == number:
            return Delta(text, token_ids, self._last[1])
        return Delta(text, token_ids)


class OutputCollector:
    """One request's results so far. They only grow, and a delta comes after all that belongs to it."""

    def __init__(self, request: EngineCoreRequest) -> None:
        self.request = request
        self.deltas = Deltas()
        self._keeps_logprobs = request.params.logprobs or request.params.top_logprobs > 0
        self.logprobs: list[float] = []  # one for each token, if the request asks for them
        self.top_logprobs: list[dict[int, float]] = []
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[dict[int, float]] = []
        self.cached_tokens = 0
        self.rounds = 0
        self.error: Exception | None = None
        self.stop_string: str | None = None  # the one that has ended it

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.deltas.finish_reason

    @property
    def generated_tokens(self) -> int:
        return len(self.deltas.token_ids)

    def add(self, update: RequestUpdate) -> None:
        for sample in update.samples:
            self.deltas.token_ids.append(sample.token)
        if self._keeps_logprobs:
            self.logprobs += [sample.logprob for sample in update.samples]
            self.top_logprobs += [sample.top_logprobs for sample in update.samples]
        self.prompt_logprobs = update.prompt_logprobs
        self.prompt_top_logprobs = update.prompt_top_logprobs
        self.cached_tokens = update.cached_tokens
        self.rounds = update.rounds
        self.error = update.error
        self.stop_string = update.stop_string
        self.deltas.add_texts(update.texts, update.finish_reason)

    def output(self) -> Output:
        """The output of a request that has ended. It raises the request's error, if there is one."""
        assert self.finish_reason is not None
        if self.error is not None:
            raise self.error
        params = self.request.params
        return Output(
            text=None if self.request.tokenizer is None else self.deltas.text,
            token_ids=self.deltas.token_ids.tolist(),
            finish_reason=self.finish_reason,
            logprobs=self.logprobs if self._keeps_logprobs else None,
            top_logprobs=self.top_logprobs if params.top_logprobs else None,
            prompt_logprobs=self.prompt_logprobs if params.prompt_logprobs else None,
            cached_tokens=self.cached_tokens,
            rounds=self.rounds,
        )


class OutputProcessor:
    """Hands each update to its request's collector, and forgets a request once it has ended."""

    def __init__(self) -> None:
        self._collectors: dict[int, OutputCollector] = {}

    def __contains__(self, request_id: int) -> bool:
        """Whether a request is tracked and has not ended."""
        return request_id in self._collectors

    def track(self, request: EngineCoreRequest) -> OutputCollector:
        """Make a request's collector. That must happen before the core gets the request."""
        collector = self._collectors[request.id] = OutputCollector(request)
        return collector

    def forget(self, request_id: int) -> None:
        self._collectors.pop(request_id, None)

    def process(self, updates: Iterable[RequestUpdate]) -> None:
        for update in updates:
            if (collector := self._collectors.get(update.request_id)) is not None:
                collector.add(update)
                if update.finish_reason is not None:
                    del self._collectors[update.request_id]

    def fail_all(self, error: Exception) -> None:
        """End every request with an error. An interrupt may have made some miss the update that ended them."""
        for request_id in list(self._collectors):
            collector = self._collectors.pop(request_id)
            if collector.finish_reason is None:
                collector.error = error
                collector.deltas.add_texts([""], "abort")
