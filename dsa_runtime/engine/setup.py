"""From settings to a checked plan for one engine."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from dsa_runtime.config.compose import parse
from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.schema import check
from dsa_runtime.config.settings import Settings
from dsa_runtime.config.speculative import SpeculativeConfig, resolve_block, resolve_window
from dsa_runtime.engine.intake import Intake, Prompt
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.memory.sizing import LATE_COLLECTIVE_BYTES
from dsa_runtime.parallel.all_reduce_choice import cannot_fuse
from dsa_runtime.parallel.layout import resolve_layout
from dsa_runtime.parallel.rendezvous import launched_rank
from dsa_runtime.runner.capacity import draw_budget, require_capacity
from dsa_runtime.runner.execution import Execution, resolve
from dsa_runtime.runner.machine import find_device, find_machine
from dsa_runtime.scheduler.request import Request
from dsa_runtime.weights.checkpoint import BadShard, stores_mtp
from dsa_runtime.weights.source import INDEX, Source, find_source, with_dspark


def with_drafter(settings: Settings, source: Source, trust_config: bool = False) -> tuple[Source, SpeculativeConfig]:
    """Unless config.json is trusted, the checkpoint's tensors say whether it has an MTP layer."""
    if settings.spec.method == "tree" and source.shapes.kda is not None:
        raise DsaError("spec=tree needs a state for each branch, and recurrent layers keep one. Use spec=mtp.")
    if settings.spec.method == "dspark":
        source = with_dspark(source, settings.spec.path, settings.spec.revision, settings.model.weights == "random")
        assert source.shapes.drafter is not None
        on_gpu = find_device(settings).type != "cpu"
        return source, resolve_block(settings.spec, source.shapes.drafter.block, on_gpu)
    named = settings.spec.method != "none" and bool(source.shapes.mtp_layers)
    has_mtp = named and (trust_config or settings.model.weights == "random" or stores_mtp(source))
    window = resolve_window(settings.spec, has_mtp)
    return replace(source, shapes=replace(source.shapes, uses_mtp=window.uses_mtp)), window


def with_likely_drafter(settings: Settings, source: Source) -> tuple[Source, SpeculativeConfig]:
    """For tools that must go on where the shards are absent, or only half there."""
    folder = source.folder
    if folder is not None and ((folder / INDEX).exists() or any(folder.glob("[!.]*.safetensors"))):
        with suppress(BadShard):
            return with_drafter(settings, source)
    return with_drafter(settings, source, trust_config=True)


def describe(settings: Settings, source: Source, execution: Execution, window: SpeculativeConfig) -> dict[str, str]:
    """Which path runs, and why."""
    shapes, model, spec = source.shapes, settings.model, str(window)
    layers = f"{'first ' if model.layers else ''}{shapes.layers} layers, {sum(shapes.owns_indexer)} with an indexer"
    layers += f", {len(shapes.recurrent_layers)} recurrent" if shapes.kda else ""
    weights = ", random weights" if model.weights == "random" else ""
    if settings.spec.method == "auto" and not window.depth:
        spec += " (the checkpoint has no MTP layer)"
    elif window.uses_mtp and shapes.layers < shapes.mtp_layers.start:
        spec += " (it drafts for the whole model, so spec=none may be faster)"
    name = source.name if source.commit is None else f"{source.name} at {source.commit[:12]}"
    path = {"model": f"{name} ({shapes.model_type}, {layers}{weights})", **execution.summary, "spec": spec}
    path |= {} if settings.lora.path is None else {"adapter": settings.lora.path}
    layout = resolve_layout(settings.parallel, shapes)
    return path | ({"ranks": layout.describe()} if layout.ranks > 1 else {})


class Setup:
    """Everything that can be decided, and refused, before a weight is read."""

    def __init__(self, config: Mapping[Any, Any], rank: int = 0) -> None:
        self.settings = parse(config)
        with blame("sampling"):
            self.sampling = SamplingParams(**self.settings.sampling)
        self.source, self.window = with_drafter(self.settings, find_source(self.settings.model))
        self.layout = resolve_layout(self.settings.parallel, self.source.shapes, rank)
        self.machine = find_machine(self.settings)
        self.execution = resolve(self.settings, self.source.shapes, self.machine)
        if self.settings.parallel.all_reduce == "fused" and (obstacle := self.execution.fused_all_reduce_obstacle):
            raise DsaError(cannot_fuse(obstacle))
        if rank == 0 and launched_rank(processes := self.settings.parallel.processes) is None:
            self.machine = self.machine.for_each_of(processes)
        self._budget = draw_budget(self.settings, self.source.shapes, self.execution, self.window, self.machine)
        if "collectives" in self._budget.estimated:  # `fit` will be given what the communicators really leave
            self._budget.estimated["collectives"] = LATE_COLLECTIVE_BYTES
        self.fit(self.machine.free_bytes)
        if rank == 0:  # the others see no text, and a tokenizer takes seconds to import
            self.intake = Intake(self.source)

    def fit(self, free_bytes: int) -> None:
        """Size the pools. Several ranks do it again once they are connected, for the least memory that any has."""
        budget = replace(self._budget, available=free_bytes)
        self.capacity = require_capacity(budget, self.settings, self.window, self.machine)

    def settings_for_workers(self) -> dict[str, Any]:
        """With the commits that this rank found, since a branch may move while the others start."""
        settings, drafter = asdict(self.settings), self.source.drafter
        settings["model"]["revision"] = self.source.commit
        if drafter is not None:
            settings["spec"]["revision"] = drafter.commit
        return settings

    def request(self, prompt: Prompt, params: SamplingParams | None, namespace: str | None = None) -> Request:
        request = self.intake.request(prompt, self.sampling if params is None else params, self.capacity.tokens)
        request.namespace = check("namespace", namespace, str | None)
        return request

    def summary(self) -> dict[str, str]:
        capacity = self.capacity
        return describe(self.settings, self.source, self.execution, self.window) | {
            "capacity": f"{capacity.tokens:,} tokens of {capacity.bytes_per_token:,} bytes, "
            f"at most {capacity.max_context:,} in a request"
            + ", prefixes reused" * self.settings.cache.prefix
            + (f" from {capacity.checkpoints:,} checkpoints" if capacity.checkpoints else ""),
        }
