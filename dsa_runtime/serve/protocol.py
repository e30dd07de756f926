"""The interface through which a protocol writes its answers."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from dsa_runtime.scheduler.messages import Delta
from dsa_runtime.serve.refusal import Refusal

Json = dict[str, Any]


class Answer(ABC):
    """The answer to one call, either as a stream of events or whole.

    A whole answer is made like a stream that gets each request's deltas all at once, so the two cannot differ.
    """

    @abstractmethod
    def add(self, number: int, first: int, deltas: Sequence[Delta]) -> str:
        """Take the deltas of the call's request `number`, from its delta `first` on. Returns the stream's next text."""

    @abstractmethod
    def end(self) -> str:
        """The last text of a stream whose requests have all ended."""

    @abstractmethod
    def fail(self, refusal: Refusal) -> str:
        """The last text of a stream that has failed."""

    @abstractmethod
    def whole(self) -> Json:
        """The body of an answer without `stream`, once all requests have ended."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def data_event(value: Json) -> str:
    """A server-sent event without a name."""
    return f"data: {json.dumps(value)}\n\n"


def named_event(kind: str, /, **fields: Any) -> str:
    """A server-sent event whose name is also its `type`."""
    return f"event: {kind}\n" + data_event({"type": kind, **fields})
