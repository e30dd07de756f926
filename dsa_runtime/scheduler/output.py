"""A step's one input and its one output. Both are plain values, which can travel between ranks.

They name a request by its entry in the device's request table, which it keeps while any step of its is in flight.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct, field

from dsa_runtime.memory.paging import MoveKind

PADDING_ENTRY = 0  # no request ever has it


class LogitsSettings(Struct, frozen=True):
    """How a request's logits are processed before sampling, and the history that this depends on."""

    logit_bias: dict[int, float]
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    min_length: int  # the first position that may hold a stop token
    stop_tokens: list[int]  # all of them
    prompt_tokens: list[int]  # each once, and only if there is a repetition penalty
    output_tokens: list[int]  # of a request that was preempted
    is_constrained: bool  # by a grammar


class NewRequest(Struct, frozen=True):
    """What the device must know of a request that has been admitted."""

    entry: int
    max_length: int  # of the prompt and the output together
    stop_tokens: list[int]
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int  # from 0 to 2**64 - 1
    top_logprobs: int
    logits: LogitsSettings | None = None  # None for a plain request


class PrefillChunk(Struct, frozen=True):
    """Consecutive tokens of one request's prefill."""

    entry: int
    start: int
    tokens: list[int]
    next_token: int | None  # None in a request's last chunk, whose final row chooses it
    scored_rows: int  # the leading rows that give the logprob of the token after them
    top_logprobs: int = 0  # how many of the likeliest tokens each of those gives as well

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_last(self) -> bool:
        return self.next_token is None

    @property
    def next_tokens(self) -> list[int]:
        """The token after each row. One that has yet to be sampled is 0."""
        return [*self.tokens[1:], self.next_token or 0]


class PromptRows(NamedTuple):
    """A step's chunks as one list of rows."""

    chunk_lengths: list[int]
    prompt_ends: list[int]  # for each prompt that ends, the rows up to and including its last
    entries: list[int]
    tokens: list[int]
    positions: list[int]
    next_tokens: list[int]

    @classmethod
    def of(cls, chunks: Sequence[PrefillChunk]) -> "PromptRows":
        lengths = [len(chunk.tokens) for chunk in chunks]
        return cls(
            chunk_lengths=lengths,
            prompt_ends=[end for chunk, end in zip(chunks, accumulate(lengths), strict=True) if chunk.is_last],
            entries=[chunk.entry for chunk in chunks for _ in chunk.tokens],
            tokens=[token for chunk in chunks for token in chunk.tokens],
            positions=[position for chunk in chunks for position in range(chunk.start, chunk.end)],
            next_tokens=[token for chunk in chunks for token in chunk.next_tokens],
        )


class Move(NamedTuple):
    """A copy of a page or of a recurrent state, for the prefix cache."""

    kind: MoveKind
    source: int
    target: int


class HostCopy(Struct, frozen=True):
    """Units of one component of the prefix cache, to be copied between the device and the host tier."""

    component: str
    is_load: bool  # to the device; otherwise it is a store
    device_units: list[int]
    host_units: list[int]


# One new element of the device's page tables: a row, the page's number within the request, and the page. The row is the
# request's entry, and the sliding window's table has its rows below those. A long hit needs thousands: hence no class.
PageMapping = tuple[int, int, int]


class Place(NamedTuple):
    """Where a request runs."""

    group: int  # of data parallelism
    entry: int


class JointPass(Struct, frozen=True):
    """A step's pass of the model, as all data-parallel groups run it together. They pad it to the same sizes."""

    entries: list[list[int]]  # by group, the requests for which it samples
    processes_logits: bool  # for any of those
    # Of any group
    most_decoding: int
    most_chunks: int
    most_tokens: int  # of prompts
    longest: int  # context

    @classmethod
    def of(cls, steps: list["SchedulerOutput"], processes_logits: bool) -> "JointPass":
        """From each group's part of a step."""
        return cls(
            entries=[step.sampled_entries for step in steps],
            processes_logits=processes_logits,
            most_decoding=max(len(step.decode) for step in steps),
            most_chunks=max(len(step.prefill) for step in steps),
            most_tokens=max(sum(len(chunk.tokens) for chunk in step.prefill) for step in steps),
            longest=max(step.longest_context for step in steps),
        )

    @property
    def places(self) -> list[Place]:
        return [Place(group, entry) for group, entries in enumerate(self.entries) for entry in entries]


class SchedulerOutput(Struct):
    """One step, which every rank of a data-parallel group carries out alike, in the order of these fields."""

    new_requests: list[NewRequest] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    mappings: list[PageMapping] = field(default_factory=list)
    copies: list[HostCopy] = field(default_factory=list)  # they only begin here, and run beside this and later steps
    decode: list[int] = field(default_factory=list)  # the entries that take part in the round
    max_seq_len: int = 0  # no row of the round sees further
    width: int = 0  # the round's rows for each request on average, or 0 if all verify windows are full
    prefill: list[PrefillChunk] = field(default_factory=list)
    snapshots: list[Move] = field(default_factory=list)  # of the recurrent states after the chunks
    max_top_logprobs: int = 0  # of any request in the step
    joint: JointPass | None = None  # only with several groups, and the same for all of them

    @property
    def prompt_ends(self) -> list[int]:
        """The entries of the requests whose prefill ends in this step."""
        return [chunk.entry for chunk in self.prefill if chunk.is_last]

    @property
    def longest_context(self) -> int:
        return max([self.max_seq_len, *(chunk.end for chunk in self.prefill)])

    @property
    def sampled_entries(self) -> list[int]:
        """Those of the requests that get tokens in this step."""
        return [*self.decode, *self.prompt_ends]

    @property
    def entries(self) -> list[int]:
        """Those of all requests in the step. Without any, and without copies, there is nothing to run."""
        return [*self.decode, *(chunk.entry for chunk in self.prefill)]


class Sample(Struct, frozen=True, gc=False):
    """One new token."""

    token: int
    logprob: float
    top_logprobs: dict[int, float] = field(default_factory=dict)


class DraftForecast(Struct, frozen=True):
    """What a drafter expected of a round, by request, and how long the round took."""

    survival: list[list[float]]  # for each draft, the chance that it and all before it are accepted
    window_rows: list[int]  # those that were verified
    seconds: float | None  # None if the round also ran prompt chunks
    was_late: bool  # the device had run out of work by the time that the host had launched the round


class StepOutput(Struct, frozen=True):
    """What a step has produced. Its tokens are the same on every rank of a data-parallel group."""

    decoded: list[list[Sample]]  # for each of `SchedulerOutput.decode`
    first_tokens: list[list[Sample]]  # for each chunk that is its request's last
    prompt_logprobs: list[list[float]]  # for each chunk
    forecast: DraftForecast | None = None
    prompt_top_logprobs: dict[int, list[dict[int, float]]] = field(default_factory=dict)  # by entry, if its chunk asks
    failures: list[tuple[Place, str]] = field(default_factory=list)  # whose tokens are void, and why; rank 0 has them
