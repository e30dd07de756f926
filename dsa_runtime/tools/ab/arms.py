"""The two arms: their settings, how those differ once every `auto` is resolved, and the way back."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from dsa_runtime.config.compose import compose, parse
from dsa_runtime.config.settings import Settings
from dsa_runtime.engine.setup import Setup
from dsa_runtime.errors import DsaError

ARMS = "a", "b"
OF_THE_TEST = "ab", "thresholds", "sampling", "plan", "profile", "serve"  # groups that say how to measure, and not what
GROUP_KEYS = {"model.name": "model", "spec.method": "spec"}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By the keys that overrides use."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = prefix + key
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {GROUP_KEYS.get(name, name): value}
    return flat


def difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {key: {"a": a[key], "b": b[key]} for key in a if a[key] != b[key]}


def compose_arms(
    common: Sequence[str], own: Mapping[str, Sequence[str]], config_dir: str | None
) -> dict[str, Settings]:
    arms = {}
    for arm in ARMS:
        try:
            arms[arm] = parse(compose([*common, *own[arm]], config_dir))
        except DsaError as error:
            try:
                parse(compose(common, config_dir))
            except DsaError as shared:
                if str(shared) == str(error):
                    raise
            raise DsaError(f"--{arm}: {error}") from error
    for key in difference(*(flatten(asdict(settings)) for settings in arms.values())):
        if key.startswith(OF_THE_TEST):
            raise DsaError(f"{key} belongs to the test, so both arms must share it. Give it without --a or --b.")
    return arms


def server_arms(
    common: Sequence[str], own: Mapping[str, Sequence[str]], urls: Mapping[str, str | None]
) -> dict[str, str]:
    """A server is timed over HTTP, so only another server is a fair match for it."""
    if None in urls.values():
        raise DsaError("Give both --a-url and --b-url. To compare a server with this runtime, start dsa-runtime serve.")
    for override in (*own["a"], *own["b"], *(word for word in common if not re.match(r"\+*(ab|thresholds)[.=]", word))):
        raise DsaError(f"{override} cannot change a running server. Only ab.* and thresholds.* apply to URLs.")
    return {arm: str(url) for arm, url in urls.items()}


def resolved(setup: Setup) -> dict[str, Any]:
    """The settings that affect an engine, as they took effect."""
    execution, window, folder = setup.execution, setup.window, setup.source.folder
    flat = {key: value for key, value in flatten(asdict(setup.settings)).items() if not key.startswith(OF_THE_TEST)}
    dtype, fp8 = str(execution.dtype).removeprefix("torch."), execution.index_dtype.itemsize == 1
    return flat | {
        "model": flat["model"] if flat["model.path"] is None and folder is None else None,
        "model.path": None if folder is None else str(folder.resolve()),
        "model.layers": setup.source.shapes.layers,
        "model.dtype": dtype,
        "device": execution.device.type,
        "kernels": "tuned" if execution.variant.tuned else "reference",
        "indexer.quant": "ue8m0" if execution.variant.ue8m0 else "fp8" if fp8 else "none",
        "cache.dtype": "fp8" if flat["cache.dtype"] == "fp8" else dtype,
        "cache.tokens": setup.capacity.tokens if flat["cache.tokens"] or execution.device.type == "cpu" else None,
        "cache.checkpoints": setup.capacity.checkpoints,
        "graphs.enabled": execution.captured,
        "graphs.max_streams": flat["graphs.max_streams"] if execution.device.type == "cuda" else None,
        "parallel.experts": "whole" if setup.layout.whole_experts else "width",
        "spec": window.method,
        "spec.steps": window.block or window.depth,
        "spec.branching": window.branching,
        "spec.rows": None if window.calibrates else min(window.widths, default=window.rows),
        "spec.windows": window.sizing,
        "spec.calibration_s": window.calibration_s,
    }


def rollback(arms: Mapping[str, Settings]) -> list[str]:
    """The overrides that turn b into a, when they follow b's."""

    def written(value: object) -> str:
        if not isinstance(value, str):
            return json.dumps(value)
        plain = re.fullmatch(r"[A-Za-z/][\w./-]*", value) and value.lower() not in ("true", "false", "null")
        # In Hydra's quotes, backslashes are doubled only before a quote or the end.
        return value if plain else "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + "\\'" * bool(m[2]), value) + "'"

    changed = difference(*(flatten(asdict(arms[arm])) for arm in ARMS))
    return [f"{key}={written(values['a'])}" for key, values in changed.items()]
