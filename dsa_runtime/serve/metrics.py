"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dsa_runtime.engine.core import EngineCore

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
}


class Metrics(Collector):
    """The server's own counts and latencies, and the engine's statistics as they are at each scrape."""

    def __init__(self, core: EngineCore) -> None:
        self.core = core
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

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, namespace=PREFIX, registry=self.registry, buckets=SECONDS)
