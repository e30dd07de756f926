"""Decides how many tokens the pools hold, and refuses what cannot fit before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

import torch

from dsa_runtime.cache.draft_cache import allocate_pools
from dsa_runtime.cache.states import StateFormat
from dsa_runtime.config.settings import Settings
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.errors import DsaError
from dsa_runtime.kernels.select import scratch_words
from dsa_runtime.memory import sizing
from dsa_runtime.memory.ledger import Ledger, format_bytes
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.models.parts import Build, Variant
from dsa_runtime.parallel.layout import resolve_layout
from dsa_runtime.runner.execution import Execution
from dsa_runtime.runner.machine import Machine
from dsa_runtime.sampling.request_table import RequestTable
from dsa_runtime.weights.checkpoint import Checkpoint, RandomTensors
from dsa_runtime.weights.loader import Weights
from dsa_runtime.weights.lora import Update, read_adapter, refuse_unfit
from dsa_runtime.weights.sliced import Sliced

CPU_TOKENS, LEAST_CHECKPOINTS = 32768, 16
SEGMENT_BYTES = 2 * 2**20  # the CUDA allocator rounds each large tensor up to this
MAX_PAGES = 2**31 // PAGE - 1  # slots are int32


@dataclass(frozen=True)
class Capacity:
    pages: int
    max_context: int  # of one request, prompt and output together
    scratch_words: int
    bytes_per_token: int
    checkpoints: int  # of recurrent state
    window_pages: int  # of the drafter's sliding window

    @property
    def tokens(self) -> int:
        return self.pages * PAGE


@dataclass(frozen=True)
class Budget:
    """The fullest rank's memory, in bytes by owner. The pools get what the rest leaves."""

    available: int
    exact: dict[str, int]
    estimated: dict[str, int]
    per_token: dict[str, int]
    wanted: Capacity  # the most that could be used, or what cache.tokens asks for
    least_pages: int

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


def dry_run(
    shapes: Shapes, checkpoint: Checkpoint, dtype: torch.dtype, variant: Variant, positions: int,
    updates: Mapping[str, Update] | None = None,
) -> Ledger:  # fmt: skip
    """Build the model without memory: the ledger counts its bytes, and the checkpoint is asked for its tensors."""
    ledger = Ledger(torch.device("meta"))
    Decoder(Build(shapes, Weights(checkpoint, ledger, dtype, updates), variant), positions)
    return ledger


def inventory(shapes: Shapes, variant: Variant) -> RandomTensors:
    """Its `required` holds every tensor that the whole model asks for."""
    dry_run(shapes, tensors := RandomTensors(shapes, torch.device("meta")), torch.bfloat16, variant, 1)
    return tensors


def state_format(settings: Settings, share: Shapes, execution: Execution, window: SpeculativeConfig) -> StateFormat:
    own, requests = settings.cache, settings.scheduler.max_requests
    if share.kda is None and (own.checkpoints is not None or own.checkpoint_dtype != "auto"):
        raise DsaError(
            "cache.checkpoints and cache.checkpoint_dtype are for models with recurrent layers. Leave them out."
        )
    count = 0 if share.kda is None or not own.prefix else own.checkpoints or max(2 * requests, LEAST_CHECKPOINTS)
    return StateFormat(share, execution.dtype, requests, window.rows, count, own.checkpoint_dtype == "int8")


def _window_pages(settings: Settings, shapes: Shapes, window: SpeculativeConfig, context: int, chunk: int) -> int:
    own = settings.cache
    if shapes.drafter is None or not shapes.drafter.window:
        if own.window_tokens is not None and settings.spec.method != "none":
            raise DsaError("cache.window_tokens is for a DSpark drafter with a sliding window. Leave it out.")
        return 0
    size, requests = min(shapes.drafter.window, context), settings.scheduler.max_requests
    return sizing.window_pages(size, requests, window.rows, chunk, own.window_tokens if own.prefix else 0)


