"""The memory through which a pass asks the host for its rows' token masks, while the model is still running them."""

import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.mailbox import ANSWERED, ASKED, LENGTH, MISSED, SIGNALS
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.ops.mailbox import POLL_SECONDS, ask_host, await_host
from dsa_runtime.scheduler.output import Place
from dsa_runtime.text.vocabulary import Mask, mask_words

DEVICE_WAIT_SECONDS = 10


@dataclass
class Window:
    """One request's rows in a pass, as the host has heard of them."""

    new_tokens: list[int] = field(default_factory=list)  # since the request's previous pass
    rows: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # for each row, the drafts that it follows


class MaskMailbox:
    """One question at a time: the device asks with a line for each row, and the host answers with a mask for each.

    A line holds the row's entry, that request's new tokens, and the row's drafts. Questions are numbered by *tickets*.
    """

    def __init__(
        self,
        ledger: Ledger,
        groups: int,
        max_requests: int,
        vocab: int,
        speculative: SpeculativeConfig,
        backend: Backend,
    ) -> None:
        """A question has equally many lines from each of the data-parallel `groups`."""
        self.groups = groups
        self.max_requests = groups * max_requests
        self._ask = ask_host.pick(backend)
        self._await = await_host.pick(backend)
        self._first_draft = 1 + speculative.depth + 1
        self._line_words = self._first_draft + speculative.rows - 1
        self._ticket = ledger.zeros("logits tables", (1,), torch.int64)

        def on_host(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=ledger.device.type == "cuda")

        rows = self.max_requests * (speculative.rows + 1)  # a mixed round also has a row for each prompt that ends
        self._inbox = on_host(rows * self._line_words)
        self._masks = on_host(rows, mask_words(vocab))
        self._signals = on_host(SIGNALS, dtype=torch.int64).zero_()
        # The host's side keeps to NumPy: a call into CUDA could wait for the very kernel that waits for the host.
        self._inbox_array = self._inbox.numpy()
        self._masks_array = self._masks.numpy()
        self._signals_array = self._signals.numpy()

    # The device's side, in the order of its stream.

    def set_ticket(self, ticket: int) -> None:
        """Number the next pass's question. With 0 it asks none, and waits for nothing."""
        self._ticket.fill_(ticket)

    def ask(self, lines: Tensor) -> None:
        lines = F.pad(lines, (0, self._line_words - lines.shape[1]), value=-1)
        self._ask(lines, self._ticket, self._inbox, self._signals)

    def await_masks(self, rows: int) -> Tensor:
        return self._await(self._ticket, self._signals, self._masks[:rows], 1000 * DEVICE_WAIT_SECONDS)

    # The host's side.

    def await_question(self, ticket: int, is_withdrawn: threading.Event) -> dict[Place, Window]:
        """The windows of a pass. There are none if it is withdrawn, or the device has gone on without us."""
        while self._signals_array[ASKED] < ticket:
            if is_withdrawn.is_set():
                return {}
            time.sleep(POLL_SECONDS)
        if self.has_missed(ticket) or self._signals_array[ASKED] > ticket:
            return {}

        lines = self._inbox_array[: self._signals_array[LENGTH]].reshape(-1, self._line_words)
        windows: dict[Place, Window] = defaultdict(Window)
        for row, line in enumerate(lines.tolist()):
            window = windows[Place(row * self.groups // len(lines), line[0])]
            window.new_tokens = [token for token in line[1 : self._first_draft] if token >= 0]
            window.rows.append(row)
            window.paths.append([token for token in line[self._first_draft :] if token >= 0])
        return dict(windows)

    def write_mask(self, row: int, mask: Mask | None) -> None:
        """Without a mask, any token will do: nothing that the row samples will be kept."""
        target = self._masks_array[row]
        target[:] = -1 if mask is None else mask[: len(target)]

    def answer(self, ticket: int) -> None:
        self._signals_array[ANSWERED] = ticket

    def has_missed(self, ticket: int) -> bool:
        """Whether the device has given up waiting for this answer, or for a later one."""
        return bool(self._signals_array[MISSED] >= ticket)
