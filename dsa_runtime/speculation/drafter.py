"""What a round asks of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.models.parts import Build
from dsa_runtime.sampling.sampler import Sampler
from dsa_runtime.scheduler.output import DraftForecast

Results = TypeVar("Results")
PendingForecast = Callable[[], DraftForecast]  # to be called once the round has ended


@dataclass(frozen=True)
class DrafterParts:
    """What any drafter is made from."""

    build: Build
    model: Decoder
    kv_cache: KvCache
    sampler: Sampler
    speculative: SpeculativeConfig


class Drafter(ABC):
    """Guesses the next tokens. All but `run_round` is inside the round's graph, and reads nothing on the host."""

    def __init__(self, parts: DrafterParts) -> None:
        self.sampler = parts.sampler
        self.table = parts.sampler.table
        self.speculative = parts.speculative

    def with_sampler(self, sampler: Sampler) -> Self:
        """The same drafter, with the same state on the device, guessing through another sampler."""
        twin = copy(self)
        twin.sampler = sampler
        return twin

    @abstractmethod
    def draft(self, entries: Tensor, max_seq_len: int) -> Batch:
        """The rows to verify. A request's first is its last token, parents precede children, and siblings differ."""

    @abstractmethod
    def observe(self, batch: Batch, states: Tensor, next_tokens: Tensor, last_rows: Tensor) -> None:
        """Learn of rows that the model has run, from their states and the token that follows each.

        The round does not look into the states: a model that serves a drafter with earlier layers' can add columns.
        Rows with slot -1 were rejected. `last_rows` are those from which the next round drafts.
        """

    def shorten(self, batch: Batch, width: int) -> Batch:
        """The likeliest of `draft`'s rows, `width` for each request on average. Only a `WindowPolicy` asks for it."""
        raise NotImplementedError

    def run_round(self, launch: Callable[[], Results], requests: int) -> tuple[Results, PendingForecast | None]:
        """Launch a round. A drafter whose `WindowPolicy` learns from its rounds adds what it expected of this one."""
        return launch(), None


class NoDrafter(Drafter):
    """Plain decoding is the round with no drafts."""

    def draft(self, entries: Tensor, max_seq_len: int) -> Batch:
        batch = self.table.new_rows(entries, self.table.last_tokens[entries, None], max_seq_len)
        return replace(batch, committed=True)

    def observe(self, batch: Batch, states: Tensor, next_tokens: Tensor, last_rows: Tensor) -> None:
        """There is nothing to keep."""