def draw_budget(
    settings: Settings, shapes: Shapes, execution: Execution, window: SpeculativeConfig, machine: Machine
) -> Budget:
    chunk, requests = settings.scheduler.chunk_tokens, settings.scheduler.max_requests
    round_rows, tuned = requests * max(window.rows, window.branching, window.block), execution.variant.tuned
    asked = settings.cache.tokens or (None if machine.is_gpu else CPU_TOKENS)
    # More pages than this could never be used, which leaves room for other engines beside a small model.
    pages = cdiv(asked, PAGE) if asked else requests * cdiv(shapes.max_positions, PAGE)
    context, chunk = min(shapes.max_positions, pages * PAGE), min(chunk, pages * PAGE)

    row_words, most = (
        scratch_words(context, shapes.index_topk, machine.hopper, shapes.index_pool),
        settings.indexer.scratch_mb * 10**6 // 4,
    )
    if row_words > most:
        raise DsaError(f"indexer.scratch_mb must be at least {cdiv(4 * row_words, 10**6)} to score {context:,} keys.")
    scratch = min(most, max(chunk, round_rows) * row_words)

    layout = resolve_layout(settings.parallel, shapes)
    share, tensors = layout.share(shapes), Sliced(RandomTensors(shapes, torch.device("meta")), layout, shapes)
    if updates := read_adapter(settings.lora.path, shapes):
        refuse_unfit(updates, inventory(shapes, execution.variant).required)
    ledger = dry_run(share, tensors, execution.dtype, execution.variant, context, tensors.shares(updates))
    window_pages = _window_pages(settings, shapes, window, context, chunk)
    allocate_pools(ledger, share.drafter, execution.dtype, window_pages, sliding=True)
    RequestTable(ledger, requests, context, shapes.vocab, tuned, window_pages > 0)
    states = state_format(settings, share, execution, window)
    states.allocate(ledger)
    ledger.record("score scratch", 4 * scratch)
    whole_logits = replace(share, vocab=shapes.vocab)
    estimated = {
        "graphs": sizing.working_bytes(whole_logits, execution.dtype, round_rows, round_rows, tuned),
        "prefill": sizing.working_bytes(whole_logits, execution.dtype, chunk, sizing.LOGIT_ROWS, tuned),
    }
    if share.kda is not None and tuned:  # the chunked kernels read one copy of a layer's states and write another
        estimated["prefill"] += 2 * requests * share.kda.heads * share.kda.dim**2 * 4
    if machine.is_gpu:
        graphs = prod(map(len, sizing.round_buckets(shapes, requests, pages, layout.layer_split)))
        graphs *= max(len(window.widths), 1)
        nodes = graphs * sizing.NODE_BYTES * (2 if layout.cp > 1 else 1)  # the exchanges double a layer's kernels
        estimated["runtime"] = sizing.RUNTIME_BYTES + shapes.layers * (8 * SEGMENT_BYTES + nodes)
    if machine.is_gpu and settings.parallel.processes > 1:
        estimated["collectives"] = sizing.COLLECTIVE_BYTES * ((layout.tp > 1) + (layout.cp > 1))
    dtypes = execution.latent_dtype, execution.index_dtype
    by_rank = (
        sizing.bytes_per_token(shapes, replace(layout, rank=rank).kept_layers(shapes), *dtypes, layout.layer_split)
        for rank in range(0, layout.ranks, layout.tp)
    )
    per_token = max(by_rank, key=lambda pools: sum(pools.values()))
    per_token |= sizing.drafter_bytes_per_token(share.drafter, execution.dtype)
    wanted = Capacity(pages, context, scratch, sum(per_token.values()), states.checkpoints, window_pages)
    return Budget(machine.free_bytes, dict(ledger.bytes), estimated, per_token, wanted, pages if asked else 1)


def require_capacity(budget: Budget, settings: Settings, window: SpeculativeConfig, machine: Machine) -> Capacity:
    if budget.fitting_pages < 1:
        lasting, working = (format_bytes(sum(part.values())) for part in (budget.exact, budget.estimated))
        raise DsaError(
            f"The model does not fit: it needs {lasting} for weights, tables and state and {working} to work in, and "
            f"{machine.device} has {format_bytes(budget.available)}. "
            "Lower model.layers, scheduler.chunk_tokens or scheduler.max_requests, or use more or larger devices."
            + " spec=none would leave out the MTP layer and the drafts." * window.uses_mtp
            + " Fewer cache.checkpoints would also help." * bool(budget.wanted.checkpoints)
        )  # fmt: skip
    if budget.shortfall:
        asked, most = (
            budget.wanted.tokens if settings.cache.tokens is None else settings.cache.tokens,
            budget.fitting_pages,
        )
        raise DsaError(f"cache.tokens={asked} does not fit on {machine.device}. At most {most * PAGE} do.")
    return budget.capacity
