"""What a front end gives to the engine's core, and what it hears back. Nothing here changes once it is made."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from msgspec import Struct

from dsa_runtime.cache.radix import token_array
from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.scheduler.output import Sample
from dsa_runtime.text.chat.reasoning import ReplyPhase
from dsa_runtime.text.grammar import Grammar
from dsa_runtime.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "abort"]

_request_ids = count()


@dataclass(frozen=True, eq=False)
class EngineCoreRequest:
    """A prompt that has been tokenized and checked."""

    prompt: Sequence[int]
    params: SamplingParams
    stop_tokens: frozenset[int] = frozenset()  # the caller's and the model's own
    tokenizer: Tokenizer | None = None  # without one, the output has no text
    namespace: str | None = None  # requests in different ones share no cached prefix
    prompt_top_logprobs: int = 0  # with `params.prompt_logprobs`: how many of the likeliest tokens come with each
    reply_phase: ReplyPhase = ReplyPhase.CONTENT  # where the output begins; stop strings skip a reply's reasoning
    grammar: Grammar | None = None  # compiled from `params`
    id: int = field(init=False, default_factory=lambda: next(_request_ids))

    def __post_init__(self) -> None:
        # The garbage collector would visit every token of a list, and the prefix tree would have to convert it.
        object.__setattr__(self, "prompt", token_array(self.prompt))


@dataclass(frozen=True)
class Delta:
    """What a request has added since its previous delta."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None


class RequestUpdate(Struct, frozen=True, gc=False):
    """What has become of a request since its previous update."""

    request_id: int
    samples: list[Sample]
    texts: list[str]  # what each sample has added to the text, and after them what an abort has
    finish_reason: FinishReason | None
    prompt_logprobs: list[float]  # all of them in every update, since prefill has ended before the first
    prompt_top_logprobs: list[dict[int, float]]  # likewise
    cached_tokens: int
    rounds: int
    error: Exception | None  # why it was aborted, unless its caller asked for that
    stop_string: str | None = None  # the one that has ended it
