"""The state of running requests, on the device, where a step advances it without the host."""

from collections.abc import Collection

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.config.sampling_params import STOP_TOKENS, SamplingParams
from dsa_runtime.graphs.region import upload
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.ops.window import lay_out

MIN_TEMPERATURE = 1e-6  # keeps 1 / temperature finite


class RequestTable:
    """A column for each request. Entry 0 never runs, and stands for padding."""

    def __init__(
        self, ledger: Ledger, max_requests: int, max_context: int, vocab: int, tuned: bool, windowed: bool = False
    ) -> None:
        def fields(count: int, dtype: torch.dtype) -> Tensor:
            return ledger.zeros("request table", (count, 1 + max_requests), dtype)

        self.device, self.vocab, self.max_context = ledger.device, vocab, max_context
        self._lay_out = lay_out.pick(tuned)
        # One tensor, so that one command can map a page of either kind.
        shape = (1 + windowed) * (1 + max_requests), cdiv(max_context, PAGE)
        self.page_tables = ledger.zeros("request table", shape, torch.int32)
        self.pages, self.window_pages = self.page_tables[: 1 + max_requests], self.page_tables[1 + max_requests :]
        self.progress = fields(4 + STOP_TOKENS, torch.int32)
        # A length counts cached tokens, so it is also the last token's position. A limit counts prompt and output.
        self.lengths, self.last_tokens, self.running, self.limits = self.progress[:4]
        self.stops = self.progress[4:]
        self.filters = fields(3, torch.float32)  # temperature, top_p, min_p
        self.draws = fields(3, torch.int64)  # top_k, seed, top_logprobs

    def admit(self, entry: int, params: SamplingParams, seed: int, limit: int, stop_tokens: Collection[int]) -> None:
        stops = [*stop_tokens, *[-1] * STOP_TOKENS][:STOP_TOKENS]
        temperature = params.temperature and max(params.temperature, MIN_TEMPERATURE)
        top_k = params.top_k if 0 < params.top_k < self.vocab else 0
        signed_seed = (seed + 2**63) % 2**64 - 2**63
        for table, values in (
            (self.progress, [0, 0, 1, limit, *stops]),
            (self.filters, [temperature, params.top_p, params.min_p]),
            (self.draws, [top_k, signed_seed, min(params.top_logprobs, self.vocab)]),
        ):
            table[:, entry] = upload(values, table.dtype, self.device)

    def committed_rows(
        self, tokens: Tensor, positions: Tensor, entries: Tensor, starts: Tensor, context: int, window: int
    ) -> Batch:
        """Rows whose positions the host knows."""
        slots = self.pages[entries, positions // PAGE] * PAGE + positions % PAGE
        return Batch(tokens, positions, entries, slots, positions + 1, None, starts, self.pages, context, window)

    def new_rows(
        self, entries: Tensor, tokens: Tensor, context: int, first: int = 0, ancestors: Tensor | None = None
    ) -> Batch:
        """Rows for tokens [requests, count], from `first` entries past each request's length on: see `lay_out`."""
        count, state = tokens.shape[1], (self.lengths, self.running, self.limits, self.pages, self.max_context)
        positions, requests, slots, prefix = self._lay_out(entries, ancestors, first, count, *state)
        masks = None if ancestors is None else ancestors.flatten() * (slots >= 0)
        starts = torch.arange(0, tokens.numel() + 1, count, dtype=torch.int32, device=self.device)
        return Batch(
            tokens.flatten(),
            positions,
            requests,
            slots,
            prefix,
            masks,
            starts,
            self.pages,
            context,
            count,
            committed=False,
        )
