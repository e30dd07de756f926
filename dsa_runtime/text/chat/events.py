"""What a reply is parsed into. A tool call is a `CallStart`, any number of `Arguments`, and a `CallEnd`."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str  # of a declared tool


@dataclass(frozen=True)
class Arguments:
    """The next part of the open call's arguments. A complete call's parts join into one JSON object."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    """The end of the open call. If it is not complete, the reply ended inside it, and its arguments are not JSON."""

    is_complete: bool
    markup: str  # the call as the model wrote it


Event = Reasoning | Content | CallStart | Arguments | CallEnd


def without_incomplete_call(events: Iterable[Event]) -> list[Event]:
    """A whole reply's events, with a call that was cut short as content. A stream has already sent such a call."""
    kept: list[Event] = []
    call_start = 0
    for event in events:
        if isinstance(event, CallStart):
            call_start = len(kept)
        if isinstance(event, CallEnd) and not event.is_complete:
            kept[call_start:] = [Content(event.markup)]
        else:
            kept.append(event)
    return kept
