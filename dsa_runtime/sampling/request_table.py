"""The state of running requests, on the device, where a step advances it without the host."""

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.config.sampling_params import STOP_TOKENS
from dsa_runtime.graphs.region import upload
from dsa_runtime.kernels.arguments import NewRows, RequestPages
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.ops.verify import lay_out
from dsa_runtime.scheduler.output import NewRequest

MIN_TEMPERATURE = 1e-6  # keeps 1 / temperature finite


class RequestTable:
    """An *entry* for each running request. Entry 0 never runs, and stands for padding.

    The fields of one type are rows of one tensor, so that admitting a request takes one copy for each type.
    """

    def __init__(
        self, ledger: Ledger, max_requests: int, max_context: int, vocab: int, backend: Backend, sliding: bool = False
    ) -> None:
        """With `sliding`, there is a second page table, for caches with a sliding window."""
        self.device = ledger.device
        self.vocab = vocab
        self.max_context = max_context
        self._lay_out = lay_out.pick(backend)
        entries = 1 + max_requests

        # Both page tables are one tensor, so that one command can map a page of either kind.
        rows = 2 * entries if sliding else entries
        self.page_tables = ledger.zeros("request table", (rows, cdiv(max_context, PAGE)), torch.int32)
        self.pages = self.page_tables[:entries]
        self.sliding_pages = self.page_tables[entries:]

        self._progress = ledger.zeros("request table", (4 + STOP_TOKENS, entries), torch.int32)
        self.lengths = self._progress[0]  # the tokens in the cache, which is also the last token's position
        self.last_tokens = self._progress[1]
        self.running = self._progress[2]
        self.limits = self._progress[3]  # on the prompt and the output together
        self.stops = self._progress[4:]

        self._floats = ledger.zeros("request table", (3, entries), torch.float32)
        self.temperature, self.top_p, self.min_p = self._floats
        self._integers = ledger.zeros("request table", (3, entries), torch.int64)
        self.top_k, self.seeds, self.top_logprobs = self._integers

    def admit(self, request: NewRequest) -> None:
        stops = request.stop_tokens + [-1] * (STOP_TOKENS - len(request.stop_tokens))
        temperature = max(request.temperature, MIN_TEMPERATURE) if request.temperature else 0.0
        top_k = request.top_k if 0 < request.top_k < self.vocab else 0
        signed_seed = (request.seed + 2**63) % 2**64 - 2**63
        self._write(self._progress, request.entry, [0, 0, 1, request.max_length, *stops])
        self._write(self._floats, request.entry, [temperature, request.top_p, request.min_p])
        self._write(self._integers, request.entry, [top_k, signed_seed, min(request.top_logprobs, self.vocab)])

    def committed_rows(
        self,
        tokens: Tensor,
        positions: Tensor,
        entries: Tensor,
        row_starts: Tensor,
        max_seq_len: int,
        max_query_len: int,
    ) -> Batch:
        """A batch of rows whose positions the host knows."""
        return Batch(
            tokens=tokens,
            positions=positions,
            requests=entries,
            slots=self.pages[entries, positions // PAGE] * PAGE + positions % PAGE,
            prefix_lens=positions + 1,
            ancestors=None,
            row_starts=row_starts,
            page_table=self.pages,
            max_seq_len=max_seq_len,
            max_query_len=max_query_len,
        )

    def new_rows(
        self, entries: Tensor, tokens: Tensor, max_seq_len: int, first: int = 0, ancestors: Tensor | None = None
    ) -> Batch:
        """A batch for tokens [requests, count], from `first` slots past each request's length on: see `lay_out`."""
        count = tokens.shape[1]
        rows = NewRows(entries, ancestors, first, count)
        pages = RequestPages(self.lengths, self.running, self.limits, self.pages)
        positions, requests, slots, prefix_lens = self._lay_out(rows, pages, self.max_context)
        if ancestors is not None:
            ancestors = ancestors.flatten() * (slots >= 0)
        row_starts = torch.arange(0, tokens.numel() + 1, count, dtype=torch.int32, device=self.device)
        return Batch(
            tokens=tokens.flatten(),
            positions=positions,
            requests=requests,
            slots=slots,
            prefix_lens=prefix_lens,
            ancestors=ancestors,
            row_starts=row_starts,
            page_table=self.pages,
            max_seq_len=max_seq_len,
            max_query_len=count,
            committed=False,
        )

    def _write(self, fields: Tensor, entry: int, values: list[float]) -> None:
        fields[:, entry] = upload(values, fields.dtype, self.device)
