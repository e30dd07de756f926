"""Everything that can be decided, and refused, before an engine takes memory or starts other ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dsa_runtime.config.compose import parse
from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.settings import Settings
from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.parallel.all_reduce_choice import cannot_fuse
from dsa_runtime.parallel.rendezvous import launched_rank
from dsa_runtime.runner.capacity import Capacity, has_host_tier
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.drafter_choice import choose_drafter
from dsa_runtime.runner.host_memory import HostLayout, require_host_room
from dsa_runtime.runner.memory_plan import MemoryPlan, plan_memory
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.source import find_source


@dataclass(frozen=True)
class Preflight:
    """What an `EngineCore` starts from. A command checks its own input against this first."""

    config: RunnerConfig
    memory: MemoryPlan
    capacity: Capacity  # several ranks may end up with less, once they are connected
    inputs: InputProcessor


def preflight(settings_tree: Mapping[Any, Any]) -> Preflight:
    """Check a whole or partial tree of settings against the model and this machine."""
    settings = parse(settings_tree)
    default_params = default_sampling_params(settings)
    config = configure_rank(settings, rank=0)
    processes = settings.parallel.processes
    if launched_rank(processes) is None:
        config = replace(config, machine=config.machine.for_each_of(processes))

    memory = plan_memory(config).once_connected(config.machine.free_bytes)
    capacity = memory.require_capacity(config)
    if has_host_tier(settings):
        require_host_room(HostLayout.of(config, capacity))
    folder = config.source.folder
    tokenizer = None
    if folder is not None and (folder / "tokenizer.json").exists():
        tokenizer = Tokenizer(folder, settings.serve.chat_template)
    inputs = InputProcessor(
        config.shapes, tokenizer, default_params, capacity.tokens, config.source.generation_config()
    )
    return Preflight(config, memory, capacity, inputs)


def configure_rank(settings: Settings, rank: int) -> RunnerConfig:
    source, speculative = choose_drafter(settings, find_source(settings.model))
    config = RunnerConfig.resolve(settings, source, speculative, rank)
    obstacle = config.execution.fused_all_reduce_obstacle
    if settings.parallel.all_reduce == "fused" and obstacle:
        raise DsaError(cannot_fuse(obstacle))
    return config


def default_sampling_params(settings: Settings) -> SamplingParams:
    with blame("sampling"):
        return SamplingParams(**settings.sampling)
