"""Checks this machine and this checkpoint."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from dsa_runtime.config.compose import parse
from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.settings import Settings
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.engine.setup import Setup, describe, with_likely_drafter
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.graphs.region import TooManyStreams
from dsa_runtime.parallel.all_reduce_choice import WrongSum
from dsa_runtime.parallel.layout import resolve_layout
from dsa_runtime.runner.execution import resolve
from dsa_runtime.runner.machine import find_machine
from dsa_runtime.tools.doctor import checkpoint, kernels, rope, running, writers
from dsa_runtime.tools.doctor.check import Check, NotRun, run_check
from dsa_runtime.tools.output import EXIT_CODES, Result, decide, memory_table, table, versions
from dsa_runtime.tools.stepper import Stepper
from dsa_runtime.weights.lora import read_adapter
from dsa_runtime.weights.source import Source, find_source

ENGINE_CHECKS: dict[str, Callable[[Stepper], str]] = {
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


def _understood(s: Shapes) -> dict[str, str]:
    yarn = f", YaRN factor {s.yarn.factor:g}" if s.yarn else ""
    owners = ", ".join(str(layer) for layer, owns in s.cached_layers.items() if owns)
    experts = f"{s.experts_per_token} of {s.experts} and {s.shared_width // s.expert_width} shared"
    recurrence = s.kda and f"{s.kda.heads} heads of {s.kda.dim}, in {len(s.recurrent_layers)} layers"
    return ({"recurrence": recurrence} if recurrence else {}) | {
        "attention": f"{s.heads} heads, latent {s.latent} + {s.rope}, softmax scale {s.softmax_scale:.4g}",
        "RoPE": (f"theta {s.theta:g}{yarn}" if s.rope else "none") + f", {s.max_positions:,} positions",
        "index": f"{s.index_heads} heads of {s.index_dim}, in layers {owners}"
        + f", pools of {s.index_pool}" * (s.index_pool > 1),
        "experts": f"{experts}, in {sum(s.has_experts)} layers",
        "weights": f"{'FP8' if s.fp8 else 'not quantized'}, hidden {s.hidden}, vocabulary {s.vocab:,}",
    }


def _engine_settings(settings: Settings, source: Source) -> dict[str, Any]:
    """A small pool leaves room for the references. They and the hooks must see each op, which compiling would hide."""
    cache = replace(settings.cache, tokens=settings.cache.tokens or max(4 * source.shapes.index_topk + 64, 256))
    return asdict(replace(settings, cache=cache, compile=False))


def _failed_start(error: Exception) -> Check:
    if isinstance(error, TooManyStreams):
        return Check("stream bound", "fail", str(error))
    if isinstance(error, WrongSum):
        return Check("all-reduce", "fail", str(error))
    if isinstance(error, DsaError):  # such as a model too large for this machine
        return Check("start-up", "not run", str(error))
    return Check("start-up", "fail", f"{type(error).__name__}: {error}")


def doctor(config: Mapping[Any, Any]) -> Result:
    settings, checks, memory = parse(config), list[Check](), {}
    source, window = with_likely_drafter(settings, find_source(settings.model))
    with blame("sampling"):
        SamplingParams(**settings.sampling)
    resolve_layout(settings.parallel, source.shapes)  # the user's mistakes come first, and are no verdict
    updates = read_adapter(settings.lora.path, source.shapes)
    machine = find_machine(settings)
    execution = resolve(replace(settings, compile=False), source.shapes, machine)
    path = describe(settings, source, execution, window)

    def check(name: str, work: Callable[[], str]) -> None:
        print(f"checking {name}", file=sys.stderr)
        checks.append(run_check(name, work))

    random = _not_run("the weights are random") if settings.model.weights == "random" else None
    check("tensors", random or partial(checkpoint.tensors, source, execution.variant))
    check("finite weights", random or partial(checkpoint.finite_weights, source))
    if updates:
        check("adapter", partial(checkpoint.adapter, updates, source, execution.variant))
    check("exact top-k", partial(kernels.exact_topk, machine.device))
    check("slot 0, references", partial(writers.every_writer, machine.device, False))
    untuned = _not_run(machine.obstacle) if machine.obstacle else None
    check("slot 0, kernels", untuned or partial(writers.every_writer, machine.device, True))
    with ExitStack() as stack:
        try:
            engine = stack.enter_context(Stepper(Setup(_engine_settings(settings, source))))
        except Exception as error:
            checks.append(first := _failed_start(error))
            checks += [
                Check(name, "not run", "the engine did not start") for name in ENGINE_CHECKS if name != first.name
            ]
        else:
            if (choice := engine.all_reduce) is not None:
                path["reduce"] = choice.description
                if choice.results != "not tried":  # otherwise NCCL alone runs
                    check("all-reduce", partial(running.all_reduce, choice))
            for name, work in ENGINE_CHECKS.items():
                check(name, partial(work, engine))
            memory = engine.stats()["memory_phases"]
    if settings.compile:
        checks.append(Check("compile=true", "not run", "the checks run the model uncompiled"))

    verdict, worst = decide({check.status for check in checks}, "not run")
    data: dict[str, Any] = {
        "versions": versions(),
        "path": path,
        "config": _understood(source.shapes),
        "checks": [check._asdict() for check in checks],
        "memory": memory,
        "verdict": verdict,
        "reasons": [f"{check.name}: {check.detail}" for check in checks if check.status == worst],
    }
    head = {"versions": ", ".join(f"{name} {version}" for name, version in data["versions"].items())}
    parts = [
        table((head | data["path"] | data["config"]).items(), left=2),
        table(checks, ["Check", "Result", ""], left=3),
    ]
    parts += [memory_table(memory)] if memory else []
    names = "; ".join(check.name for check in checks if check.status == worst)
    parts.append(
        f"verdict: {verdict} ({'failed' if worst == 'fail' else worst}: {names})" if names else "verdict: promote"
    )
    return Result(data, "\n\n".join(parts), EXIT_CODES[verdict])
