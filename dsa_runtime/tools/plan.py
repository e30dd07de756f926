"""The plan command: will it fit? It runs the engine's own sizing, with no weights and no GPU."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

from dsa_runtime.cache.states import SNAPSHOTS_OWNER
from dsa_runtime.config.compose import parse
from dsa_runtime.config.settings import Settings, check_combinations
from dsa_runtime.errors import DsaError
from dsa_runtime.memory.ledger import format_bytes
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.runner.capacity import has_host_tier
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.drafter_choice import choose_likely_drafter
from dsa_runtime.runner.host_memory import HostLayout
from dsa_runtime.runner.machine import GPU_MEBIBYTES
from dsa_runtime.runner.memory_plan import MemoryPlan, checkpoint_names, inventory, plan_memory
from dsa_runtime.tools.output import Result, table
from dsa_runtime.weights.files import Source
from dsa_runtime.weights.source import find_source

DEFAULT_CONTEXT = 32768
RANK_COUNTS = 1, 2, 4, 8, 16, 32, 64
FLOAT32_ENDING = "e_score_correction_bias"  # of the tensors that published checkpoints keep in float32
MTP_LAYER_BOUND = 3  # the MTP layer and its drafts take less than this many average layers


class _Planner:
    """The memory plan of some settings, and what would mend one that does not fit."""

    def __init__(self, settings: Settings, whole: Source) -> None:
        """`whole` has all of the model's layers."""
        self.settings = settings
        self.whole = whole
        kept = replace(whole, shapes=whole.shapes.first_layers(settings.model.layers or whole.shapes.layers))
        self.config = RunnerConfig.resolve(settings, *choose_likely_drafter(settings, kept))
        self.memory = plan_memory(self.config)

    @cached_property
    def checkpoint_bytes(self) -> int:
        """Of the whole model with its MTP layer, in the types that published checkpoints have."""
        unset = dict.fromkeys(("steps", "branching", "rows", "path", "revision", "calibration_s"))
        spec = replace(self.settings.spec, method="auto", windows="auto", **unset)
        source, _ = choose_likely_drafter(replace(self.settings, spec=spec), self.whole)
        tensors = inventory(source.shapes, self.config.execution.variant, checkpoint_names(self.config))

        def value_bytes(name: str) -> int:
            if (stored_type := tensors.stored_types[name]) is not None:
                return stored_type.itemsize
            return 4 if name.endswith(FLOAT32_ENDING) else source.shapes.storage.float_bytes

        unread = sum(tensors.format_of(name).unread_bytes for name in tensors.weights)
        return unread + sum(prod(shape) * value_bytes(name) for name, shape in tensors.required.items())

    def remedies(self) -> Iterator[str]:
        """Single changes after which it fits, each with the tokens that it then holds."""
        settings = self.settings
        memory = self.memory
        if memory.fitting_pages > 0:
            yield f"cache.tokens={memory.fitting_pages * PAGE}"
            if settings.parallel.cp > 1 and not settings.parallel.layer_split:
                yield from self._first_that_fits("parallel.layer_split", [True])
            if settings.cache.dtype != "fp8":
                yield from self._first_that_fits("cache.dtype", ["fp8"])

        snapshots = memory.wanted.snapshots
        if snapshots and memory.shortfall < memory.exact[SNAPSHOTS_OWNER]:
            fewer = [snapshots >> halvings for halvings in range(1, snapshots.bit_length(), 2)]
            yield from self._first_that_fits("cache.checkpoints", fewer)
        layer_bytes = memory.exact["weights"] / self.config.shapes.layers
        if self.config.speculative.uses_mtp and memory.shortfall < MTP_LAYER_BOUND * layer_bytes:
            yield from self._first_that_fits("spec", ["none"])

        weight_bytes = memory.exact["weights"] * settings.parallel.tp
        more_ranks = [tp for tp in RANK_COUNTS if tp > settings.parallel.tp]
        yield from self._first_that_fits(
            "parallel.tp", [tp for tp in more_ranks if weight_bytes / tp < memory.available]
        )
        needed = memory.available + memory.shortfall
        yield from self._first_that_fits("gpu", [gpu for gpu, size in GPU_MEBIBYTES.items() if size * 2**20 > needed])

    def concurrent_requests(self, context: int) -> int:
        in_a_group = min(self.memory.capacity.pages // cdiv(context, PAGE), self.settings.scheduler.max_requests)
        return self.config.layout.dp * in_a_group

    def layouts_that_hold(self, requests: int, context: int) -> list[str]:
        """The overrides of each layout that holds so many requests at once, on the fewest ranks on which any does."""
        shapes = self.config.shapes
        whole_model_bytes = self.checkpoint_bytes * shapes.layers // len(shapes.stored_layers)
        for ranks in RANK_COUNTS:
            if whole_model_bytes > 2 * ranks * self.memory.available:  # far from fitting, so not worth planning
                continue
            layouts = [self._layout(dp, ranks // dp, requests, context) for dp in RANK_COUNTS if dp <= ranks]
            if any(layouts):
                return [layout for layout in layouts if layout is not None]
        return []

    def _layout(self, dp: int, tp: int, requests: int, context: int) -> str | None:
        max_requests = max(cdiv(requests, dp), self.settings.scheduler.max_requests)
        parallel = replace(self.settings.parallel, dp=dp, tp=tp, cp=1, layer_split=False, alone=False)
        settings = _changed(replace(self.settings, parallel=parallel), "scheduler.max_requests", max_requests)
        try:
            check_combinations(settings)
            held = _Planner(settings, self.whole).concurrent_requests(context)
        except DsaError:  # such as ranks that do not divide the model
            return None
        if held < requests:
            return None
        overrides = f"parallel.dp={dp} parallel.tp={tp}"
        if max_requests > self.settings.scheduler.max_requests:
            overrides += f" scheduler.max_requests={max_requests}"
        return f"{overrides}: {held:,} requests"

    def _first_that_fits(self, key: str, values: list[Any]) -> Iterator[str]:
        for value in values:
            try:
                in_a_group = _Planner(_changed(self.settings, key, value), self.whole).memory.capacity.tokens
            except DsaError:  # such as ranks that do not divide the model
                continue
            if in_a_group:
                yield f"{key}={str(value).lower()}: {self.settings.parallel.dp * in_a_group:,} tokens"
                return


def _changed(settings: Settings, key: str, value: Any) -> Settings:
    """The settings under one more override."""
    if key == "gpu":
        return replace(settings, gpu=value, device="auto")
    group, name = ("spec", "method") if key == "spec" else key.split(".")
    return replace(settings, **{group: replace(getattr(settings, group), **{name: value})})


def _bytes_by_owner(memory: MemoryPlan) -> dict[str, int]:
    """If it does not fit, with the smallest cache that was asked for."""
    slots = (1 + (memory.capacity.pages or memory.least_pages)) * PAGE
    return memory.exact | {owner: size * slots for owner, size in memory.per_token.items()} | memory.estimated


def _host_tier(planner: _Planner) -> dict[str, Any]:
    if not has_host_tier(planner.settings):
        return {"host_tokens": 0, "host_bytes": {}}
    layout = HostLayout.of(planner.config, planner.memory.capacity)
    return {"host_tokens": layout.tokens, "host_bytes": layout.bytes_by_component}


def plan(config: Mapping[Any, Any]) -> Result:
    settings = parse(config, planning=True)
    planner = _Planner(settings, find_source(replace(settings.model, layers=None, weights="random")))
    memory = planner.memory
    max_positions = planner.config.shapes.max_positions
    context = settings.plan.context or min(DEFAULT_CONTEXT, max_positions)
    if context > max_positions:
        raise DsaError(f"plan.context={context} exceeds the model's {max_positions} positions. Lower it.")

    owners = _bytes_by_owner(memory)
    estimates = list(memory.estimated)
    if settings.gpu:
        estimates.append("available_bytes")
    data = {
        "path": planner.config.describe(),
        "ranks": planner.config.layout.ranks,
        "checkpoint_bytes": planner.checkpoint_bytes,
        "available_bytes": memory.available,
        "bytes_per_rank": owners,
        "estimates": estimates,
        "bytes_per_token": memory.capacity.bytes_per_token,
        "groups": planner.config.layout.dp,
        "max_tokens": planner.config.layout.dp * memory.capacity.tokens,
        **_host_tier(planner),
        "context": context,
        "concurrent_requests": planner.concurrent_requests(context),
        "requests": settings.plan.requests,
        "layouts": planner.layouts_that_hold(settings.plan.requests, context) if settings.plan.requests else [],
        "fits": not memory.shortfall,
        "shortfall_bytes": max(sum(owners.values()) - memory.available, 0),
        "remedies": list(planner.remedies()) if memory.shortfall else [],
    }
    return Result(data, _text(data, planner.config))


def _text(data: Mapping[str, Any], config: RunnerConfig) -> str:
    def row(label: str, size: int, key: str) -> tuple[str, str, str]:
        return label, format_bytes(size), "estimate" if key in data["estimates"] else ""

    rows = [row(owner, size, owner) for owner, size in data["bytes_per_rank"].items()]
    rows.append(row("Total", sum(data["bytes_per_rank"].values()), "total"))
    rows.append(row("Available", data["available_bytes"], "available_bytes"))
    head = [*data["path"].items(), ("checkpoint", f"{data['checkpoint_bytes']:,} bytes, MTP included")]
    heading = f"The fullest of {data['ranks']} ranks" if data["ranks"] > 1 else "Owner"

    lines = [table(head, left=2), "", table(rows, [heading, "Size", ""]), ""]
    lines += [_it_fits(data, config.settings)] if data["fits"] else _it_does_not_fit(data)
    if data["host_tokens"]:
        size = format_bytes(sum(data["host_bytes"].values()))
        tokens = f"{data['host_tokens']:,} tokens"
        if config.layout.dp > 1:
            tokens += " in each group"
        lines.append(f"The host tier takes {size} of each host's memory, for {tokens}.")
    if data["requests"]:
        lines += _layouts(data)
    if not config.machine.is_gpu:
        lines.append(f"This is for the CPU. To plan for a GPU, add gpu={'|'.join(GPU_MEBIBYTES)}.")
    return "\n".join(lines)


def _it_fits(data: Mapping[str, Any], settings: Settings) -> str:
    verdict = f"It fits on {data['ranks']} ranks" if data["ranks"] > 1 else "It fits"
    tokens = f"{verdict}: {data['max_tokens']:,} tokens of {data['bytes_per_token']:,} bytes"
    if data["groups"] > 1:
        tokens += f" in {data['groups']} groups"
    if not data["concurrent_requests"]:
        return f"{tokens}, too few for one request of {data['context']:,}."
    requests = f"{data['concurrent_requests']:,} requests"
    if data["concurrent_requests"] == data["groups"] * settings.scheduler.max_requests:
        requests += " (scheduler.max_requests)"
    return f"{tokens}, or {requests} of {data['context']:,} tokens at once."


def _layouts(data: Mapping[str, Any]) -> list[str]:
    wanted = f"{data['requests']:,} requests of {data['context']:,} tokens"
    if not data["layouts"]:
        return [f"No layout of up to {RANK_COUNTS[-1]} ranks holds {wanted}."]
    return [f"With the fewest ranks, each of these holds {wanted}:", *(f"  {layout}" for layout in data["layouts"])]


def _it_does_not_fit(data: Mapping[str, Any]) -> list[str]:
    lacking = f"It does not fit: a rank lacks {format_bytes(data['shortfall_bytes'])}."
    lines = [f"{lacking} A token would take {data['bytes_per_token']:,} bytes. Any one of these would help:"]
    return lines + [f"  {remedy}" for remedy in (*data["remedies"], "model.layers=N, to try a part of the model")]
