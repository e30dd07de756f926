"""How much an engine's caches hold."""

from dataclasses import dataclass

from dsa_runtime.cache.allocation import CacheSizes
from dsa_runtime.config.settings import Settings
from dsa_runtime.errors import DsaError
from dsa_runtime.kernels.select import scratch_words
from dsa_runtime.memory import sizing
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.scheduler.sliding_window import pages_in_transit, sliding_window_tokens, stored_window_pages

CPU_TOKENS = 32768  # the default on a CPU
LEAST_SNAPSHOTS = 16
HOST_TOKENS_PER_END = 16384  # for so many, the host tier has room for one more snapshot or sliding window


@dataclass(frozen=True)
class Capacity:
    """The sizes that follow from the memory. They are the same on every rank."""

    pages: int
    max_context: int  # of one request, prompt and output together
    scratch_words: int  # for index scores
    snapshots: int  # of recurrent state
    sliding_pages: int
    bytes_per_token: int = 0  # on the fullest rank, once a `MemoryPlan` has found out

    @property
    def tokens(self) -> int:
        return self.pages * PAGE

    def describe(self, reuses_prefixes: bool) -> str:
        text = f"{self.tokens:,} tokens of {self.bytes_per_token:,} bytes, at most {self.max_context:,} in a request"
        if reuses_prefixes:
            text += ", prefixes reused"
        if self.snapshots:
            text += f" from {self.snapshots:,} checkpoints"
        return text

    def cache_sizes(self, config: RunnerConfig) -> CacheSizes:
        return CacheSizes(
            pages=self.pages,
            requests=config.settings.scheduler.max_requests,
            window_rows=config.speculative.rows,
            snapshots=self.snapshots,
            sliding_pages=self.sliding_pages,
        )


def fixed_tokens(config: RunnerConfig) -> int | None:
    """The cache's size, unless it is to take what fits."""
    return config.settings.cache.tokens or (None if config.machine.is_gpu else CPU_TOKENS)


def wanted_capacity(config: RunnerConfig) -> Capacity:
    """What the settings ask for, or else the most that could be used. That leaves room beside a small model."""
    max_positions = config.shapes.max_positions
    if tokens := fixed_tokens(config):
        pages = cdiv(tokens, PAGE)
    else:
        pages = config.settings.scheduler.max_requests * cdiv(max_positions, PAGE)
    max_context = min(max_positions, pages * PAGE)
    chunk = prefill_rows(config, pages)
    return Capacity(
        pages=pages,
        max_context=max_context,
        scratch_words=_scratch_words(config, max_context, max(chunk, round_rows(config))),
        sliding_pages=_sliding_pages(config, max_context, chunk),
        snapshots=_snapshots(config),
    )


def has_host_tier(settings: Settings) -> bool:
    """A server that hands prompts over always has one, since the pages pass through it."""
    return settings.cache.host_tokens > 0 or settings.serve.role != "both"


def host_units(config: RunnerConfig, capacity: Capacity) -> dict[str, int]:
    """The size of each of the host tier's components, or nothing if there is no host tier."""
    settings = config.settings
    if not has_host_tier(settings):
        return {}
    pages = cdiv(settings.cache.host_tokens, PAGE) or capacity.pages
    text_ends = max(2 * settings.scheduler.max_requests, LEAST_SNAPSHOTS) + pages * PAGE // HOST_TOKENS_PER_END
    units = {"full": pages}
    if sliding_tokens := sliding_window_tokens(config.shapes):
        units["window"] = min(text_ends * stored_window_pages(sliding_tokens), pages + text_ends)
    if config.shapes.has_state:
        units["state"] = text_ends
    return units


def prefill_rows(config: RunnerConfig, pages: int) -> int:
    """The most prompt tokens in a step."""
    return min(config.settings.scheduler.chunk_tokens, pages * PAGE)


def round_rows(config: RunnerConfig) -> int:
    """The most rows in any pass of a round."""
    return config.settings.scheduler.max_requests * config.speculative.widest_pass


def _scratch_words(config: RunnerConfig, max_context: int, rows: int) -> int:
    indexer = config.shapes.indexer
    row_words = scratch_words(max_context, indexer.top_k, config.machine.backend, indexer.pool)
    most_words = config.settings.indexer.scratch_mb * 10**6 // 4
    if row_words > most_words:
        least_mb = cdiv(4 * row_words, 10**6)
        raise DsaError(f"indexer.scratch_mb must be at least {least_mb} to score {max_context:,} keys.")
    return min(most_words, rows * row_words)


def _snapshots(config: RunnerConfig) -> int:
    cache = config.settings.cache
    if not config.shapes.has_state:
        if cache.checkpoints is not None or cache.checkpoint_dtype != "auto":
            raise DsaError(
                "cache.checkpoints and cache.checkpoint_dtype are for models with recurrent layers. Leave them out."
            )
        return 0
    if not cache.prefix:
        return 0
    return cache.checkpoints or max(2 * config.settings.scheduler.max_requests, LEAST_SNAPSHOTS)


def _sliding_pages(config: RunnerConfig, max_context: int, chunk: int) -> int:
    settings = config.settings
    sliding_tokens = min(sliding_window_tokens(config.shapes), max_context)
    if not sliding_tokens:
        if settings.cache.window_tokens is not None and settings.spec.method != "none":
            raise DsaError("cache.window_tokens is for a DSpark drafter with a sliding window. Leave it out.")
        return 0
    cached_tokens = settings.cache.window_tokens if settings.cache.prefix else 0
    requests = settings.scheduler.max_requests
    pages = sizing.sliding_pages(sliding_tokens, requests, config.speculative.rows, chunk, cached_tokens)
    if has_host_tier(settings):
        pages += pages_in_transit(sliding_window_tokens(config.shapes))
    return pages
