"""The typed groups of settings, and the combinations that they refuse.

conf/ holds the defaults, compose.py builds a `Settings` from them, and docs/settings.md explains each one.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from dsa_runtime.config.schema import Between, Count
from dsa_runtime.errors import DsaError

MAX_ROWS = 64  # in a verify window, since a row's ancestors are the bits of an int64
MAX_PEERS = 256
PEER_URL = re.compile(r"https?://([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\])(:(?P<port>[0-9]{1,5}))?/?")
Allowance = Annotated[float, Between(0)]  # how much worse than the control a candidate of `ab` may be


@dataclass(frozen=True)
class ModelSettings:
    name: Literal["demo", "glm-5.2", "glm-5.2-nvfp4", "deepseek-v3.2", "glm-5.3-flash"]
    path: str | None
    revision: str | None
    weights: Literal["checkpoint", "random"]
    layers: Count | None
    dtype: Literal["auto", "bfloat16", "float32"]


@dataclass(frozen=True)
class IndexerSettings:
    fused: bool | None
    shortcut: bool
    quant: Literal["auto", "fp8", "ue8m0", "none"]
    hadamard: bool
    scratch_mb: Count


@dataclass(frozen=True)
class CacheSettings:
    dtype: Literal["auto", "fp8"]
    tokens: Count | None
    host_tokens: Annotated[int, Between(0, 2**31 - 1)]
    prefix: bool
    checkpoints: Count | None
    checkpoint_dtype: Literal["auto", "int8"]
    window_tokens: Annotated[int, Between(0, 2**30)] | None


@dataclass(frozen=True)
class SchedulerSettings:
    chunk_tokens: Count
    chunk_tokens_while_decoding: Count | None
    max_requests: Count


@dataclass(frozen=True)
class GraphSettings:
    enabled: bool
    max_streams: Count


@dataclass(frozen=True)
class SpecSettings:
    method: Literal["auto", "none", "mtp", "tree", "dspark"]
    steps: Annotated[int, Between(1, 15)] | None
    branching: Annotated[int, Between(1, 8)] | None
    rows: Annotated[int, Between(2, MAX_ROWS)] | None
    path: str | None
    revision: str | None
    windows: Literal["auto", "full", "equal", "confidence"]
    calibration_s: Annotated[float, Between(0, 3600)] | None


@dataclass(frozen=True)
class LoraSettings:
    path: str | None


@dataclass(frozen=True)
class ParallelSettings:
    tp: Count
    cp: Count
    dp: Count
    layer_split: bool
    experts: Literal["auto", "width", "whole"]
    all_reduce: Literal["auto", "fused", "nccl"]
    alone: bool
    timeout_s: Annotated[float, Between(1, 10**6)]

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.cp

    @property
    def processes(self) -> int:
        return 1 if self.alone else self.ranks

    @property
    def running_groups(self) -> int:
        """The data-parallel groups that really run, each with a scheduler."""
        return 1 if self.alone else self.dp


@dataclass(frozen=True)
class ServeSettings:
    host: str
    port: Annotated[int, Between(0, 65535)]
    name: str | None
    chat_template: str | None
    max_body_mb: Annotated[float, Between(1e-3, 1e4)]
    max_queue: Annotated[int, Between(0)]
    drain_s: Annotated[int, Between(1, 10**6)]
    role: Literal["both", "prefill", "decode"]
    prefill_peers: tuple[str, ...]
    handoff_s: Annotated[float, Between(0.1, 3600)]


@dataclass(frozen=True)
class PlanSettings:
    context: Count | None
    requests: Count | None


@dataclass(frozen=True)
class ProfileSettings:
    phase: Literal["decode", "prefill"]
    batch: Count
    context: Count | None
    steps: Count | None


@dataclass(frozen=True)
class AbSettings:
    pairs: Annotated[int, Between(2, 1000)]
    prompts: Count
    new_tokens: Annotated[int, Between(2)]
    long_context: Count
    concurrency: Count


@dataclass(frozen=True)
class Thresholds:
    level: Annotated[float, Between(1e-4, 0.5)]
    margin: Allowance
    drift: Allowance
    worse_outputs: Allowance
    throughput: Allowance
    latency: Allowance
    capacity: Allowance
    memory: Allowance
    streams: Count


@dataclass(frozen=True)
class Settings:
    model: ModelSettings
    device: Literal["auto", "cpu", "cuda"]
    kernels: Literal["auto", "tuned", "reference"]
    compile: bool
    indexer: IndexerSettings
    cache: CacheSettings
    scheduler: SchedulerSettings
    graphs: GraphSettings
    sampling: dict  # the arguments of SamplingParams, which checks them
    spec: SpecSettings
    deterministic: bool
    lora: LoraSettings
    parallel: ParallelSettings
    gpu: Literal["h100", "h200", "b200", "b300"] | None
    serve: ServeSettings
    plan: PlanSettings
    profile: ProfileSettings
    ab: AbSettings
    thresholds: Thresholds


def check_combinations(settings: Settings) -> None:
    """Refuse settings that are each valid, but cannot work together."""
    if settings.deterministic and settings.cache.checkpoint_dtype == "int8":
        raise DsaError(
            "deterministic=true cannot resume from the rounded states of cache.checkpoint_dtype=int8. Leave one out."
        )
    if settings.cache.host_tokens and not settings.cache.prefix:
        raise DsaError("cache.host_tokens is a tier of the prefix cache, so it needs cache.prefix=true.")
    _check_role(settings)
    parallel = settings.parallel
    if parallel.layer_split and parallel.cp == 1:
        raise DsaError("parallel.layer_split shares the caches among context ranks. Set parallel.cp.")
    if parallel.alone and parallel.ranks == 1:
        raise DsaError("parallel.alone runs one of several ranks. Set parallel.tp, parallel.cp or parallel.dp.")
    if parallel.alone and settings.model.weights != "random":
        raise DsaError("parallel.alone skips collectives, so a checkpoint gives nonsense. Add model.weights=random.")
    if parallel.cp > 1 and settings.deterministic:
        raise DsaError(
            "deterministic=true does not fix the order of the sums that parallel.cp exchanges. Leave one out."
        )
    if parallel.dp > 1 and parallel.cp > 1:
        raise DsaError("parallel.dp and parallel.cp both give ranks different rows. Choose one of them.")
    if parallel.dp > 1 and settings.compile:
        raise DsaError("compile=true cannot trace the exchanges of parallel.dp. Leave one out.")
    if parallel.cp > 1 and settings.compile:
        raise DsaError("compile=true cannot trace the exchanges of parallel.cp. Leave one out.")


def _check_role(settings: Settings) -> None:
    serve = settings.serve
    if serve.role != "both" and not settings.cache.prefix:
        raise DsaError(f"serve.role={serve.role} hands prompts over as cached prefixes, so it needs cache.prefix=true.")
    if serve.role == "decode" and not serve.prefill_peers:
        raise DsaError("serve.role=decode reads only from the servers in serve.prefill_peers. List their URLs there.")
    if serve.role != "decode" and serve.prefill_peers:
        raise DsaError("serve.prefill_peers is for serve.role=decode. Leave it out.")
    if len(serve.prefill_peers) > MAX_PEERS:
        raise DsaError(f"serve.prefill_peers takes at most {MAX_PEERS} URLs.")
    for peer in serve.prefill_peers:
        match = PEER_URL.fullmatch(peer)
        if match is None or int(match["port"] or 0) > 65535:
            raise DsaError(f"serve.prefill_peers takes URLs such as http://10.0.0.1:8000, not {peer!r}.")
