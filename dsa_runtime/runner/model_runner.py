"""Owns the device: builds the model, its pools and its graphs, and launches the scheduler's plans."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.draft_cache import DraftCache, allocate_pools
from dsa_runtime.cache.kv_cache import PoolFormat
from dsa_runtime.cache.layer_split import LayerSplit
from dsa_runtime.cache.mover import Mover
from dsa_runtime.cache.shared import Sharing
from dsa_runtime.cache.transfer import Transfer
from dsa_runtime.engine.flight import Forecast, Results
from dsa_runtime.engine.orders import Orders
from dsa_runtime.engine.setup import Setup
from dsa_runtime.graphs.region import Region
from dsa_runtime.graphs.stopwatch import Stopwatch
from dsa_runtime.graphs.streams import pin_stream
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.memory.sizing import round_buckets
from dsa_runtime.models.compiled import compile_model
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.models.kda import Replay
from dsa_runtime.models.parts import Build
from dsa_runtime.parallel.communicator import Communicator
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.runner.capacity import state_format
from dsa_runtime.runner.interleaved import Interleaved
from dsa_runtime.runner.prefill import Prefill
from dsa_runtime.runner.row_by_row import RowSampler, forward_by_row
from dsa_runtime.sampling.request_table import RequestTable
from dsa_runtime.sampling.sampler import RESULT_WORDS, Sampler
from dsa_runtime.speculation.drafter import Drafter, NoDrafter
from dsa_runtime.speculation.dspark.drafter import BlockDrafter
from dsa_runtime.speculation.dspark.rehearsal import Rehearsal
from dsa_runtime.speculation.mtp import ChainDrafter, TreeDrafter
from dsa_runtime.speculation.round import Round
from dsa_runtime.weights.checkpoint import RandomTensors, joined, open_folders, shard_paths
from dsa_runtime.weights.loader import Weights
from dsa_runtime.weights.lora import read_adapter
from dsa_runtime.weights.read_ahead import read_ahead
from dsa_runtime.weights.sliced import Sliced

DRAFTERS: dict[str, type[ChainDrafter | TreeDrafter]] = {"mtp": ChainDrafter, "tree": TreeDrafter}


class ModelRunner:
    """One rank's. Making it involves no other rank, and `capture`, `load_weights` and `launch` do.

    The graphs are captured over weights that are still zeros, so nothing refuses a start after minutes of loading.
    """

    def __init__(self, setup: Setup, groups: Groups) -> None:
        settings, execution, capacity, window = setup.settings, setup.execution, setup.capacity, setup.window
        shapes, requests, tuned = setup.source.shapes, settings.scheduler.max_requests, execution.variant.tuned
        self.setup, self.device, self.ledger = setup, execution.device, Ledger(execution.device)
        self.groups = groups
        self.ledger.mark("before load")
        self._on_stream = pin_stream(self.device)
        if self.device.type == "cuda":
            # This makes cuBLAS's workspace, which outlives the engine. Later it would be cut from some freed segment
            # of gigabytes, and keep all of it.
            torch.cuda.current_blas_handle()
        build = self._build_model()
        form = PoolFormat(shapes, capacity.pages, execution.latent_dtype, execution.index_dtype)
        scratch = self.ledger.empty("score scratch", (capacity.scratch_words,), torch.float32)
        recurrent, open_pools = state_format(settings, build.shapes, execution, window).allocate(self.ledger)
        paged = form.allocate(self.ledger, setup.layout.kept_layers(shapes), scratch)
        self.kv_cache = replace(paged, recurrent=recurrent, open_pools=open_pools)
        windowed, own = capacity.window_pages > 0, build.shapes.drafter
        self.table = RequestTable(self.ledger, requests, capacity.max_context, shapes.vocab, tuned, windowed)
        full = allocate_pools(self.ledger, own, execution.dtype, capacity.pages, sliding=False)
        sliding = allocate_pools(self.ledger, own, execution.dtype, capacity.window_pages, sliding=True)
        tables = {n: self.table.window_pages if n in sliding else self.table.pages for n in sorted(full | sliding)}
        self.contexts = [DraftCache((full | sliding)[n], table) for n, table in tables.items()]

        self.split = None
        if groups.context is not None and setup.layout.layer_split:
            two_streams = self.device.type == "cuda" and settings.graphs.max_streams > 1
            self.split = LayerSplit(self.ledger, self.kv_cache, form, setup.layout, groups.context, two_streams)
        forward: Callable[[Batch], Tensor] = partial(self.model, kv_cache=self.kv_cache)
        if groups.context is not None:
            forward = Interleaved(self.model, self.split or Sharing(self.kv_cache, groups.context))
        elif execution.compiled:
            forward = compile_model(self.model, self.kv_cache)
        sampler = Sampler(self.model.logits, self.table, tuned, settings.deterministic)
        if settings.deterministic and not tuned:
            forward, sampler = partial(forward_by_row, forward), RowSampler(self.model.logits, self.table)
        drafter: Drafter = NoDrafter(self.table)
        if self.model.mtp is not None:
            drafter = DRAFTERS[window.method](build, self.model.mtp, self.kv_cache, sampler, window)
        self.dspark: BlockDrafter | None = None
        if self.model.dspark is not None:
            drafter = self.dspark = BlockDrafter(build, self.model.dspark, self.contexts, sampler, window)
        self.prefill = Prefill(forward, sampler, drafter.absorb)
        mover = Mover(self.ledger, self.kv_cache, shapes.layers, tuned)
        replay = Replay(build, self.model.recurrences, self.kv_cache) if self.model.recurrences else None
        pack = None if self.dspark is None else self.dspark.pack
        self.round = self._round_region(Round(forward, sampler, drafter, mover, replay, window.depth, pack))
        planes, window_planes = ([pool.view(torch.uint8) for pool in kv_cache.values()] for kv_cache in (full, sliding))
        planes += self.kv_cache.planes(shapes.cached_layers)
        self.transfer = Transfer(
            self.ledger, self.table.page_tables, tuned, planes, window_planes, self.kv_cache.states()
        )
        self.regions = [self.round, self.transfer.region]

    def capture(self) -> dict[str, int | None]:
        """Returns the streams of each region's replay, where they were measured."""
        bound = None if self.groups.nccl_left_alone else self.setup.settings.graphs.max_streams
        for region in self.regions if self.setup.execution.captured else ():
            self.ledger.record("graphs", region.capture(bound))
        self.ledger.mark("after capture")
        return {region.name: region.streams for region in self.regions}

    def load_weights(self) -> None:
        with self._on_stream():
            self._weights.load(read_ahead(self._shards, self.groups.host))
        del self._weights  # which keeps a shard mapped
        self._return_spare_memory()

    def launch(self, orders: Orders) -> Results:
        """Queue a step on the device, without waiting for any of it."""
        with self._on_stream(), torch.autocast(self.device.type, enabled=False):
            for admission in orders.admitted:
                self.table.admit(*admission)
            self.transfer(orders.moves, orders.mappings)
            decoded = first_tokens = logprobs = done = forecast = None
            if orders.decode:
                decoded, forecast = self._decode(orders)
            if orders.chunks:
                occupied = None if self.split is None else self.split.occupy(orders.prefill_pages)
                first_tokens, logprobs = self.prefill(orders.chunks, occupied)
                self.transfer(orders.saves)
            decoded, first_tokens, logprobs = (
                None if part is None else _download(part) for part in (decoded, first_tokens, logprobs)
            )
            if self.device.type == "cuda":
                done = torch.cuda.Event()
                done.record()
        return Results(decoded, first_tokens, logprobs, done, forecast)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def close(self) -> None:
        self.synchronize()
        for region in self.regions:
            region.release()

    def _decode(self, orders: Orders) -> tuple[Tensor, Forecast | None]:
        count = len(orders.decode)
        bound = orders.context if self.split is None else PAGE * len(self.split.occupy(orders.round_pages))
        if self.dspark is None:
            return self.round(orders.decode, bound), None
        if orders.rehearsal:
            self._rehearsal(count, bound)
        with Stopwatch(self.device) as stopwatch:
            decoded = self.round(orders.decode, bound, orders.width)
        survival, windows = (_download(part[:count]) for part in (self.dspark.survival, self.dspark.windows))
        return decoded, Forecast(survival, windows, stopwatch)

    @cached_property
    def _rehearsal(self) -> Rehearsal:
        kv_cache = (
            *self.kv_cache.latent.values(),
            *self.kv_cache.index.values(),
            *(context.pool for context in self.contexts),
        )
        capacity = self.setup.capacity
        return Rehearsal(self.table, kv_cache, capacity.pages, capacity.window_pages, self.setup.window.rows)

    def _build_model(self) -> Build:
        setup, groups, shapes, variant = self.setup, self.groups, self.setup.source.shapes, self.setup.execution.variant
        random = setup.settings.model.weights == "random"
        folders = [] if random else open_folders(setup.source)
        self._shards = shard_paths(folders)
        tensors = Sliced(RandomTensors(shapes, self.device) if random else joined(folders), setup.layout, shapes)
        updates = tensors.shares(read_adapter(setup.settings.lora.path, shapes))
        self._weights = Weights(tensors, self.ledger, setup.execution.dtype, updates)
        communicator = Communicator(
            groups.tensor, groups.context, groups.fused, shapes.vocab, variant.tuned, variant.invariant
        )
        build = Build(setup.layout.share(shapes), self._weights, variant, communicator)
        self.model = Decoder(build, setup.capacity.max_context)
        self._weights.check()
        if random:  # whole tensors are drawn on the device, for which there is room only before the pools
            self._weights.load()
        self._return_spare_memory()  # or the first small buffer would keep a whole segment of loading's
        self.ledger.mark("after weights")
        self.memory_warnings = self.ledger.audit(self.model)
        return build

    def _return_spare_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _round_region(self, run: Round) -> Region:
        """Under the layer split its graphs go by the tokens of the whole batch, which also bound each row's context."""
        capacity, requests, split = self.setup.capacity, self.setup.settings.scheduler.max_requests, self.split
        function: Callable[..., Tensor] = run
        if split is not None:

            def function(entries: Tensor, tokens: int, width: int = 0) -> Tensor:
                return run(entries, min(tokens, capacity.max_context), width, occupied=split.occupied[: tokens // PAGE])

        inputs = self.ledger.zeros("region buffers", (requests,), torch.int32)
        outputs = self.ledger.zeros("region buffers", (requests, run.depth + 1, RESULT_WORDS), torch.int32)
        buckets = round_buckets(self.setup.source.shapes, requests, capacity.pages, split is not None)
        return Region("round", function, inputs, outputs, *buckets, self.setup.window.widths)


def _download(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)
