"""The metrics that follow each request through the engine, under vLLM's names."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from dsa_runtime.engine.output_processor import OutputCollector

MODEL_LABEL = "model_name"
SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300, 1200
TOKENS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]


@dataclass
class _Times:
    """The moments in a request's life so far, by `time.perf_counter`."""

    arrived: float  # its call reached the server
    queued: float  # it was handed to the engine
    is_scheduled: bool = False
    latest_token: float | None = None


class RequestMetrics:
    """Latencies and lengths, which `AsyncEngine` reports as they happen. Only the event loop calls it."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.registry = CollectorRegistry()
        self._times: dict[int, _Times] = {}  # by request id

        self._queue_time = self._histogram("request_queue_time_seconds", "A request's wait for its first step")
        self._first_token = self._histogram("time_to_first_token_seconds", "From a call to a request's first token")
        self._between_tokens = self._histogram("inter_token_latency_seconds", "Between a request's successive outputs")
        self._latency = self._histogram("e2e_request_latency_seconds", "From a call to a request's end")
        self._prompt_length = self._histogram("request_prompt_tokens", "The prompts of ended requests", TOKENS)
        self._output_length = self._histogram("request_generation_tokens", "The outputs of ended requests", TOKENS)
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached or computed").labels(model)
        self._queries = self._counter("prefix_cache_queries", "Prompt tokens sought in the cache").labels(model)
        self._hits = self._counter("prefix_cache_hits", "Prompt tokens found in the cache").labels(model)
        self._ended = self._counter("request_success", "Requests that have ended", "finished_reason")

    def on_queued(self, request_id: int, arrived: float) -> None:
        self._times[request_id] = _Times(arrived, queued=time.perf_counter())

    def on_scheduled(self, request_ids: Iterable[int], now: float) -> None:
        """A step has admitted these requests. One that returns after a preemption is not counted again."""
        for request_id in request_ids:
            times = self._times.get(request_id)
            if times is not None and not times.is_scheduled:
                times.is_scheduled = True
                self._queue_time.observe(max(now - times.queued, 0))  # it may have come just as the step began

    def on_tokens(self, collector: OutputCollector, now: float) -> None:
        """A step has given a request one token or several."""
        times = self._times[collector.request.id]
        if times.latest_token is None:
            self._first_token.observe(now - times.arrived)
            self._prompt_tokens.inc(len(collector.request.prompt))
            self._queries.inc(len(collector.request.prompt))
            self._hits.inc(collector.cached_tokens)
        else:
            self._between_tokens.observe(now - times.latest_token)
        times.latest_token = now

    def on_ended(self, collector: OutputCollector, now: float) -> None:
        times = self._times.pop(collector.request.id)
        self._latency.observe(now - times.arrived)
        self._prompt_length.observe(len(collector.request.prompt))
        self._output_length.observe(collector.generated_tokens)
        reason = "error" if collector.error else collector.finish_reason
        self._ended.labels(self.model, reason).inc()

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        family = Histogram(f"vllm:{name}", meaning, [MODEL_LABEL], registry=self.registry, buckets=buckets)
        return family.labels(self.model)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"vllm:{name}", meaning, [MODEL_LABEL, *labels], registry=self.registry)
