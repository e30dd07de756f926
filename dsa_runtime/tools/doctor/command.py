"""Checks this machine and this checkpoint."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from dsa_runtime.config.compose import parse
from dsa_runtime.config.layers import MoeSpec
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.preflight import default_sampling_params, preflight
from dsa_runtime.errors import DsaError
from dsa_runtime.graphs.bucketed import TooManyStreams
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.parallel.all_reduce_choice import WrongSum
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.drafter_choice import choose_likely_drafter
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.tools.doctor import checkpoint, kernels, rope, running, writers
from dsa_runtime.tools.doctor.check import Check, NotRun, run_check
from dsa_runtime.tools.driver import Driver
from dsa_runtime.tools.output import EXIT_CODES, Result, decide, memory_table, table, versions
from dsa_runtime.weights.lora import Update, read_adapter
from dsa_runtime.weights.source import find_source

ENGINE_CHECKS: dict[str, Callable[[Driver], str]] = {
    "stream bound": running.stream_bound,
    "slot 0, layers": writers.every_layer,
    "RoPE in use": rope.pairing_in_use,
    "RoPE for the weights": rope.pairing_for_weights,
    "kernels": kernels.against_references,
    "generation": running.generation,
    "memory": running.memory,
}


def _not_run(reason: str) -> Callable[..., str]:
    def refuse(*_: object) -> str:
        raise NotRun(reason)

    return refuse


def _understood(shapes: Shapes) -> dict[str, str]:
    """What config.json was taken to say, for the user to compare with what they expect."""
    mla = shapes.mla
    indexer = shapes.indexer
    moe = shapes.moe
    lines = {}
    if (kda := shapes.kda) is not None:
        lines["recurrence"] = f"{kda.heads} heads of {kda.dim}, in {len(shapes.recurrent_layers)} layers"
    lines["attention"] = f"{mla.heads} heads, latent {mla.latent} + {mla.rope}, softmax scale {mla.softmax_scale:.4g}"

    rotation = f"theta {mla.rotary.theta:g}" if mla.rope else "none"
    if mla.rotary.yarn is not None:
        rotation += f", YaRN factor {mla.rotary.yarn.factor:g}"
    lines["RoPE"] = f"{rotation}, {shapes.max_positions:,} positions"

    owners = ", ".join(str(layer.number) for layer in shapes.running_layers if layer.indexer is not None)
    lines["index"] = f"{indexer.heads} heads of {indexer.dim}, in layers {owners}"
    if indexer.pool > 1:
        lines["index"] += f", pools of {indexer.pool}"

    shared_experts = moe.shared_width // moe.expert_width
    moe_layers = sum(isinstance(layer.mlp, MoeSpec) for layer in shapes.layer_specs)
    lines["experts"] = f"{moe.experts_per_token} of {moe.experts} and {shared_experts} shared, in {moe_layers} layers"
    quantization = shapes.storage.quantization
    stored_as = "not quantized" if quantization is None else quantization.describe()
    lines["weights"] = f"{stored_as}, hidden {shapes.hidden}, vocabulary {shapes.vocab:,}"
    return lines


def _chat(folder: Path | None, template_file: str | None) -> str:
    """How the model chats. One that cannot is still a sound model, so this is no check."""
    if folder is None or not (folder / "tokenizer.json").exists():
        return "this model cannot chat. It has no tokenizer.json."
    try:
        return Tokenizer(folder, template_file).chat.summary()
    except DsaError as error:
        return f"this model cannot chat. {error}"


def _engine_settings(config: RunnerConfig) -> dict[str, Any]:
    """The settings of the engine that is checked, whose small cache leaves room for the references."""
    cache = config.settings.cache
    tokens = cache.tokens or max(4 * config.shapes.indexer.top_k + 64, 256)
    return asdict(replace(config.settings, cache=replace(cache, tokens=tokens)))


def _failed_start(error: Exception) -> Check:
    if isinstance(error, TooManyStreams):
        return Check("stream bound", "fail", str(error))
    if isinstance(error, WrongSum):
        return Check("all-reduce", "fail", str(error))
    if isinstance(error, DsaError):  # such as a model too large for this machine
        return Check("start-up", "not run", str(error))
    return Check("start-up", "fail", f"{type(error).__name__}: {error}")


class _Examination:
    """The checks that have run so far, and what the engine said of itself."""

    def __init__(self, config: RunnerConfig) -> None:
        self.config = config
        self.path = config.describe()
        self.checks: list[Check] = []
        self.memory: dict[str, Any] = {}

    def check(self, name: str, work: Callable[[], str]) -> None:
        print(f"checking {name}", file=sys.stderr)
        self.checks.append(run_check(name, work))

    def check_files(self, adapter: Mapping[str, Update]) -> None:
        source = self.config.source
        variant = self.config.execution.variant
        no_files = _not_run("the weights are random") if self.config.settings.model.weights == "random" else None
        self.check("tensors", no_files or partial(checkpoint.tensors, source, variant))
        self.check("finite weights", no_files or partial(checkpoint.finite_weights, source))
        if adapter:
            self.check("adapter", partial(checkpoint.adapter, adapter, source, variant))

    def check_ops(self) -> None:
        machine = self.config.machine
        no_kernels = _not_run(machine.obstacle) if machine.obstacle else None
        self.check("exact top-k", partial(kernels.exact_topk, machine.device))
        self.check("slot 0, references", partial(writers.every_writer, machine.device, Backend.REFERENCE))
        self.check("slot 0, kernels", no_kernels or partial(writers.every_writer, machine.device, machine.backend))

    def check_engine(self) -> None:
        try:
            core = EngineCore(preflight(_engine_settings(self.config)))
        except Exception as error:
            failed = _failed_start(error)
            others = [name for name in ENGINE_CHECKS if name != failed.name]
            self.checks += [failed, *(Check(name, "not run", "the engine did not start") for name in others)]
            return
        with core:
            if core.all_reduce is not None:
                self.path["reduce"] = core.all_reduce.description
                if core.all_reduce.results != "not tried":  # otherwise NCCL alone runs
                    self.check("all-reduce", partial(running.all_reduce, core.all_reduce))
            driver = Driver(core)
            for name, work in ENGINE_CHECKS.items():
                self.check(name, partial(work, driver))
            self.memory = core.stats()["memory_phases"]


def doctor(settings_tree: Mapping[Any, Any]) -> Result:
    # The user's mistakes come first, and are no verdict. The checks must see each op, which compiling would hide.
    settings = parse(settings_tree)
    source, speculative = choose_likely_drafter(settings, find_source(settings.model))
    default_sampling_params(settings)
    config = RunnerConfig.resolve(replace(settings, compile=False), source, speculative)
    adapter = read_adapter(settings.lora.path, source.shapes)

    examination = _Examination(config)
    examination.check_files(adapter)
    examination.check_ops()
    examination.check_engine()
    checks = examination.checks
    if settings.compile:
        checks.append(Check("compile=true", "not run", "the checks run the model uncompiled"))

    verdict, worst_status = decide({check.status for check in checks}, "not run")
    worst = [check for check in checks if check.status == worst_status]
    data: dict[str, Any] = {
        "versions": versions(),
        "path": examination.path,
        "config": _understood(source.shapes) | {"chat": _chat(source.folder, settings.serve.chat_template)},
        "checks": [check._asdict() for check in checks],
        "memory": examination.memory,
        "verdict": verdict,
        "reasons": [f"{check.name}: {check.detail}" for check in worst],
    }
    return Result(data, _text(data, checks, worst), EXIT_CODES[verdict])


def _text(data: Mapping[str, Any], checks: list[Check], worst: list[Check]) -> str:
    head = {"versions": ", ".join(f"{name} {version}" for name, version in data["versions"].items())}
    parts = [
        table((head | data["path"] | data["config"]).items(), left=2),
        table(checks, ["Check", "Result", ""], left=3),
    ]
    if data["memory"]:
        parts.append(memory_table(data["memory"]))
    verdict = f"verdict: {data['verdict']}"
    if worst:
        status = "failed" if worst[0].status == "fail" else worst[0].status
        verdict += f" ({status}: {'; '.join(check.name for check in worst)})"
    return "\n\n".join([*parts, verdict])
