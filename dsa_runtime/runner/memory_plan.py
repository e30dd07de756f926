"""What a rank's memory goes to. It decides the cache's size, and refuses what cannot fit before a weight is read."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

import torch

from dsa_runtime.config.caches import KdaStateSpec
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError
from dsa_runtime.kernels.hopper import attend_dense
from dsa_runtime.memory import sizing
from dsa_runtime.memory.ledger import Ledger, format_bytes
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.models.parts import Build, Variant
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.runner.build import build_caches, build_model, build_step
from dsa_runtime.runner.capacity import (
    Capacity,
    fixed_tokens,
    has_host_tier,
    prefill_rows,
    round_rows,
    wanted_capacity,
)
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.host_copier import allocate_staging
from dsa_runtime.runner.host_memory import HostLayout
from dsa_runtime.weights.checkpoint import Checkpoint
from dsa_runtime.weights.loader import Weights
from dsa_runtime.weights.lora import Update, read_adapter, refuse_unfit
from dsa_runtime.weights.random_tensors import RandomTensors
from dsa_runtime.weights.shards import tensor_names

MAX_PAGES = 2**31 // PAGE - 1  # slots are int32


@dataclass(frozen=True)
class MemoryPlan:
    """The fullest rank's memory, in bytes by owner. The paged caches get what the rest leaves."""

    available: int
    exact: dict[str, int]
    estimated: dict[str, int]
    per_token: dict[str, int]
    wanted: Capacity
    least_pages: int  # with fewer, the engine does not start

    @property
    def fitting_pages(self) -> int:
        left = self.available - sum(self.exact.values()) - sum(self.estimated.values())
        return min(left // (self.wanted.bytes_per_token * PAGE) - 1, MAX_PAGES)  # less the reserved page

    @property
    def shortfall(self) -> int:
        """The bytes that are lacking, to within a page."""
        return max(self.least_pages - self.fitting_pages, 0) * self.wanted.bytes_per_token * PAGE

    @property
    def capacity(self) -> Capacity:
        pages = 0 if self.shortfall else min(self.wanted.pages, self.fitting_pages)
        return replace(self.wanted, pages=pages, max_context=min(self.wanted.max_context, pages * PAGE))

    def once_connected(self, free_bytes: int) -> "MemoryPlan":
        """The plan for a rank that has these bytes left after its communicators have taken theirs."""
        estimated = dict(self.estimated)
        if "collectives" in estimated:
            estimated["collectives"] = sizing.LATE_COLLECTIVE_BYTES
        return replace(self, available=free_bytes, estimated=estimated)

    def require_capacity(self, config: RunnerConfig) -> Capacity:
        if self.fitting_pages < 1:
            raise DsaError(self._does_not_fit(config))
        if self.shortfall:
            asked = config.settings.cache.tokens or self.wanted.tokens
            raise DsaError(
                f"cache.tokens={asked} does not fit on {config.machine.device}. At most {self.fitting_pages * PAGE} do."
            )
        return self.capacity

    def _does_not_fit(self, config: RunnerConfig) -> str:
        lasting = format_bytes(sum(self.exact.values()))
        working = format_bytes(sum(self.estimated.values()))
        sentences = [
            f"The model does not fit: it needs {lasting} for weights, tables and state and {working} to work in, and "
            f"{config.machine.device} has {format_bytes(self.available)}.",
            "Lower model.layers, scheduler.chunk_tokens or scheduler.max_requests, or use more or larger devices.",
        ]
        if config.speculative.uses_mtp:
            sentences.append("spec=none would leave out the MTP layer and the drafts.")
        if self.wanted.snapshots:
            sentences.append("Fewer cache.checkpoints would also help.")
        return " ".join(sentences)


def plan_memory(config: RunnerConfig) -> MemoryPlan:
    """Build the rank on the meta device, and add estimates of what only a running step takes."""
    wanted = wanted_capacity(config)
    adapter = read_adapter(config.settings.lora.path, config.shapes)
    if adapter:
        refuse_unfit(adapter, inventory(config.shapes, config.execution.variant).weights)

    config = replace(config, layout=replace(config.layout, rank=0), execution=replace(config.execution, compiled=False))
    ledger = Ledger(torch.device("meta"))
    groups = Groups.skipped(config.layout)
    stand_in = RandomTensors(config.shapes, ledger.device, checkpoint_names(config))
    build, model = build_model(config, wanted, groups, ledger, stand_in, adapter)
    parts = build_step(config, wanted, groups, build, model)
    graphs = sum(len(region.buckets()) for region in parts.regions) if config.execution.captured else 0
    if has_host_tier(config.settings):
        allocate_staging(ledger, HostLayout.of(config, wanted))

    may_go_dense = any(isinstance(module, Attention) and module.may_go_dense for module in model.modules())
    per_token = _bytes_per_token(config, wanted)
    return MemoryPlan(
        available=config.machine.free_bytes,
        exact={owner: size for owner, size in ledger.bytes.items() if owner not in per_token},
        estimated=_estimate(config, wanted, graphs, may_go_dense),
        per_token=per_token,
        wanted=replace(wanted, bytes_per_token=sum(per_token.values())),
        least_pages=wanted.pages if fixed_tokens(config) else 1,
    )


def dry_run(
    shapes: Shapes,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    variant: Variant,
    positions: int,
    updates: Mapping[str, Update] | None = None,
) -> None:
    """Build the whole model without memory, so that the checkpoint is asked for all its tensors."""
    ledger = Ledger(torch.device("meta"))
    Decoder(Build(shapes, Weights(checkpoint, ledger, dtype, updates), variant), positions)


def checkpoint_names(config: RunnerConfig) -> Set[str]:
    """The names of the tensors that will be loaded, as far as they are known. They show what is quantized."""
    return frozenset() if config.settings.model.weights == "random" else tensor_names(config.source)


def inventory(shapes: Shapes, variant: Variant, names: Set[str] = frozenset()) -> RandomTensors:
    """A stand-in for the checkpoint, whose `required` holds every tensor that the whole model asks for."""
    tensors = RandomTensors(shapes, torch.device("meta"), names)
    dry_run(shapes, tensors, torch.bfloat16, variant, 1)
    return tensors


def _bytes_per_token(config: RunnerConfig, capacity: Capacity) -> dict[str, int]:
    """By owner, on the rank where a token takes the most. The ranks of a tensor group are all alike."""

    def on_rank(rank: int) -> dict[str, int]:
        rank_config = replace(config, layout=replace(config.layout, rank=rank))
        _, allocator = build_caches(rank_config, capacity, Ledger(torch.device("meta")))
        return {owner: cdiv(size, PAGE) for owner, size in allocator.page_bytes.items()}

    by_rank = map(on_rank, config.layout.group_ranks(0)[:: config.layout.tp])
    return max(by_rank, key=lambda by_owner: sum(by_owner.values()))


def _estimate(config: RunnerConfig, capacity: Capacity, graphs: int, may_go_dense: bool) -> dict[str, int]:
    layout = config.layout
    tuned = config.execution.variant.tuned

    def working_bytes(rows: int, logit_rows: int) -> int:
        dtype = config.execution.dtype
        return sizing.working_bytes(config.share, config.shapes.vocab, dtype, rows, logit_rows, tuned, layout.dp)

    requests = config.settings.scheduler.max_requests
    prompt_tokens = prefill_rows(config, capacity.pages)
    sampled_rows = round_rows(config) + requests  # in a mixed round, which is the largest of the graphs
    states_of_prompts = prompt_tokens * config.shapes.hidden * config.execution.dtype.itemsize
    estimated = {
        "graphs": working_bytes(sampled_rows + prompt_tokens, sampled_rows * 3 // 2),  # with processed logits
        "prefill": states_of_prompts + working_bytes(0, sizing.LOGIT_ROWS),  # for prompt logprobs
    }
    if tuned:  # KDA's chunked kernels read one copy of a layer's states, and write another
        states = (spec for _, spec in config.share.cache_specs if isinstance(spec, KdaStateSpec))
        estimated["graphs"] += 2 * requests * max((4 * spec.heads * spec.dim**2 for spec in states), default=0)
    if may_go_dense:
        estimated["graphs"] += attend_dense.working_bytes(sampled_rows + prompt_tokens)
    if config.machine.is_gpu:
        node_bytes = graphs * sizing.NODE_BYTES
        if layout.cp > 1:  # the exchanges of keys and rows double a layer's kernels
            node_bytes *= 2
        elif layout.dp > 1:  # without its two collectives, such a layer takes 4% more
            node_bytes += node_bytes // 4
        estimated["runtime"] = sizing.RUNTIME_BYTES + config.shapes.layers * (8 * sizing.SEGMENT_BYTES + node_bytes)
    if config.machine.is_gpu and config.settings.parallel.processes > 1:
        groups = sum(size > 1 for size in (layout.tp, layout.cp, layout.dp))
        estimated["collectives"] = groups * sizing.COLLECTIVE_BYTES
    return estimated
