"""Puts one rank together: its model, its caches, its drafter and its regions.

Every lasting allocation is made from here. On torch's meta device the same code takes no memory, which is how
`memory_plan.py` learns what a rank will need.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dsa_runtime.batch import Forward
from dsa_runtime.cache.allocation import CacheAllocator
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.cache.mover import Mover
from dsa_runtime.cache.transfer import Transfer
from dsa_runtime.graphs.bucketed import BucketedGraphs
from dsa_runtime.graphs.region import Region, TokenGrid
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.sizing import request_buckets
from dsa_runtime.models.compiled import compile_model
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.models.kda import Replay
from dsa_runtime.models.parts import Build
from dsa_runtime.parallel.communicator import Communicator
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.runner.capacity import Capacity, prefill_rows
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.context_parallel import context_parallel_forward
from dsa_runtime.runner.layer_split import LayerSplit
from dsa_runtime.runner.mixed_buckets import coarse_grid, exact_grid, plain_grids
from dsa_runtime.runner.mixed_launcher import ForwardBySize, MixedBuffers, MixedLauncher
from dsa_runtime.runner.placement import CachePlacement
from dsa_runtime.runner.row_by_row import forward_by_row, forward_by_row_in_step, sampler_ops_by_row
from dsa_runtime.runner.step_regions import ProcessedRegions, StepRegions
from dsa_runtime.sampling.logits_processor import LogitsProcessor
from dsa_runtime.sampling.mask_mailbox import MaskMailbox
from dsa_runtime.sampling.mask_maker import MaskMaker
from dsa_runtime.sampling.mask_relay import MaskRelay
from dsa_runtime.sampling.processing_sampler import ProcessingSampler
from dsa_runtime.sampling.request_table import RequestTable
from dsa_runtime.sampling.sampler import RESULT_WORDS, Sampler, SamplerOps
from dsa_runtime.speculation.drafter import Drafter, DrafterParts
from dsa_runtime.speculation.methods import METHODS
from dsa_runtime.speculation.mixed_round import MixedRound
from dsa_runtime.speculation.round import Round
from dsa_runtime.weights.checkpoint import WholeCheckpoint
from dsa_runtime.weights.loader import Weights
from dsa_runtime.weights.lora import Update
from dsa_runtime.weights.sliced import Sliced


@dataclass(frozen=True)
class StepParts:
    """All that runs a step, around the model."""

    placement: CachePlacement
    sampler: Sampler
    drafter: Drafter
    plain: StepRegions
    processed: ProcessedRegions
    transfer: Transfer

    @property
    def regions(self) -> list[BucketedGraphs]:
        """The one that needs the most memory comes first."""
        return [*self.processed.regions, *self.plain.regions, self.transfer.region]


def build_model(
    config: RunnerConfig,
    capacity: Capacity,
    groups: Groups,
    ledger: Ledger,
    checkpoint: WholeCheckpoint,
    adapter: Mapping[str, Update],
) -> tuple[Build, Decoder]:
    """This rank's share of the model. Its weights are zeros until they are loaded."""
    variant = config.execution.variant
    tensors = Sliced(checkpoint, config.layout, config.shapes)
    weights = Weights(tensors, ledger, config.execution.dtype, tensors.shares(adapter))
    communicator = Communicator(
        groups.tensor, groups.cp, groups.dp, groups.fused, config.shapes.vocab, variant.backend, variant.invariant
    )
    build = Build(config.share, weights, variant, communicator)
    return build, Decoder(build, capacity.max_context)


def build_caches(config: RunnerConfig, capacity: Capacity, ledger: Ledger) -> tuple[CachePlacement, CacheAllocator]:
    scratch = ledger.empty("score scratch", (capacity.scratch_words,), torch.float32)
    allocator = CacheAllocator(ledger, config.execution.cache_types, capacity.cache_sizes(config), scratch)
    placement = LayerSplit if config.layout.layer_split else CachePlacement
    return placement(config, allocator), allocator


