"""The state of running requests, on the device, where a step advances it without the host."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.graphs.region import upload
from dsa_runtime.memory.layout import PAGE, cdiv
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.step.params import SamplingParams

STOP_TOKENS = 16  # the device knows this many; the host catches any others a step late
MIN_TEMPERATURE = 1e-6  # keeps 1 / temperature finite
LENGTH, LAST_TOKEN, RUNNING, LIMIT, STOPS = range(5)  # the fields of `progress`


class RequestTable:
    """A column for each request. Entry 0 never runs, and stands for padding."""

    def __init__(self, ledger: Ledger, max_requests: int, max_context: int, vocab: int) -> None:
        def fields(count: int, dtype: torch.dtype) -> Tensor:
            return ledger.zeros("request table", (count, 1 + max_requests), dtype)

        self.device, self.vocab = ledger.device, vocab
        self.pages = ledger.zeros("request table", (1 + max_requests, cdiv(max_context, PAGE)), torch.int32)
        # LENGTH counts cached tokens, so it is also LAST_TOKEN's position. LIMIT counts prompt and output together.
        self.progress = fields(STOPS + STOP_TOKENS, torch.int32)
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

    def map_pages(self, mappings: Sequence[tuple[int, int, int]]) -> None:
        """Each mapping is (entry, the page's number within the request, page)."""
        entry, index, page = upload(mappings, torch.int32, self.device).unbind(1)
        self.pages[entry, index] = page

    def batch(
        self, tokens: Tensor, positions: Tensor, entries: Tensor, starts: Tensor, context: int, window: int
    ) -> Batch:
        """Committed rows. Those of entry 0 become padding."""
        real = entries > 0
        slots = torch.where(real, self.pages[entries, positions // PAGE] * PAGE + positions % PAGE, -1)
        return Batch(
            tokens, positions, entries, slots, (positions + 1) * real, None, starts, self.pages, context, window
        )

    def next_rows(self, entries: Tensor, context: int) -> Batch:
        """A row for each request's last token. A request that has stopped becomes padding, and so changes nothing."""
        state = self.progress[:LIMIT, entries]
        length, token, running = state[LENGTH], state[LAST_TOKEN], state[RUNNING]
        starts = torch.arange(len(entries) + 1, dtype=torch.int32, device=self.device)
        return self.batch(token * running, length * running, entries * running, starts, context, 1)

    def append(self, entries: Tensor, tokens: Tensor, positions: Tensor) -> None:
        """Make `tokens` the requests' last, at `positions`, and stop those that this ends."""
        state = self.progress[:, entries]
        running = (entries > 0) & (positions + 1 < state[LIMIT]) & (tokens != state[STOPS:]).all(0)
        self.progress[:LIMIT, entries] = torch.stack([positions, tokens, running.int()])
