"""The two arms of a test, control a and candidate b: their settings, how those differ, and how to roll b back."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from dsa_runtime.config.compose import compose, parse
from dsa_runtime.config.settings import Settings
from dsa_runtime.engine.preflight import Preflight
from dsa_runtime.errors import DsaError

ARMS = "a", "b"
TEST_GROUPS = "ab", "thresholds", "sampling", "plan", "profile", "serve"  # they say how to measure, and not what
GROUP_KEYS = {"model.name": "model", "spec.method": "spec"}  # an override sets these through the group's name


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A tree of settings as one mapping, under the keys that overrides use."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = prefix + key
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{name}.")
        else:
            flat[GROUP_KEYS.get(name, name)] = value
    return flat


def difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The keys whose values differ, each with both values."""
    return {key: {"a": a[key], "b": b[key]} for key in a if a[key] != b[key]}


def _changed_settings(arms: Mapping[str, Settings]) -> dict[str, dict[str, Any]]:
    return difference(flatten(asdict(arms["a"])), flatten(asdict(arms["b"])))


def compose_arms(
    common: Sequence[str], arm_overrides: Mapping[str, Sequence[str]], config_dir: str | None
) -> dict[str, Settings]:
    """Each arm's settings: the common overrides, followed by those of --a or --b."""
    arms = {}
    for arm in ARMS:
        try:
            arms[arm] = parse(compose([*common, *arm_overrides[arm]], config_dir))
        except DsaError as error:
            if str(error) == _complaint_about(common, config_dir):  # the mistake is not this arm's
                raise
            raise DsaError(f"--{arm}: {error}") from error
    for key in _changed_settings(arms):
        if key.startswith(TEST_GROUPS):
            raise DsaError(f"{key} belongs to the test, so both arms must share it. Give it without --a or --b.")
    return arms


def _complaint_about(overrides: Sequence[str], config_dir: str | None) -> str | None:
    try:
        parse(compose(overrides, config_dir))
    except DsaError as error:
        return str(error)
    return None


def server_arms(
    common: Sequence[str], arm_overrides: Mapping[str, Sequence[str]], urls: Mapping[str, str | None]
) -> dict[str, str]:
    """Each arm's URL. A server is timed over HTTP, so only another server is a fair match for it."""
    if None in urls.values():
        raise DsaError("Give both --a-url and --b-url. To compare a server with this runtime, start dsa-runtime serve.")
    refused = [*arm_overrides["a"], *arm_overrides["b"]]
    refused += [override for override in common if not re.match(r"\+*(ab|thresholds)[.=]", override)]
    if refused:
        raise DsaError(f"{refused[0]} cannot change a running server. Only ab.* and thresholds.* apply to URLs.")
    return {arm: str(url) for arm, url in urls.items()}


def resolved(checked: Preflight) -> dict[str, Any]:
    """The settings that affect an engine, with every `auto` replaced by what it became."""
    execution = checked.config.execution
    speculative = checked.config.speculative
    folder = checked.config.source.folder
    flat = {
        key: value for key, value in flatten(asdict(checked.config.settings)).items() if not key.startswith(TEST_GROUPS)
    }
    dtype = str(execution.dtype).removeprefix("torch.")
    index_quant = "fp8" if execution.cache_types.index.itemsize == 1 else "none"
    return flat | {
        "model": flat["model"] if flat["model.path"] is None and folder is None else None,
        "model.path": None if folder is None else str(folder.resolve()),
        "model.layers": checked.config.shapes.layers,
        "model.dtype": dtype,
        "device": execution.device.type,
        "kernels": "tuned" if execution.variant.tuned else "reference",
        "indexer.quant": "ue8m0" if execution.variant.ue8m0 else index_quant,
        "cache.dtype": "fp8" if flat["cache.dtype"] == "fp8" else dtype,
        "cache.tokens": checked.capacity.tokens if flat["cache.tokens"] or execution.device.type == "cpu" else None,
        "cache.checkpoints": checked.capacity.snapshots,
        "graphs.enabled": execution.captured,
        "graphs.max_streams": flat["graphs.max_streams"] if execution.device.type == "cuda" else None,
        "parallel.experts": "whole" if checked.config.layout.whole_experts else "width",
        "spec": speculative.method,
        "spec.steps": speculative.block or speculative.depth,
        "spec.branching": speculative.branching,
        "spec.rows": None if speculative.calibrates else min(speculative.widths, default=speculative.rows),
        "spec.windows": speculative.sizing,
        "spec.calibration_s": speculative.calibration_s,
    }


def rollback(arms: Mapping[str, Settings]) -> list[str]:
    """The overrides that turn b into a, when they follow b's."""
    return [f"{key}={_as_override(values['a'])}" for key, values in _changed_settings(arms).items()]


def _as_override(value: object) -> str:
    """A value in Hydra's override grammar."""
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z/][\w./-]*", value) and value.lower() not in ("true", "false", "null"):
        return value
    # In Hydra's quotes, backslashes are doubled only before a quote or the end.
    doubled = re.sub(r"(\\+)(?='|$)", r"\1\1", value)
    return "'" + doubled.replace("'", "\\'") + "'"
