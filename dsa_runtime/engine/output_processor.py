"""A front end's copy of its requests' results, which it builds from the core's updates."""

from collections.abc import Iterable
from dataclasses import dataclass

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


class OutputCollector:
    """One request's results so far. They only grow, and a delta comes after all that belongs to it."""

    def __init__(self, request: EngineCoreRequest) -> None:
        self.request = request
        self.deltas: list[Delta] = []
        self.logprobs: list[float] = []  # one for each token
        self.top_logprobs: list[dict[int, float]] = []
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[dict[int, float]] = []
        self.cached_tokens = 0
        self.rounds = 0
        self.error: Exception | None = None

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.deltas[-1].finish_reason if self.deltas else None

    @property
    def generated_tokens(self) -> int:
        return len(self.logprobs)

    def add(self, update: RequestUpdate) -> None:
        self.logprobs += update.logprobs
        self.top_logprobs += update.top_logprobs
        self.prompt_logprobs = update.prompt_logprobs
        self.prompt_top_logprobs = update.prompt_top_logprobs
        self.cached_tokens = update.cached_tokens
        self.rounds = update.rounds
        self.error = update.error
        self.deltas += update.deltas

    def output(self) -> Output:
        """The output of a request that has ended. It raises the request's error, if there is one."""
        assert self.finish_reason is not None
        if self.error is not None:
            raise self.error
        params = self.request.params
        return Output(
            text=None if self.request.tokenizer is None else "".join(delta.text for delta in self.deltas),
            token_ids=[token for delta in self.deltas for token in delta.token_ids],
            finish_reason=self.finish_reason,
            logprobs=self.logprobs if params.logprobs or params.top_logprobs else None,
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
                if collector.finish_reason is not None:
                    del self._collectors[update.request_id]

    def fail_all(self, error: Exception) -> None:
        """End every request with an error. An interrupt may have made some miss the update that ended them."""
        for request_id in list(self._collectors):
            collector = self._collectors.pop(request_id)
            if collector.finish_reason is None:
                collector.error = error
                collector.deltas.append(Delta("", [], "abort"))