def build_step(config: RunnerConfig, capacity: Capacity, groups: Groups, build: Build, model: Decoder) -> StepParts:
    ledger = build.weights.ledger
    backend = build.variant.backend
    max_requests = config.settings.scheduler.max_requests
    placement, _ = build_caches(config, capacity, ledger)
    kv_cache = placement.kv_cache
    table = RequestTable(
        ledger, max_requests, capacity.max_context, config.shapes.vocab, backend, sliding=capacity.sliding_pages > 0
    )

    sampler = Sampler(_sampler_ops(config, model, build.variant.invariant), table)
    drafter_type = METHODS[config.speculative.method].drafter
    drafter = drafter_type(DrafterParts(build, model, kv_cache, sampler, config.speculative))
    forward_for = _build_forward(config, groups, model, placement)

    mover = Mover(ledger, kv_cache, config.shapes.layers, backend)
    replay = Replay(build, model.recurrences, kv_cache) if model.recurrences else None

    plain_round = Round(sampler, drafter, mover, replay, config.speculative.depth)

    def build_round(name: str, run_round: Round, sizes: Sequence[int]) -> Region:
        def function(entries: Tensor, size: int, width: int = 0) -> Tensor:
            return run_round(forward_for(size), entries, min(size, capacity.max_context), width)

        return Region(
            name,
            function,
            inputs=ledger.zeros("region buffers", (max_requests,), torch.int32),
            outputs=ledger.zeros("region buffers", (max_requests, run_round.depth + 1, RESULT_WORDS), torch.int32),
            rows=request_buckets(max_requests, capacity.pages),
            contexts=sizes,
            widths=config.speculative.widths,
        )

    mailbox = _build_mailbox(config, ledger)
    processing = _build_processing_sampler(config, groups, ledger, model, table, mailbox)
    processed_round = replace(plain_round, sampler=processing, drafter=drafter.with_sampler(processing))

    # Beside a prompt, a few rows more cost too little to be worth graphs for each width.
    plain_mixed = MixedRound(plain_round, max(config.speculative.widths, default=0), config.shapes.hidden)
    processed_mixed = replace(plain_mixed, round=processed_round)
    for_plain, for_processed = _mixed_grids(config, capacity, placement)
    buffers = MixedBuffers(ledger, plain_mixed, for_plain[-1], config.execution.dtype)
    plain = StepRegions(
        round=build_round("round", plain_round, placement.round_sizes),
        mixed=MixedLauncher("prefill", plain_mixed, forward_for, buffers, for_plain),
    )
    processed = ProcessedRegions(
        round=build_round("processed round", processed_round, placement.processed_round_sizes),
        mixed=MixedLauncher("processed prefill", processed_mixed, forward_for, buffers, for_processed),
        processor=processing.processor,
        masks=None if mailbox is None else MaskMaker(mailbox),
    )
    transfer = Transfer(
        ledger, table.page_tables, backend, kv_cache.full_planes(), kv_cache.sliding_planes(), kv_cache.states()
    )
    return StepParts(placement, sampler, drafter, plain, processed, transfer)


def _mixed_grids(
    config: RunnerConfig, capacity: Capacity, placement: CachePlacement
) -> tuple[list[TokenGrid], list[TokenGrid]]:
    """Those of plain steps, and those of processed ones."""
    most_requests = min(config.settings.scheduler.max_requests, capacity.pages)
    bounds = most_requests, prefill_rows(config, capacity.pages), placement.coarse_sizes
    if not config.execution.pads_prompts:
        return [exact_grid(*bounds)], [exact_grid(*bounds)]
    return plain_grids(*bounds), [coarse_grid(*bounds)]


def _sampler_ops(config: RunnerConfig, model: Decoder, invariant: bool) -> SamplerOps:
    ops = SamplerOps.pick(model.logits, config.execution.variant.backend, invariant)
    return sampler_ops_by_row(ops) if config.execution.variant.runs_row_by_row else ops


def _build_mailbox(config: RunnerConfig, ledger: Ledger) -> MaskMailbox | None:
    """Only rank 0 runs grammars, for all data-parallel groups."""
    if config.layout.rank != 0:
        return None
    settings = config.settings
    groups = settings.parallel.running_groups
    backend = config.execution.variant.backend
    return MaskMailbox(
        ledger, groups, settings.scheduler.max_requests, config.shapes.vocab, config.speculative, backend
    )


def _build_processing_sampler(
    config: RunnerConfig,
    groups: Groups,
    ledger: Ledger,
    model: Decoder,
    table: RequestTable,
    mailbox: MaskMailbox | None,
) -> ProcessingSampler:
    backend = config.execution.variant.backend
    processor = LogitsProcessor(ledger, len(table.lengths), table.vocab, config.speculative.depth, backend)
    ops = _sampler_ops(config, model, invariant=True)  # whose logprobs have the same bits as a plain round's

    layout = config.layout
    masks: MaskMailbox | MaskRelay | None = mailbox
    if groups.dp is not None and not layout.alone and layout.rank == layout.group_ranks(layout.group).start:
        masks = MaskRelay(groups.dp, mailbox, table.vocab, ledger.device)
    with_the_same_rows = [group for group in (groups.tensor, groups.cp) if group is not None]
    return ProcessingSampler(ops, table, processor, masks, with_the_same_rows)


def _build_forward(config: RunnerConfig, groups: Groups, model: Decoder, placement: CachePlacement) -> ForwardBySize:
    if (group := groups.cp) is not None:
        return lambda size: partial(context_parallel_forward, model, placement, group, size)
    forward = _local_forward(config, model, placement.kv_cache)
    return lambda size: forward


def _local_forward(config: RunnerConfig, model: Decoder, kv_cache: KvCache) -> Forward:
    forward: Forward = partial(model, kv_cache=kv_cache)
    if config.execution.compiled:
        forward = compile_model(model, kv_cache)
    if config.execution.variant.runs_row_by_row:
        forward = partial(forward_by_row if config.layout.dp == 1 else forward_by_row_in_step, forward)
    return forward
