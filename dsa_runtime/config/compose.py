"""Composes the settings with Hydra from conf/ and the user's overrides, then checks and freezes them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dsa_runtime.config.schema import check, suggestion
from dsa_runtime.config.settings import Settings, check_combinations
from dsa_runtime.errors import DsaError

CONFIG_PATH = "pkg://dsa_runtime.conf"
CONFIG_NAME = "config"
FUSION_SWITCH = "SGLANG_DISABLE_DSA_INDEXER_FUSION"
NAME_KEYS = {"model": "name", "spec": "method"}  # the key that a group's name sets, as in model=demo


def search_path(config_dir: str | None) -> ConfigSearchPath:
    """Where Hydra looks for config files: in conf/, and then in the user's folder."""
    places = create_config_search_path(CONFIG_PATH)
    if config_dir is not None:
        last = SearchPathQuery(provider="schema")  # Hydra requires that this entry stay last
        places.prepend("command-line", f"file://{os.path.abspath(config_dir)}", anchor=last)
    return places


def compose(overrides: Sequence[str], config_dir: str | None = None) -> DictConfig:
    """The defaults under Hydra overrides. Hydra's global state is left alone, since it may be the caller's."""
    listed = list(check("overrides", overrides, tuple[str, ...]))
    with hydra_errors():
        loader = ConfigLoaderImpl(search_path(config_dir))
        config = loader.load_configuration(CONFIG_NAME, listed, RunMode.RUN, from_shell=False)
        return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def parse(config: Mapping[Any, Any], planning: bool = False) -> Settings:
    """Check a whole or partial tree of settings. A name given for `model` or `spec` picks it, as an override does."""
    with hydra_errors():
        given: Any = OmegaConf.to_object(config) if isinstance(config, DictConfig) else check("config", config, dict)
    for group, key in NAME_KEYS.items():
        if isinstance(given.get(group), str):
            given[group] = {key: given[group]}
    tree = _merged(deepcopy(_defaults()), given)
    if isinstance(tree["indexer"], dict) and tree["indexer"]["fused"] is None:
        tree["indexer"]["fused"] = os.environ.get(FUSION_SWITCH, "").lower() not in ("1", "true")
    settings = check("", tree, Settings)
    if settings.gpu is not None and not planning:
        raise DsaError(f"gpu={settings.gpu} is for the plan command, and the rest runs on this machine. Leave it out.")
    check_combinations(settings)
    return settings


@cache
def _defaults() -> Any:
    return OmegaConf.to_object(compose([]))


def _merged(defaults: Any, given: Any) -> Any:
    # Not OmegaConf.merge, which would read "${...}" in a path or a stop string as an interpolation.
    if isinstance(defaults, dict) and isinstance(given, Mapping):
        return defaults | {key: _merged(defaults.get(key), value) for key, value in given.items()}
    return given


def dotted_keys(tree: Any, prefix: str = "") -> Iterator[str]:
    """The keys of a tree of settings, groups included, as overrides spell them."""
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, Mapping):
            yield from dotted_keys(value, f"{prefix}{key}.")


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Turn Hydra's and OmegaConf's complaints into a DsaError."""
    try:
        yield
    except yaml.YAMLError as error:
        raise DsaError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise DsaError(_in_one_line(error)) from error
    except ValueError as error:
        if not str(error).startswith("Config group override must be a string"):
            raise
        raise DsaError("ab, thresholds, model and spec take a name, as in model=demo or spec=none.") from error


def _in_one_line(error: Exception) -> str:
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the override {error.override!r}. Write KEY=VALUE, and put a value with unusual "
            "characters in quotes that reach Hydra, as in \"model.path='/my (new) model'\"."
        )
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        hint = " A folder or hub id goes into model.path." if group.startswith("model") else ""
        return f"{group} must be {' or '.join(error.options)}, not {name!r}.{hint}"
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    if unknown := re.match(r"Could not override '(.+?)'", lines[0]):
        return f"{unknown[1]} is not a setting.{suggestion(unknown[1], dotted_keys(_defaults()))}"
    return lines[0]
