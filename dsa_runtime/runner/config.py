"""All that one rank has decided about its model before it takes any memory."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

from dsa_runtime.config.settings import Settings
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.parallel.layout import Layout, resolve_layout
from dsa_runtime.runner.execution import Execution, resolve_execution
from dsa_runtime.runner.machine import Machine, find_machine
from dsa_runtime.weights.files import Source


@dataclass(frozen=True)
class RunnerConfig:
    """The settings, with every `auto` resolved against the model and the machine."""

    settings: Settings
    source: Source
    speculative: SpeculativeConfig
    layout: Layout
    machine: Machine
    execution: Execution

    @classmethod
    def resolve(cls, settings: Settings, source: Source, speculative: SpeculativeConfig, rank: int = 0) -> Self:
        """`source` and `speculative` come from `choose_drafter`."""
        layout = resolve_layout(settings.parallel, source.shapes, rank)
        machine = find_machine(settings)
        return cls(settings, source, speculative, layout, machine, resolve_execution(settings, source.shapes, machine))

    @property
    def shapes(self) -> Shapes:
        """The whole model's."""
        return self.source.shapes

    @cached_property
    def share(self) -> Shapes:
        """The shapes of this rank's part of the model."""
        return self.layout.share(self.shapes)

    def settings_for_workers(self) -> dict[str, Any]:
        """The settings with the hub's commits that this rank found, since a branch may move while others start."""
        settings = asdict(self.settings)
        settings["model"]["revision"] = self.source.commit
        if self.source.drafter is not None:
            settings["spec"]["revision"] = self.source.drafter.commit
        return settings

    def describe(self) -> dict[str, str]:
        """Which path runs, and why: the first lines of the start-up report."""
        lines = {"model": self._describe_model(), **self.execution.summary, "spec": self._describe_drafter()}
        if self.settings.lora.path is not None:
            lines["adapter"] = self.settings.lora.path
        if self.layout.ranks > 1:
            lines["ranks"] = self.layout.describe()
        return lines

    def _describe_model(self) -> str:
        shapes = self.shapes
        name = self.source.name
        if self.source.commit is not None:
            name += f" at {self.source.commit[:12]}"
        indexers = sum(layer.indexer is not None for layer in shapes.layer_specs)
        layers = f"first {shapes.layers}" if self.settings.model.layers else shapes.layers
        parts = [shapes.model_type, f"{layers} layers", f"{indexers} with an indexer"]
        if shapes.recurrent_layers:
            parts.append(f"{len(shapes.recurrent_layers)} recurrent")
        if self.settings.model.weights == "random":
            parts.append("random weights")
        return f"{name} ({', '.join(parts)})"

    def _describe_drafter(self) -> str:
        if self.settings.spec.method == "auto" and not self.speculative.depth:
            return f"{self.speculative} (the checkpoint has no MTP layer)"
        if self.speculative.uses_mtp and self.shapes.layers < len(self.shapes.stored_layers):
            return f"{self.speculative} (it drafts for the whole model, so spec=none may be faster)"
        return str(self.speculative)
