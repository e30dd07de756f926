"""From settings to a checked plan for one engine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dsa_runtime.config import parse
from dsa_runtime.engine.capacity import available_bytes, plan_capacity
from dsa_runtime.engine.execution import resolve
from dsa_runtime.engine.intake import Intake, Prompt
from dsa_runtime.engine.request import Request
from dsa_runtime.errors import blame
from dsa_runtime.models.checkpoint import stores_mtp
from dsa_runtime.models.source import find_source
from dsa_runtime.schema import check
from dsa_runtime.step.params import SamplingParams
from dsa_runtime.window import resolve_window


class Setup:
    """Everything that can be decided, and refused, before a weight is read."""

    def __init__(self, config: Mapping[Any, Any]) -> None:
        self.settings = parse(config)
        with blame("sampling"):
            self.sampling = SamplingParams(**self.settings.sampling)
        source, spec = find_source(self.settings.model), self.settings.spec
        has_mtp = spec.method != "none" and bool(source.shapes.mtp_layers)
        self.window = resolve_window(spec, has_mtp and (self.settings.model.weights == "random" or stores_mtp(source)))
        self.source = replace(source, shapes=replace(source.shapes, uses_mtp=self.window.uses_mtp))
        self.execution = resolve(self.settings, self.source.shapes)
        available = available_bytes(self.execution.device)
        self.capacity = plan_capacity(self.settings, self.source.shapes, self.execution, self.window, available)
        self.intake = Intake(self.source)

    def request(self, prompt: Prompt, params: SamplingParams | None, namespace: str | None = None) -> Request:
        request = self.intake.request(prompt, self.sampling if params is None else params, self.capacity.tokens)
        request.namespace = check("namespace", namespace, str | None)
        return request

    def summary(self) -> dict[str, str]:
        shapes, capacity, model = self.source.shapes, self.capacity, self.settings.model
        layers = f"{'first ' if model.layers else ''}{shapes.layers} layers, {sum(shapes.owns_indexer)} with an indexer"
        weights = ", random weights" if model.weights == "random" else ""
        spec = str(self.window)
        if self.settings.spec.method == "auto" and not self.window.depth:
            spec += " (the checkpoint has no MTP layer)"
        elif self.window.uses_mtp and shapes.layers < shapes.mtp_layers.start:
            spec += " (it drafts for the whole model, so spec=none may be faster)"
        return {
            "model": f"{self.source.name} ({shapes.model_type}, {layers}{weights})",
            **self.execution.summary,
            "spec": spec,
            "capacity": f"{capacity.tokens:,} tokens of {capacity.bytes_per_token:,} bytes, "
            f"at most {capacity.max_context:,} in a request" + ", prefixes reused" * self.settings.cache.prefix,
        }
