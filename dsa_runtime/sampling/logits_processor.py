"""The logits stage that the model and its drafter share, with each request's settings and history on the device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dsa_runtime.graphs.region import upload
from dsa_runtime.kernels import logits as kernels
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.ops.logits import process_logits
from dsa_runtime.scheduler.output import LogitsSettings, NewRequest

OWNER = "logits tables"


class LogitsProcessor:
    """Applies `logit_bias`, the penalties, `min_tokens` and token masks. Plain requests never touch its tables."""

    def __init__(self, ledger: Ledger, entries: int, vocab: int, depth: int, backend: Backend) -> None:
        """`depth` is the most drafts that a round can accept for a request."""
        self.device = ledger.device
        self._process = process_logits.pick(backend)
        self._processed_entries: set[int] = set()

        self._integers = ledger.zeros(OWNER, (2, entries), torch.int32)
        self._penalties = ledger.zeros(OWNER, (3, entries), torch.float32)
        self.tables = kernels.LogitsTables(
            modes=self._integers[0],
            min_lengths=self._integers[1],
            biases=ledger.zeros(OWNER, (entries, vocab), torch.float32),
            counts=ledger.zeros(OWNER, (entries, vocab), torch.int32),
            marks=ledger.zeros(OWNER, (entries, vocab), torch.int8),
            repetition_penalties=self._penalties[0],
            frequency_penalties=self._penalties[1],
            presence_penalties=self._penalties[2],
        )
        # What each request's latest pass has sampled, and then -1.
        self.new_tokens = ledger.zeros(OWNER, (entries, depth + 1), torch.int32)

    def __call__(
        self, logits: Tensor, requests: Tensor, positions: Tensor, drafts: Tensor, masks: Tensor | None = None
    ) -> Tensor:
        """The logits from which the tokens at `positions` are sampled: see `process_logits`."""
        return self._process(logits, requests, positions, drafts, self.tables, masks)

    def applies_to(self, entries: Iterable[int]) -> bool:
        """Whether any of these requests is more than plain."""
        return not self._processed_entries.isdisjoint(entries)

    def admit(self, request: NewRequest) -> None:
        if request.logits is not None:
            self._processed_entries.add(request.entry)
            self._write_settings(request.entry, request.logits)
            self._write_tokens(request.entry, request.logits)
        elif request.entry in self._processed_entries:
            self._processed_entries.remove(request.entry)
            self.tables.modes[request.entry].fill_(kernels.PLAIN)

    def record(self, entries: Tensor, tokens: Tensor) -> None:
        """Add requests' new tokens [requests, at most depth + 1] to their history. -1 stands for none."""
        counts = self.tables.counts
        places = entries[:, None].long() * counts.shape[1] + tokens.clamp_min(0)
        counts.view(-1).scatter_add_(0, places.flatten(), (tokens >= 0).int().flatten())
        spare = self.new_tokens.shape[1] - tokens.shape[1]
        self.new_tokens[entries] = torch.nn.functional.pad(tokens, (0, spare), value=-1)

    def _write_settings(self, entry: int, settings: LogitsSettings) -> None:
        mode = kernels.CONSTRAINED if settings.is_constrained else kernels.PROCESSED
        penalties = [settings.repetition_penalty, settings.frequency_penalty, settings.presence_penalty]
        self._integers[:, entry] = upload([mode, settings.min_length], torch.int32, self.device)
        self._penalties[:, entry] = upload(penalties, torch.float32, self.device)

    def _write_tokens(self, entry: int, settings: LogitsSettings) -> None:
        biases = upload(list(settings.logit_bias.values()), torch.float32, self.device)
        self.tables.biases[entry].zero_().scatter_(0, self._upload_tokens(list(settings.logit_bias)), biases)

        marks = self.tables.marks[entry].zero_()
        marks.index_fill_(0, self._upload_tokens(settings.prompt_tokens), kernels.IN_PROMPT)
        marks[self._upload_tokens(settings.stop_tokens)] |= kernels.STOPS

        output = self._upload_tokens(settings.output_tokens)
        self.tables.counts[entry].zero_().scatter_add_(0, output, torch.ones_like(output, dtype=torch.int32))
        self.new_tokens[entry].fill_(-1)

    def _upload_tokens(self, tokens: Sequence[int]) -> Tensor:
        return upload(tokens, torch.int64, self.device)
