"""Our settings: composed by Hydra from conf/, checked once, then frozen."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dsa_runtime.config.schema import Between, Count, check, suggestion
from dsa_runtime.errors import DsaError

CONFIG_PATH = "pkg://dsa_runtime.conf"
FUSION_SWITCH = "SGLANG_DISABLE_DSA_INDEXER_FUSION"
MAX_ROWS = 64  # in a window, since a row's ancestors are the bits of an int64
Allowance = Annotated[float, Between(0)]


@dataclass(frozen=True)
class ModelSettings:
    name: Literal["demo", "glm-5.2", "deepseek-v3.2", "glm-5.3-flash"]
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
    prefix: bool
    checkpoints: Count | None
    checkpoint_dtype: Literal["auto", "int8"]
    window_tokens: Annotated[int, Between(0, 2**30)] | None


@dataclass(frozen=True)
class SchedulerSettings:
    chunk_tokens: Count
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
    layer_split: bool
    experts: Literal["auto", "width", "whole"]
    all_reduce: Literal["auto", "fused", "nccl"]
    alone: bool
    timeout_s: Annotated[float, Between(1, 10**6)]

    @property
    def processes(self) -> int:
        return 1 if self.alone else self.tp * self.cp


@dataclass(frozen=True)
class ServeSettings:
    host: str
    port: Annotated[int, Between(0, 65535)]
    name: str | None
    max_body_mb: Annotated[float, Between(1e-3, 1e4)]
    max_queue: Annotated[int, Between(0)]
    drain_s: Annotated[int, Between(1, 10**6)]


@dataclass(frozen=True)
class PlanSettings:
    context: Count | None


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


def compose(overrides: Sequence[str], config_dir: str | None = None) -> DictConfig:
    """The defaults under Hydra overrides. Hydra's global state is left alone, since it may be the caller's."""
    listed = list(check("overrides", overrides, tuple[str, ...]))
    with hydra_errors():
        places = create_config_search_path(CONFIG_PATH)
        if config_dir is not None:
            places.append("command-line", f"file://{os.path.abspath(config_dir)}")
        loader = ConfigLoaderImpl(places)
        config = loader.load_configuration("config", listed, RunMode.RUN, from_shell=False)
        return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def parse(config: Mapping[Any, Any], planning: bool = False) -> Settings:
    """Check a whole or partial tree of settings. A name given for `model` or `spec` picks it, as an override does."""
    with hydra_errors():
        given: Any = OmegaConf.to_object(config) if isinstance(config, DictConfig) else check("config", config, dict)
    for group, key in (("model", "name"), ("spec", "method")):
        if isinstance(given.get(group), str):
            given[group] = {key: given[group]}
    tree = _merged(deepcopy(_defaults()), given)
    if isinstance(tree["indexer"], dict) and tree["indexer"]["fused"] is None:
        tree["indexer"]["fused"] = os.environ.get(FUSION_SWITCH, "").lower() not in ("1", "true")
    settings = check("", tree, Settings)
    if settings.gpu is not None and not planning:
        raise DsaError(f"gpu={settings.gpu} is for the plan command, and the rest runs on this machine. Leave it out.")
    if settings.deterministic and settings.cache.checkpoint_dtype == "int8":
        raise DsaError(
            "deterministic=true cannot resume from the rounded states of cache.checkpoint_dtype=int8. Leave one out."
        )
    _check_parallel(settings)
    return settings


@cache
def _defaults() -> Any:
    return OmegaConf.to_object(compose([]))


def _check_parallel(settings: Settings) -> None:
    own = settings.parallel
    if own.layer_split and own.cp == 1:
        raise DsaError("parallel.layer_split shares the caches among context ranks. Set parallel.cp.")
    if own.alone and own.tp * own.cp == 1:
        raise DsaError("parallel.alone runs one of several ranks. Set parallel.tp or parallel.cp.")
    if own.alone and settings.model.weights != "random":
        raise DsaError("parallel.alone skips collectives, so a checkpoint gives nonsense. Add model.weights=random.")
    if own.cp > 1 and settings.deterministic:
        raise DsaError(
            "deterministic=true does not fix the order of the sums that parallel.cp exchanges. Leave one out."
        )
    if own.cp > 1 and settings.compile:
        raise DsaError("compile=true cannot trace the exchanges of parallel.cp. Leave one out.")


def _merged(defaults: Any, given: Any) -> Any:
    # Not OmegaConf.merge, which would read "${...}" in a path or a stop string as an interpolation.
    if isinstance(defaults, dict) and isinstance(given, Mapping):
        return defaults | {key: _merged(defaults.get(key), value) for key, value in given.items()}
    return given


def _keys(tree: Any, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, Mapping):
            yield from _keys(value, f"{prefix}{key}.")


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Turn Hydra's and OmegaConf's complaints into a DsaError."""
    try:
        yield
    except yaml.YAMLError as error:
        raise DsaError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from error
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        if isinstance(error, OverrideParseException):
            cause = (
                f"Cannot read the override {error.override!r}. Write KEY=VALUE, and put a value with unusual "
                "characters in quotes that reach Hydra, as in \"model.path='/my (new) model'\"."
            )
        elif isinstance(error, MissingConfigException) and error.options:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            cause = f"{group} must be {' or '.join(error.options)}, not {name!r}."
            cause += " A folder or hub id goes into model.path." if group.startswith("model") else ""
        elif unknown := re.match(r"Could not override '(.+?)'", cause):
            cause = f"{unknown[1]} is not a setting.{suggestion(unknown[1], _keys(_defaults()))}"
        raise DsaError(cause) from error
    except ValueError as error:
        if not str(error).startswith("Config group override must be a string"):
            raise
        raise DsaError("ab, thresholds, model and spec take a name, as in model=demo or spec=none.") from error
