"""What /metrics reports."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dsa_runtime.serve.async_engine import AsyncEngine
from dsa_runtime.serve.request_metrics import MODEL_LABEL

PREFIX = "dsa_runtime"
SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300
GAUGES = {
    "running": "Requests that run",
    "waiting": "Requests that wait",
    "capacity_tokens": "The cache's size",
    "free_tokens": "Of the cache, what no request holds",
}
COUNTERS = {
    "prefill_tokens": "Prompt tokens computed",
    "hit_tokens": "Prompt tokens that the prefix cache served",
    "generated_tokens": "Tokens generated",
    "decode_steps": "Rounds, each for all running requests",
    "preemptions": "Times that a request gave up its pages",
    "late_compilations": "Variants of kernels that were first used after start-up",
}
HOST_COUNTERS = {
    "loads": "Hits that were loaded from the host tier",
    "loaded_pages": "Pages copied from the host tier to the device",
    "stored_pages": "Pages copied from the device to the host tier",
}


def _host_tier_metrics(host: dict[str, Any]) -> Iterator[Metric]:
    for name, meaning in HOST_COUNTERS.items():
        yield CounterMetricFamily(f"{PREFIX}_host_{name}", meaning, value=host[name])
    pages = host["components"]["full"]
    yield CounterMetricFamily(f"{PREFIX}_host_evicted_pages", "Pages that left the host tier", value=pages["evictions"])
    family = GaugeMetricFamily(f"{PREFIX}_host_pages", "The host tier's pages, by their state", labels=["state"])
    for state in ("free", "cached", "held"):
        family.add_metric([state], pages[state])
    yield family


class Metrics(Collector):
    """The server's own counts and latencies, and the engine's statistics as they are at each scrape."""

    def __init__(self, engine: AsyncEngine) -> None:
        self.core = engine.core
        self.model = engine.model_name
        self.requests = engine.metrics
        self.registry = CollectorRegistry()
        self.calls = Counter("calls", "Calls for text, by outcome", ["outcome"], PREFIX, registry=self.registry)
        self.first_token = self._histogram("first_token_seconds", "From a call to its first token")
        self.duration = self._histogram("call_seconds", "From a call to its last token")
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = self.core.stats()
        stats |= stats["prefix_cache"]
        for name, meaning in GAUGES.items():
            yield GaugeMetricFamily(f"{PREFIX}_{name}", meaning, value=stats[name])
        for name, meaning in COUNTERS.items():
            yield CounterMetricFamily(f"{PREFIX}_{name}", meaning, value=stats[name])
        if "host" in stats:
            yield from _host_tier_metrics(stats["host"])
        if len(stats["groups"]) > 1:
            yield from _metrics_by_group(stats["groups"])
        yield from self._scheduler_metrics(stats)
        if self.core.config.speculative.depth:
            yield from self._acceptance_metrics(stats)
        yield from self.requests.registry.collect()

    def _scheduler_metrics(self, stats: dict[str, Any]) -> Iterator[Metric]:
        """Those of the engine's statistics for which vLLM has a name."""
        usage = 1 - stats["free_tokens"] / stats["capacity_tokens"]
        yield self._gauge("num_requests_running", GAUGES["running"], stats["running"])
        yield self._gauge("num_requests_waiting", GAUGES["waiting"], stats["waiting"])
        yield self._gauge("kv_cache_usage_perc", "The part of the KV cache that requests hold, from 0 to 1", usage)
        yield self._counter("generation_tokens", COUNTERS["generated_tokens"], stats["generated_tokens"])
        yield self._counter("num_preemptions", COUNTERS["preemptions"], stats["preemptions"])

    def _acceptance_metrics(self, stats: dict[str, Any]) -> Iterator[Metric]:
        """A round yields its accepted drafts, and one token more."""
        rounds = self.core.rounds_by_tokens()
        speculative = self.core.config.speculative
        if stats["windows"]:  # they differ in size
            drafts = sum(drafts * count for drafts, count in enumerate(stats["windows"]["rounds_by_rows"]))
        else:
            drafts = (speculative.rows - 1) * sum(rounds.values())
        accepted_by_position = [
            sum(count for tokens, count in rounds.items() if tokens - 1 > position)
            for position in range(speculative.depth)
        ]
        yield self._counter("spec_decode_num_drafts", "Rounds, counted for each request", sum(rounds.values()))
        yield self._counter("spec_decode_num_draft_tokens", "Draft tokens verified", drafts)
        yield self._counter("spec_decode_num_accepted_tokens", "Draft tokens accepted", sum(accepted_by_position))
        family = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens accepted, by their position in the draft",
            labels=[MODEL_LABEL, "position"],
        )
        for position, accepted in enumerate(accepted_by_position):
            family.add_metric([self.model, str(position)], accepted)
        yield family

    def _gauge(self, name: str, meaning: str, value: float) -> Metric:
        family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=[MODEL_LABEL])
        family.add_metric([self.model], value)
        return family

    def _counter(self, name: str, meaning: str, value: float) -> Metric:
        family = CounterMetricFamily(f"vllm:{name}", meaning, labels=[MODEL_LABEL])
        family.add_metric([self.model], value)
        return family

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, namespace=PREFIX, registry=self.registry, buckets=SECONDS)


def _metrics_by_group(groups: list[dict[str, Any]]) -> Iterator[Metric]:
    for name, meaning in GAUGES.items():
        family = GaugeMetricFamily(f"{PREFIX}_group_{name}", f"{meaning}, by data-parallel group", labels=["group"])
        for number, group in enumerate(groups):
            family.add_metric([str(number)], group[name])
        yield family
