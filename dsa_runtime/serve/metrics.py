"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dsa_runtime.engine.engine import Engine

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
    def __init__(self, engine: Engine) -> None:
        self.engine, self.registry = engine, CollectorRegistry()
        own = self.registry
        self.calls = Counter("calls", "Calls for text, by outcome", ["outcome"], namespace=PREFIX, registry=own)
        self.first_token, self.duration = (
            Histogram(f"{name}_seconds", f"From a call to its {end}", namespace=PREFIX, registry=own, buckets=SECONDS)
            for name, end in (("first_token", "first token"), ("call", "last token"))
        )
        own.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = self.engine.stats()
        stats |= stats["prefix_cache"]
        for family, names in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            yield from (family(f"{PREFIX}_{name}", meaning, value=stats[name]) for name, meaning in names.items())
