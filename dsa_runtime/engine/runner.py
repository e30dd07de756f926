"""Owns the device: builds the model, its pools and its graphs, and launches the scheduler's plans."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dsa_runtime.cache.pools import allocate_pools
from dsa_runtime.config import Settings
from dsa_runtime.engine.capacity import Capacity
from dsa_runtime.engine.execution import Execution
from dsa_runtime.engine.scheduler import Plan, Span
from dsa_runtime.graphs.region import Region
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.models.checkpoint import RandomTensors, Shards
from dsa_runtime.models.compiled import compile_model
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.models.parts import Build
from dsa_runtime.models.source import Source
from dsa_runtime.models.weights import Weights
from dsa_runtime.step.steps import RESULT_WORDS, Chunk, Steps, unpack
from dsa_runtime.step.table import RequestTable


def row_buckets(most: int) -> list[int]:
    sizes = (1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, most, 64))
    return [*(size for size in sizes if size < most), most]


def context_buckets(index_topk: int, most: int) -> list[int]:
    """The first is the shortcut's. The rest can be coarse, since kernels stop at each row's real length."""
    return [*(size for size in (index_topk, 8192, 32768, 131072) if index_topk <= size < most), most]


@dataclass
class Flight:
    """A launched step, with the host buffers that its results are on their way to."""

    plan: Plan
    chunks: list[Chunk]
    decoded: Tensor | None
    first_tokens: Tensor | None
    prompt_logprobs: Tensor | None
    done: torch.cuda.Event | None

    def land(self) -> int:
        """Wait for the step, hand its results to the requests, and return how many tokens they took."""
        if self.done is not None:
            self.done.synchronize()
        if self.prompt_logprobs is not None:
            parts = self.prompt_logprobs.split([len(chunk.targets) for chunk in self.chunks])
            for (request, start, _), part in zip(self.plan.prefill, parts, strict=True):
                if len(part) and not request.finish_reason:  # what a preempted request computes again, it already has
                    request.prompt_logprobs += part[len(request.prompt_logprobs) - start :].tolist()
        taken = 0
        prefilled = [span.request for span in self.plan.prefill if span.last]
        for requests, results, rounds in ((self.plan.decode, self.decoded, 1), (prefilled, self.first_tokens, 0)):
            for request, sample in zip(requests, [] if results is None else unpack(results), strict=True):
                if not request.finish_reason:  # otherwise it ended while this step was in flight
                    request.rounds += rounds
                    request.append(*sample)
                    taken += 1
        return taken


class Runner:
    def __init__(self, settings: Settings, source: Source, execution: Execution, capacity: Capacity) -> None:
        shapes, requests = source.shapes, settings.scheduler.max_requests
        self.device, self.ledger = execution.device, Ledger(execution.device)
        random = settings.model.weights == "random"
        weights = Weights(
            RandomTensors(shapes.fp8, self.device) if random else Shards(source), self.ledger, execution.dtype
        )
        self.model = Decoder(Build(shapes, weights, execution.variant), capacity.max_context)
        weights.load()
        self.pools = allocate_pools(
            self.ledger, shapes, capacity.pages, execution.latent_dtype, execution.index_dtype, capacity.scratch_words
        )
        self.table = RequestTable(self.ledger, requests, capacity.max_context, shapes.vocab)
        forward = compile_model(self.model, self.pools) if execution.compiled else partial(self.model, pools=self.pools)
        self.steps = Steps(forward, self.model.logits, self.table, execution.variant.tuned)
        self.decode = Region(
            "decode",
            self.steps.decode,
            inputs=self.ledger.zeros("region buffers", (requests,), torch.int32),
            outputs=self.ledger.zeros("region buffers", (requests, RESULT_WORDS), torch.int32),
            rows=row_buckets(min(requests, capacity.pages)),
            contexts=context_buckets(shapes.index_topk, capacity.max_context),
        )
        if execution.captured:
            self.ledger.record("graphs", self.decode.capture())

    def launch(self, plan: Plan) -> Flight:
        """Queue a step on the device, without waiting for any of it."""
        with self._on_device():
            for request in plan.admitted:
                self.table.admit(request.entry, request.params, request.seed, request.limit, request.stop_tokens)
            if plan.mappings:
                self.table.map_pages(plan.mappings)
            decoded = first_tokens = logprobs = done = None
            if plan.decode:
                decoded = self.decode([r.entry for r in plan.decode], max(r.scheduled for r in plan.decode))
            if chunks := [_chunk(span) for span in plan.prefill]:
                first_tokens, logprobs = self.steps.prefill(chunks)
            decoded, first_tokens, logprobs = map(_download, (decoded, first_tokens, logprobs))
            if self.device.type == "cuda":
                done = torch.cuda.Event()
                done.record()
        return Flight(plan, chunks, decoded, first_tokens, logprobs, done)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _on_device(self) -> AbstractContextManager[object]:
        # Any thread may drive the engine, and each has its own current device.
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


def _download(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to("cpu", non_blocking=True, copy=True)


def _chunk(span: Span) -> Chunk:
    request, start, end = span
    scored_end = min(end, request.prompt_length - 1)
    wanted = request.params.prompt_logprobs and len(request.prompt_logprobs) < scored_end
    targets = request.tokens[start + 1 : scored_end + 1] if wanted else []
    return Chunk(request.entry, start, request.tokens[start:end], span.last, targets)
