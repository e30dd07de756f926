"""Decides how many tokens the pools hold, and refuses what cannot fit before any weight is read."""

import os
from dataclasses import dataclass

import torch

from dsa_runtime.config import Settings
from dsa_runtime.engine.execution import Execution
from dsa_runtime.errors import DsaError
from dsa_runtime.kernels.select import scratch_words
from dsa_runtime.memory import sizing
from dsa_runtime.memory.layout import PAGE, cdiv
from dsa_runtime.memory.ledger import Ledger, format_bytes
from dsa_runtime.models.checkpoint import RandomTensors
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.models.parts import Build
from dsa_runtime.models.weights import Weights
from dsa_runtime.shapes import Shapes
from dsa_runtime.step.table import RequestTable
from dsa_runtime.window import Window

CPU_TOKENS = 32768
SEGMENT_BYTES = 2 * 2**20  # the CUDA allocator rounds each large tensor up to this


@dataclass(frozen=True)
class Capacity:
    pages: int
    max_context: int  # of one request, prompt and output together
    scratch_words: int
    bytes_per_token: int

    @property
    def tokens(self) -> int:
        return self.pages * PAGE


def available_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def plan_capacity(settings: Settings, shapes: Shapes, execution: Execution, window: Window, available: int) -> Capacity:
    chunk, requests = settings.scheduler.chunk_tokens, settings.scheduler.max_requests
    round_rows, tuned = requests * max(window.rows, window.branching), execution.variant.tuned
    on_gpu = execution.device.type == "cuda"
    asked = settings.cache.tokens or (None if on_gpu else CPU_TOKENS)
    # More pages than this could never be used, which leaves room for other engines beside a small model.
    pages = cdiv(asked, PAGE) if asked else requests * cdiv(shapes.max_positions, PAGE)
    context = min(shapes.max_positions, pages * PAGE)
    chunk = min(chunk, pages * PAGE)

    row_words = scratch_words(context, shapes.index_topk, execution.device)
    budget = settings.indexer.scratch_mb * 10**6 // 4
    if row_words > budget:
        raise DsaError(f"indexer.scratch_mb must be at least {cdiv(4 * row_words, 10**6)} to score {context:,} keys.")
    scratch = min(budget, max(chunk, round_rows) * row_words)

    dry_run = Ledger(torch.device("meta"))
    weights = Weights(RandomTensors(shapes.fp8, dry_run.device), dry_run, execution.dtype)
    Decoder(Build(shapes, weights, execution.variant), context)
    RequestTable(dry_run, requests, context, shapes.vocab, tuned)
    working = sizing.working_bytes(shapes, execution.dtype, chunk, round_rows, tuned) + 4 * scratch
    if on_gpu:
        working += sizing.RUNTIME_BYTES + 8 * shapes.layers * SEGMENT_BYTES
    per_token = sizing.bytes_per_token(shapes, execution.latent_dtype, execution.index_dtype)
    fitting = (available - dry_run.bytes.total() - working) // (per_token * PAGE) - 1  # less the reserved page

    if fitting < 1:
        raise DsaError(
            f"The model does not fit: it needs {format_bytes(dry_run.bytes.total())} for weights and tables and "
            f"{format_bytes(working)} to work in, and {execution.device} has {format_bytes(available)}. "
            "Lower model.layers, scheduler.chunk_tokens or scheduler.max_requests, or use a larger device."
            + " spec=none would leave out the MTP layer and the drafts."
            * window.uses_mtp
        )
    fitting = min(fitting, 2**31 // PAGE - 1)  # slots are int32
    if asked and pages > fitting:
        raise DsaError(f"cache.tokens={asked} does not fit on {execution.device}. At most {fitting * PAGE} do.")
    pages = min(pages, fitting)
    return Capacity(pages, min(context, pages * PAGE), scratch, per_token)
