"""Owns the device: builds the model, its pools and its graphs, and launches the scheduler's plans."""

from functools import partial

import torch
from torch import Tensor

from dsa_runtime.cache.mover import Mover
from dsa_runtime.cache.pools import allocate_pools
from dsa_runtime.cache.transfer import Transfer
from dsa_runtime.engine.flight import Flight
from dsa_runtime.engine.scheduler import Plan, Span
from dsa_runtime.engine.setup import Setup
from dsa_runtime.graphs.region import Region
from dsa_runtime.graphs.streams import pin_stream
from dsa_runtime.kernels.transfer import Kind
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.models.checkpoint import RandomTensors, Shards
from dsa_runtime.models.compiled import compile_model
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.models.parts import Build
from dsa_runtime.models.weights import Weights
from dsa_runtime.speculation.drafter import Drafter, NoDrafter
from dsa_runtime.speculation.mtp import ChainDrafter, TreeDrafter
from dsa_runtime.speculation.round import Round
from dsa_runtime.step.prefill import Chunk, Prefill
from dsa_runtime.step.sampler import RESULT_WORDS, Sampler
from dsa_runtime.step.table import RequestTable

DRAFTERS: dict[str, type[ChainDrafter | TreeDrafter]] = {"mtp": ChainDrafter, "tree": TreeDrafter}


def row_buckets(most: int) -> list[int]:
    sizes = (1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, most, 64))
    return [*(size for size in sizes if size < most), most]


def context_buckets(index_topk: int, most: int) -> list[int]:
    """The first is the shortcut's. The rest can be coarse, since kernels stop at each row's real length."""
    return [*(size for size in (index_topk, 8192, 32768, 131072) if index_topk <= size < most), most]


class Runner:
    def __init__(self, setup: Setup) -> None:
        settings, execution, capacity, window = setup.settings, setup.execution, setup.capacity, setup.window
        shapes, requests, tuned = setup.source.shapes, settings.scheduler.max_requests, execution.variant.tuned
        self.device, self.ledger = execution.device, Ledger(execution.device)
        self.ledger.mark("before load")
        self._on_stream = pin_stream(self.device)
        random = settings.model.weights == "random"
        checkpoint = RandomTensors(shapes.fp8, self.device) if random else Shards(setup.source)
        build = Build(shapes, Weights(checkpoint, self.ledger, execution.dtype), execution.variant)
        self.model = Decoder(build, capacity.max_context)
        build.weights.load()
        self.ledger.mark("after weights")
        self.memory_warnings = self.ledger.audit(self.model)
        self.pools = allocate_pools(
            self.ledger, shapes, capacity.pages, execution.latent_dtype, execution.index_dtype, capacity.scratch_words
        )
        self.table = RequestTable(self.ledger, requests, capacity.max_context, shapes.vocab, tuned)

        forward = compile_model(self.model, self.pools) if execution.compiled else partial(self.model, pools=self.pools)
        sampler = Sampler(self.model.logits, self.table, tuned)
        drafter: Drafter = NoDrafter(self.table)
        if self.model.mtp is not None:
            drafter = DRAFTERS[window.method](build, self.model.mtp, self.pools, sampler, window)
        self.prefill = Prefill(forward, sampler, drafter.absorb)
        self.round = Region(
            "round",
            Round(forward, sampler, drafter, Mover(self.ledger, self.pools, shapes.layers, tuned), window.depth),
            inputs=self.ledger.zeros("region buffers", (requests,), torch.int32),
            outputs=self.ledger.zeros("region buffers", (requests, window.depth + 1, RESULT_WORDS), torch.int32),
            rows=row_buckets(min(requests, capacity.pages)),
            contexts=context_buckets(shapes.index_topk, capacity.max_context),
        )
        self.transfer = Transfer(self.ledger, self.table.pages, tuned, self.pools.planes(shapes.cached_layers))
        self.regions = [self.round, self.transfer.region]
        for region in self.regions if execution.captured else ():
            self.ledger.record("graphs", region.capture(settings.graphs.max_streams))
        self.ledger.mark("after capture")

    def launch(self, plan: Plan) -> Flight:
        """Queue a step on the device, without waiting for any of it."""
        with self._on_stream(), torch.autocast(self.device.type, enabled=False):
            for request in plan.admitted:
                self.table.admit(request.entry, request.params, request.seed, request.limit, request.stop_tokens)
            self.transfer([(Kind.COPY, *copy) for copy in plan.copies], plan.mappings)
            decoded = first_tokens = logprobs = done = None
            if plan.decode:
                decoded = self.round([request.entry for request in plan.decode], plan.context)
            if chunks := [_chunk(span) for span in plan.prefill]:
                first_tokens, logprobs = self.prefill(chunks)
            decoded, first_tokens, logprobs = map(_download, (decoded, first_tokens, logprobs))
            if self.device.type == "cuda":
                done = torch.cuda.Event()
                done.record()
        return Flight(plan, chunks, decoded, first_tokens, logprobs, done)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _download(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to("cpu", non_blocking=True, copy=True)


def _chunk(span: Span) -> Chunk:
    request, start, end = span
    scored_end = min(end, request.prompt_length - 1)
    wanted = request.params.prompt_logprobs and len(request.prompt_logprobs) < scored_end
    following = None if span.last else request.tokens[end]
    return Chunk(request.entry, start, request.tokens[start:end], following, scored_end - start if wanted else 0)
