"""The plan command: will it fit? It runs the engine's own sizing, with no weights and no GPU."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any

from dsa_runtime.config.compose import parse
from dsa_runtime.config.settings import Settings
from dsa_runtime.engine.setup import describe, with_likely_drafter
from dsa_runtime.errors import DsaError
from dsa_runtime.memory.ledger import format_bytes
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.runner.capacity import Budget, draw_budget, inventory
from dsa_runtime.runner.execution import resolve
from dsa_runtime.runner.machine import GPU_MEBIBYTES, find_machine
from dsa_runtime.tools.output import Result, table
from dsa_runtime.weights.checkpoint import SCALE
from dsa_runtime.weights.source import Source, find_source

CONTEXT = 32768
FLOAT32 = SCALE, "e_score_correction_bias"


class _Planner:
    def __init__(self, settings: Settings, whole: Source) -> None:
        kept = whole.shapes.first_layers(settings.model.layers or whole.shapes.layers)
        self.settings, self.whole, self.machine = settings, whole, find_machine(settings)
        self.source, self.window = with_likely_drafter(settings, replace(whole, shapes=kept))
        self.execution = resolve(settings, self.source.shapes, self.machine)
        self.budget = draw_budget(settings, self.source.shapes, self.execution, self.window, self.machine)

    def checkpoint_bytes(self) -> int:
        spec = replace(
            self.settings.spec,
            method="auto",
            steps=None,
            branching=None,
            rows=None,
            path=None,
            windows="auto",
            calibration_s=None,
        )
        shapes = with_likely_drafter(replace(self.settings, spec=spec), self.whole)[0].shapes
        tensors = inventory(shapes, self.execution.variant)
        return sum(  # in the types that published checkpoints have
            prod(shape) * (1 if tensors.is_fp8(name) else 4 if name.endswith(FLOAT32) else shapes.float_bytes)
            for name, shape in tensors.required.items()
        )

    def remedies(self) -> Iterator[str]:
        """Single changes after which it fits, each with the tokens that it then holds."""
        s, budget = self.settings, self.budget

        def first_that_fits(changes: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
            for override, change in changes.items():
                try:
                    tokens = _Planner(replace(s, **change), self.whole).budget.capacity.tokens
                except DsaError:  # such as ranks that do not divide the model
                    continue
                if tokens:
                    yield f"{override}: {tokens:,} tokens"
                    return

        if budget.fitting_pages > 0:
            yield f"cache.tokens={budget.fitting_pages * PAGE}"
            if s.parallel.cp > 1 and not s.parallel.layer_split:
                split = {"parallel": replace(s.parallel, layer_split=True)}
                yield from first_that_fits({"parallel.layer_split=true": split})
            if s.cache.dtype != "fp8":
                yield from first_that_fits({"cache.dtype=fp8": {"cache": replace(s.cache, dtype="fp8")}})
        if (saved := budget.wanted.checkpoints) and budget.shortfall < budget.exact["state checkpoints"]:
            fewer = [saved >> halvings for halvings in range(1, saved.bit_length(), 2)]
            yield from first_that_fits(
                {f"cache.checkpoints={n}": {"cache": replace(s.cache, checkpoints=n)} for n in fewer}
            )
        if self.window.uses_mtp and budget.shortfall < budget.exact["weights"] / self.source.shapes.layers * 3:
            yield from first_that_fits({"spec=none": {"spec": replace(s.spec, method="none")}})
        weights = budget.exact["weights"] * s.parallel.tp
        ranks = [n for n in (2, 4, 8, 16, 32, 64) if n > s.parallel.tp and weights / n < budget.available]
        yield from first_that_fits({f"parallel.tp={n}": {"parallel": replace(s.parallel, tp=n)} for n in ranks})
        larger = [gpu for gpu, size in GPU_MEBIBYTES.items() if size * 2**20 > budget.available + budget.shortfall]
        yield from first_that_fits({f"gpu={gpu}": {"gpu": gpu, "device": "auto"} for gpu in larger})


def _bytes_by_owner(budget: Budget) -> dict[str, int]:
    """If it does not fit, with the smallest pool that was asked for."""
    slots = (1 + (budget.capacity.pages or budget.least_pages)) * PAGE
    return budget.exact | {pool: size * slots for pool, size in budget.per_token.items()} | budget.estimated


def plan(config: Mapping[Any, Any]) -> Result:
    settings = parse(config, planning=True)
    planner = _Planner(settings, find_source(replace(settings.model, layers=None, weights="random")))
    budget, shapes, ranks = planner.budget, planner.source.shapes, settings.parallel.tp * settings.parallel.cp
    capacity, context = budget.capacity, settings.plan.context or min(CONTEXT, shapes.max_positions)
    if context > shapes.max_positions:
        raise DsaError(f"plan.context={context} exceeds the model's {shapes.max_positions} positions. Lower it.")
    owners, fitting = _bytes_by_owner(budget), capacity.pages // cdiv(context, PAGE)
    data = {
        "path": describe(settings, planner.source, planner.execution, planner.window),
        "ranks": ranks,
        "checkpoint_bytes": planner.checkpoint_bytes(),
        "available_bytes": budget.available,
        "bytes_per_rank": owners,
        "estimates": [*budget.estimated, *(["available_bytes"] if settings.gpu else [])],
        "bytes_per_token": capacity.bytes_per_token,
        "max_tokens": capacity.tokens,
        "context": context,
        "concurrent_requests": min(fitting, settings.scheduler.max_requests),
        "fits": not budget.shortfall,
        "shortfall_bytes": max(sum(owners.values()) - budget.available, 0),
        "remedies": list(planner.remedies()) if budget.shortfall else [],
    }
    return Result(data, _text(data, planner))


def _text(data: Mapping[str, Any], planner: _Planner) -> str:
    sizes = data["bytes_per_rank"] | {"Total": sum(data["bytes_per_rank"].values())}
    rows = [(owner, format_bytes(size), "estimate" * (owner in data["estimates"])) for owner, size in sizes.items()]
    rows.append(("Available", format_bytes(data["available_bytes"]), "estimate" * bool(planner.settings.gpu)))
    head = [*data["path"].items(), ("checkpoint", f"{data['checkpoint_bytes']:,} bytes, MTP included")]
    lines = [
        table(head, left=2),
        "",
        table(rows, [f"The fullest of {data['ranks']} ranks" if data["ranks"] > 1 else "Owner", "Size", ""]),
        "",
    ]
    if data["fits"]:
        limited = " (scheduler.max_requests)" * (data["concurrent_requests"] == planner.settings.scheduler.max_requests)
        requests = f"or {data['concurrent_requests']:,} requests{limited} of {data['context']:,} tokens at once"
        lines.append(
            f"It fits: {data['max_tokens']:,} tokens of {data['bytes_per_token']:,} bytes, "
            + (f"{requests}." if data["concurrent_requests"] else f"too few for one request of {data['context']:,}.")
        )
    else:
        lacking = f"It does not fit: a rank lacks {format_bytes(data['shortfall_bytes'])}."
        lines.append(f"{lacking} A token would take {data['bytes_per_token']:,} bytes. Any one of these would help:")
        lines += [f"  {remedy}" for remedy in (*data["remedies"], "model.layers=N, to try a part of the model")]
    if not planner.machine.is_gpu:
        lines.append(f"This is for the CPU. To plan for a GPU, add gpu={'|'.join(GPU_MEBIBYTES)}.")
    return "\n".join(lines)
